//! Tests with a real Linux guest under QEMU.

/// Runs each `fn(&Host, Qemu)` on both engines with the system's QEMU, and once with QEMU 10.
macro_rules! on_each_qemu {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!(
            $test, "::uring", "uring",
            [crate::tools::Tool::RealGuest, rig::KernelFeature::IoUring $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::System)
        );
        register!(
            $test, "::plain", "plain",
            [crate::tools::Tool::RealGuest $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::System)
        );
        register!(
            $test, "::qemu_10", "auto",
            [crate::tools::Tool::RealGuest, crate::tools::Tool::QemuTen $($(, $need)*)?],
            |host| $test(host, qemu_guest::Qemu::Ten)
        );
    )*};
}

mod device;
mod flood;
mod life;
mod migration;
pub mod old_kernel;
