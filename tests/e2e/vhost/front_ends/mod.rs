//! Front ends other than QEMU.

/// Runs each `fn(&Host)` with software guests that play each of the modelled VMMs.
macro_rules! on_each_vmm {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!($test, "::cloud_hypervisor", "auto", [$($($need),*)?], $test, CloudHypervisor);
        with_control_ring!($test $([$($need),*])?);
    )*};
}

/// The same for those that leave the control ring to the backend.
macro_rules! with_control_ring {
    ($($test:ident $([$($need:expr),*])?),* $(,)?) => {$(
        register!($test, "::crosvm", "auto", [$($($need),*)?], $test, Crosvm);
        register!($test, "::libkrun", "auto", [$($($need),*)?], $test, Libkrun);
        register!($test, "::alioth", "auto", [$($($need),*)?], $test, Alioth);
    )*};
}

mod card;
mod commands;
mod dpdk;
mod modelled;
mod uml;
