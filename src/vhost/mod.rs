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
mod rings;
mod saved;
mod session;

pub use connection::{Connection, DeviceControl, Progress, SavedConnection};
pub use device::{Device, SavedDevice};
pub use error::Fatal;
pub use features::{Card, OffloadSet};
pub use message::Scope;
