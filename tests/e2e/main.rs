//! Tests of the program, through its sockets and its TAP. They need root: see `tests/run`.
//!
//! They are grouped as `src` is. Each ends with the check that the backend's counters agree
//! with the kernel's and the guest's.

#[macro_use]
mod support;

mod aqm;
mod cli;
mod daemon;
mod libvirt;
mod manual;
mod offload;
mod profiling;
mod rate_limit;
mod rx_policy;
mod soak;
mod take_over;
mod tenant;
mod vhost;
mod vms;
mod worker;

fn main() -> std::process::ExitCode {
    support::harness::main()
}
