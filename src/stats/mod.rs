//! The counters, the [`Report`] that carries them, and its formats. Workers count, the control
//! thread makes the report, and the `stats` command prints it.
//!
//! A new counter is a field in `counters.rs`, which gives it its JSON, and
//! a row in `prometheus.rs`. `docs/glossary.md` must explain it.
//!
//! Invariant: each counter has one writer, so counting takes no lock. The names are stable.

mod counter;
mod counters;
mod delay;
mod mistake;
pub mod overview;
pub mod prometheus;
mod report;
pub mod table;

pub use counter::Counter;
pub use counters::{DropReason, PairStats, PollStats, QueueStats, RxStats, StopReason, TxStats};
pub use delay::DelayHistogram;
pub use mistake::Mistake;
pub use report::{
    ControlStats, DeviceStats, FilterStats, FrontEnd, LeaseStats, LimitStats, LinkStats, Modes,
    QdiscStats, RefusedAddress, Report, TapStats,
};
