//! Tests with a real Linux guest under QEMU.

/// Runs each `fn(&Host, Qemu)` on both engines with the system's QEMU, and once with QEMU 10.
macro_rules! on_each_qemu {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn uring() {
                crate::common::with_uring(|host| super::$test(host, vm::Qemu::System));
            }

            #[test]
            fn plain() {
                super::$test(&rig::Host::new("plain"), vm::Qemu::System);
            }

            #[test]
            fn qemu_10() {
                super::$test(&rig::Host::new("auto"), vm::Qemu::Ten);
            }
        }
    )*};
}

mod device;
mod flood;
mod life;
mod migration;
mod old_kernel;
