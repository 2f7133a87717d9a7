//! x

mod limiter;
mod writer;

pub use limiter::Throttle;
pub use writer::Journal;
