//! The fair queue and the limits on rates, as pure logic: no I/O, and the caller supplies the time.

mod codel;
mod dissect;
mod ecn;
mod fair_queue;
mod fq_codel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod pool;
mod rate;

pub use dissect::{Check, Sampling, Signature};
#[cfg(test)]
pub use ecn::tests::udp;
pub use fair_queue::{FairQueue, FlowLoad, FlowLoads};
pub use fq_codel::Losses;
pub use rate::{Bucket, Quota, Rate, TokenCache, Unit};
