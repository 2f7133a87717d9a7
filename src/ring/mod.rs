//! A split virtqueue (virtio 1.2, 2.7), seen from the device: take chains, complete them, publish
//! them, and notify the driver.
//!
//! The workers use [`Ring`] for RX and TX, and the control thread [`CommandRing`]. All that the
//! guest has written to a ring is checked here, and every address is translated in `address_space`.
//!
//! Invariant: chains complete strictly in order, and only whole batches are published. So the used
//! index alone says where to go on, whatever base a front end sends after a backend has crashed.

mod address_space;
mod area;
mod chain;
mod commands;
mod context;
mod dirty;
mod iotlb;
mod layout;
mod misses;
mod notify;
mod queue;

pub use address_space::DeviceMemory;
pub use chain::{Access, Chain, MAX_DESCRIPTORS, Single};
pub use commands::CommandRing;
pub use context::{Context, MissReport};
pub use dirty::DirtyLog;
pub use iotlb::Iotlb;
pub use layout::area_lens;
pub use misses::{Miss, Misses};
pub use queue::{Closed, Ring};

#[cfg(test)]
pub mod tests;
