//! Counters, the report that carries them, and its formats.

mod counters;
pub mod prometheus;
mod report;
pub mod table;
mod throttle;

pub use counters::{Counter, DropReason, PairStats, QueueStats, RxStats};
pub use report::{ControlStats, FrontEnd, Modes, QdiscStats, Report, TapStats};
pub use throttle::Throttle;
