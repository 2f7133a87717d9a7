//! A real Linux guest under QEMU, or as User-mode Linux. `qemu/setup` must have prepared its images.

mod accelerator;
mod config;
mod machine;
mod serial;
pub mod stream;
mod testbed;
pub mod traffic;
mod uml;

pub use accelerator::Accelerator;
pub use config::{Config, Nic, Qemu};
pub use machine::Vm;
pub use testbed::{GUEST, Testbed, address_host};
pub use uml::Uml;
