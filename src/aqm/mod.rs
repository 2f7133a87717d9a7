//! Active queue management: the built-in FQ-CoDel queue, which stands in for the qdisc where that
//! never sees a backlog.
//!
//! `worker::rx` puts frames here when the receive policy says so. The module does no I/O, and its
//! caller supplies the time.
//!
//! Invariant: a frame that goes in comes out in the order of its flow, or is counted in [`Losses`].

mod codel;
mod fair_queue;
mod fq_codel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod pool;

pub use fair_queue::{FairQueue, FlowLoad, FlowLoads};
pub use fq_codel::Losses;
