//! Flow control as pure logic: no I/O, and the caller supplies the time.

mod codel;
mod dissect;
mod ecn;
mod fair_queue;
mod fq_codel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod grain;
mod ledger;
mod pool;
mod rate;
mod thinning;

pub use dissect::Check;
pub use fair_queue::FairQueue;
pub use fq_codel::Losses;
pub use gate::{
    Backlog, Batch, Gate, Grant, Health, Kick, LimitMode, Progress, Rules, Shortage, Surplus, Wait,
};
pub use grain::Grain;
pub use ledger::Ledger;
pub use rate::{Bucket, Purse, Quota, Rate, Unit};
pub use thinning::Thinning;
