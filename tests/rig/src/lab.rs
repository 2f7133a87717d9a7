//! The lab: the VM in which `qemu/lab` runs a command on another kernel.

use std::time::Duration;

/// What `qemu/lab` sets to the lab's accelerator.
const VARIABLE: &str = "VHOST_USER_TAP_LAB";

/// Whether this process runs in the lab.
pub fn is_inside() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Whether this process runs in a lab without KVM, where everything takes 5 to 20 times as long.
pub fn is_emulated() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|accelerator| accelerator == "tcg")
}

/// Whether this process runs in `qemu/lab --icount`, where a nanosecond is one instruction.
pub fn counts_instructions() -> bool {
    std::env::var_os("VHOST_USER_TAP_ICOUNT").is_some()
}

/// A number of frames or rounds, or a tenth of it in an emulated lab.
pub fn scaled(count: u64) -> u64 {
    if is_emulated() { count / 10 } else { count }
}

/// A time, or five times as much in an emulated lab.
pub fn stretched(time: Duration) -> Duration {
    if is_emulated() { 5 * time } else { time }
}
