//! The vhost-user protocol: one front end's messages, and what they do to the device. Quoted names
//! are sections of QEMU's `docs/interop/vhost-user.rst`, the specification.
//!
//! The control thread has one [`Device`], and at most one [`Connection`]. That applies each message
//! to its `Session`, and the device then configures the TAP and the workers from that.
//!
//! Invariant: the workers that a message concerns are paused while it is applied. A bad message
//! costs its connection, and nothing else.

mod announce;
mod channel;
mod commands;
mod config_space;
mod connection;
mod descriptors;
mod device;
mod device_control;
mod error;
mod features;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handler;
mod health;
mod iommu;
mod memory;
mod message;
mod misses;
mod offer;
mod pacing;
mod persist;
mod postcopy;
mod requests;
mod rings;
mod session;

pub use connection::{Connection, Progress};
pub use device::Device;
pub use device_control::DeviceControl;
pub use features::{Card, MAX_PAIRS, OffloadSet};
pub use memory::MAX_REGIONS;
pub use message::Scope;
pub use offer::TABLE_REGIONS;
pub use postcopy::{Marker, PostcopySupport};
