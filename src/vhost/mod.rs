//! The vhost-user protocol: one connection's messages, and what they do to the device.

mod announce;
mod commands;
mod config_space;
mod connection;
mod descriptors;
mod device;
mod error;
mod features;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handler;
mod health;
mod memory;
mod message;
mod persist;
mod rings;
mod session;

pub use connection::{Connection, DeviceControl, Progress};
pub use device::Device;
pub use error::Fatal;
pub use features::{Card, OffloadSet};
pub use message::Scope;
