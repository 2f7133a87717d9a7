//! Counters, the report that carries them, and its formats.

mod counters;
pub mod prometheus;
mod report;
pub mod table;

pub use counters::{Counter, DropReason, PairStats, QueueStats, RxStats, StopReason};
pub use report::{
    ControlStats, DeviceStats, FrontEnd, LinkStats, Modes, QdiscStats, Report, TapStats,
};
