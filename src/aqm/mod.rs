//! x

mod codel;
mod fair_queue;
mod fq_codel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod pool;

pub use fair_queue::{FairQueue, FlowLoad, FlowLoads};
pub use fq_codel::Losses;
