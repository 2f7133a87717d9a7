//! One thread for each queue pair. A frame's path is in `rx` and `tx`, and `event_loop` runs both.
//!
//! `vhost::Device` drives each through a [`Worker`]. A worker owns its TAP queue, and its rings for
//! as long as it runs with one [`PairConfig`].
//!
//! Invariant: the control thread changes what a worker uses in one way only: it pauses the worker,
//! makes the change, and resumes it with a new configuration.

mod busy_poll;
mod event_loop;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handle;
mod pair_config;
mod poller;
mod rx;
mod settings;
mod shared;
mod turn;
mod tx;

pub use busy_poll::BusyPoll;
pub use handle::{Error, Worker, check_cpus};
pub use pair_config::{Format, PairConfig, RingConfig, RingId};
pub use settings::Settings;
pub use shared::Status;
