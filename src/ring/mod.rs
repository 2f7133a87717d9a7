//! A split virtqueue, seen from the device: take chains, complete them, publish, notify.
//!
//! Chains complete strictly in order, and only whole batches are published. So the used index
//! alone says where to go on, whatever base a front end sends after a backend has crashed.

mod chain;
mod commands;
mod dirty;
mod notify;
mod queue;

pub use chain::{Access, Chain, MAX_DESCRIPTORS};
pub use commands::CommandRing;
pub use dirty::DirtyLog;
pub use queue::{Context, Ring};
