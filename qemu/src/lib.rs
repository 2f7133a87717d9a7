//! A real Linux guest under QEMU. `qemu/setup` must have prepared its images.

mod accelerator;
mod machine;
mod serial;
pub mod stream;
mod testbed;
pub mod traffic;

pub use accelerator::Accelerator;
pub use machine::{Config, Nic, Qemu, Vm};
pub use testbed::{GUEST, Testbed, address_host};
