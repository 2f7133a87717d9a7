//! The TAP device: opening it, its link and qdisc, its offloads, and batched I/O on its queues.

mod device;
pub mod diagnosis;
mod error;
mod filter;
mod header;
mod holders;
mod io;
mod ioctl;
mod monitor;
mod netlink;
mod open;
mod queueing;

pub use device::{SavedTap, Tap};
pub use error::Error;
pub use filter::EarlyDrop;
pub use header::{
    HEADER_LEN, Header, MAX_FRAME, MIN_FRAME, Offloads, PartialChecksum, Segmentation,
};
pub use io::{Batch, Engine, MAX_BATCH, Outcome, QueueIo, UNREGISTER_FILES};
pub use ioctl::RUNTIME_REQUESTS;
pub use monitor::LinkState;
pub use open::{Backpressure, Source};
pub use queueing::Queueing;
