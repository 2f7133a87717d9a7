//! A real Linux guest under QEMU. `qemu/setup` must have prepared its images.

mod accelerator;
mod config;
mod machine;
mod serial;
pub mod stream;
mod testbed;
pub mod traffic;

pub use accelerator::Accelerator;
pub use config::{Config, Nic, Qemu};
pub use machine::Vm;
pub use testbed::{GUEST, Testbed, address_host};
