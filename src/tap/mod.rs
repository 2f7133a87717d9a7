//! The TAP device: opening it, its ring and qdisc, its carrier and offloads, and its filter. The
//! kernel's side is `drivers/net/tun.c`.
//!
//! The `daemon` opens the [`Tap`], and `vhost::Device` changes it, both on the control thread.
//! Frames go through `tap_io`, and not through here.
//!
//! Invariant: only the queues of pairs that may get frames are attached, since an attached queue
//! that no one reads swallows its flows.

mod device;
mod error;
mod filter;
mod history;
mod holders;
mod ioctl;
mod monitor;
mod open;
mod queueing;
mod send_buffer;
mod view;

pub use device::Tap;
pub use error::Error;
pub use filter::EarlyDrop;
pub use history::{DropsAtStart, EarlyDrops, History};
pub use holders::Holders;
pub use ioctl::{Flags, RUNTIME_REQUESTS, supported_flags};
pub use monitor::LinkState;
pub use open::{Backpressure, Source, clone_device};
pub use queueing::{
    FIFO_FRAMES, Queueing, SHORT_RING, SOCKET_BYTES, SOCKET_FRAMES, STOCK_RING, is_stock,
};
pub use send_buffer::SendBuffer;
