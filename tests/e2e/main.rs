//! Tests of the program, through its sockets and its TAP. They need root: see `tests/run`.
//!
//! Each ends with the check that the backend's counters agree with the kernel's and the guest's.

#[macro_use]
mod harness;

mod attach;
mod backpressure;
mod bad_messages;
mod bad_rings;
mod check;
mod coalesce;
mod common;
mod datapath;
mod delay;
mod dpdk;
mod ecosystem;
mod fair_queue;
mod faults;
mod fleet;
mod front_ends;
mod guest;
mod kvm;
mod lifecycle;
mod multiqueue;
mod neighbours;
mod offloads;
mod operations;
mod oversize;
mod rates;
mod ring_states;
mod soak;
mod start_up;
mod stats;
mod take_over;
mod timeline;
mod tools;

fn main() -> std::process::ExitCode {
    harness::main()
}
