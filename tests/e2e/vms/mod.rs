//! Real Linux guests: emulated by QEMU, and under KVM with each VMM.

mod kvm;
pub mod qemu;
