//! Tests of the program, through its sockets and its TAP. They need root: see `tests/run`.
//!
//! Each ends with the check that the backend's counters agree with the kernel's and the guest's.

/// Runs each `fn(&Host)` once with io_uring and once with plain system calls.
macro_rules! on_both_engines {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn uring() {
                crate::common::with_uring(super::$test);
            }

            #[test]
            fn plain() {
                super::$test(&rig::Host::new("plain"));
            }
        }
    )*};
}

mod attach;
mod backpressure;
mod bad_messages;
mod bad_rings;
mod check;
mod common;
mod datapath;
mod delay;
mod dpdk;
mod ecosystem;
mod faults;
mod guest;
mod lifecycle;
mod multiqueue;
mod offloads;
mod soak;
mod start_up;
mod stats;
