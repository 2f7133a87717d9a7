//! Counters, the report that carries them, and its formats.

mod counters;
mod journal;
pub mod prometheus;
mod report;
pub mod table;
mod throttle;

pub use counters::{Counter, DropReason, PairStats, QueueStats, RxStats, StopReason};
pub use journal::Journal;
pub use report::{
    ControlStats, DeviceStats, FrontEnd, LinkStats, Modes, QdiscStats, Report, TapStats,
};
pub use throttle::Throttle;
