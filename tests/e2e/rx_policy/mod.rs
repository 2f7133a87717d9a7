//! When frames move towards the guest, and when they wait.

mod backpressure;
mod dql;
mod neighbours;
mod oversize;
mod short_qdisc;
