//! Tests with a real Linux guest under QEMU.

/// Runs each `fn(&Host, Qemu)` once with each QEMU: the system's with plain calls, QEMU 10 with
/// io_uring, and QEMU 11 with the backend's own choice.
macro_rules! on_each_qemu {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!(
            $test, "::plain", "plain",
            [crate::support::tools::Tool::RealGuest $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::System)
        );
        register!(
            $test, "::qemu_10", "uring",
            [crate::support::tools::Tool::RealGuest, crate::support::tools::Tool::QemuTen, rig::KernelFeature::IoUring $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::Ten)
        );
        register!(
            $test, "::qemu_11", "auto",
            [crate::support::tools::Tool::RealGuest, crate::support::tools::Tool::QemuEleven $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::Eleven)
        );
    )*};
}

/// Runs each `fn(&Host, Qemu)` once with the system's QEMU, and once with the latest.
macro_rules! on_oldest_and_newest_qemu {
    ($($test:ident),* $(,)?) => {$(
        register!(
            $test, "::system", "auto", [crate::support::tools::Tool::RealGuest],
            |host| $test(host, qemu_guest::Qemu::System)
        );
        register!(
            $test, "::qemu_11", "auto",
            [crate::support::tools::Tool::RealGuest, crate::support::tools::Tool::QemuEleven],
            |host| $test(host, qemu_guest::Qemu::Eleven)
        );
    )*};
}

mod device;
mod failures;
mod flood;
mod iommu;
mod life;
mod memory;
mod migration;
mod mistakes;
pub mod old_kernel;
mod postcopy;
