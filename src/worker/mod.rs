//! One thread for each queue pair. A frame's path is in `rx` and `tx`.
//!
//! A worker owns its TAP queue, and its rings for as long as it runs a [`Plan`]. The control thread
//! changes its world in one way only: pause it, change things, and resume it with a new plan.

mod budget;
mod event_loop;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handle;
mod pair_config;
mod poller;
mod rx;
mod settings;
mod shared;
mod tx;

pub use handle::{Error, Worker, check_cpus};
pub use pair_config::{Format, Plan, RingId, RingPlan};
pub use settings::Settings;
pub use shared::Status;
