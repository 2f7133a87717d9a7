//! The TAP device: opening it, its link and qdisc, its offloads, and batched I/O on its queues.

mod device;
mod error;
mod filter;
mod holders;
mod ioctl;
mod monitor;
mod open;
mod queueing;

pub use device::Tap;
pub use error::Error;
pub use filter::EarlyDrop;
pub use holders::Holders;
pub use ioctl::{Flags, RUNTIME_REQUESTS, supported_flags, writes_can_block};
pub use monitor::LinkState;
pub use open::{Backpressure, Source, clone_device};
pub use queueing::{FIFO_FRAMES, Queueing, SHORT_RING, STOCK_RING, is_stock};
