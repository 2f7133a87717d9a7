//! Flow control as pure logic: no I/O, and the caller supplies the time.

mod classify;
mod codel;
mod fq_codel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod limit;
mod pool;
mod stall;

pub use classify::Classifier;
pub use fq_codel::{FqCodel, Losses};
pub use gate::Gate;
pub use limit::{Limit, LimitMode, RingView};
pub use stall::StallWatch;
