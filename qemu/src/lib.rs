//! A real Linux guest, under QEMU or another front end. `qemu/setup` must have prepared its images.

mod accelerator;
mod config;
mod console;
mod machine;
mod saved;
mod serial;
pub mod stream;
mod testbed;
pub mod traffic;
mod vm;
mod vmms;

pub use accelerator::Accelerator;
pub use config::{Config, Iommu, Nic, Qemu, fetched_program};
pub use machine::Machine;
pub use saved::save_guest;
pub use testbed::{GUEST, Testbed, address_host};
pub use vm::Vm;
pub use vmms::{OwnBuild, Remote};
