//! The receive policy: the one place that decides when frames move towards the guest.
//!
//! ```text
//!          intake                      delivery
//!   TAP ------------> waiting frames ------------> the guest's ring
//! ```
//!
//! Delivery stops for a `StopReason`. Intake then stops once the waiting frames have no more
//! room, which leaves the rest in the TAP, where the kernel's backpressure sees them. The
//! `watchdog` ends that for a guest that holds its senders for too long.
//!
//! `worker::rx` reports what happens through the methods `on_*`, and calls [`Policy::decide`] before
//! each batch. If that gives no budget, [`Policy::wait`] says what to sleep on.
//!
//! Invariant: the policy does no I/O and reads no clock, and all its deadlines are in one
//! `TimerTable`. So a test can run any history.
//!
//! A guest may post a buffer just as the worker goes to sleep on a decision. That race is not the
//! policy's: `Notifications::request_kick` settles it.

mod batch_size;
mod delivery;
mod dql;
mod drain_rate;
mod early_drop;
mod gso_fallback;
mod in_flight;
mod intake;
mod oversize;
mod persist;
mod policy;
mod polling;
#[cfg(test)]
mod tests;
mod timers;
mod types;
mod watchdog;

pub use early_drop::Flood;
pub use in_flight::Progress;
#[cfg(test)]
pub use oversize::BLIND_GRACE;
pub use policy::Policy;
pub use timers::Time;
pub use types::*;
