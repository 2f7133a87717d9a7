//! A real Linux guest under QEMU. `qemu/setup` must have prepared its images.

mod lab;
mod machine;
mod serial;
pub mod stream;
pub mod traffic;

pub use lab::{GUEST, Lab, address_host};
pub use machine::{Config, Nic, Qemu, Vm};
