//! The upgrade in place: a running backend passes its front end, its TAP and its waiting frames to
//! a new process, and exits.
//!
//! `state` is what passes, `protocol` how, and `versions` reads what older releases send. Each part of the backend saves and restores its own
//! share of the state, and `daemon::take_over` calls them. The workers pause for a moment while
//! the first half is saved, run while the successor sets itself up, and pause for the second half:
//!
//! ```text
//! successor                       running backend
//! Request::TakeOver      ---->
//!                        <----    ControlState, with all descriptors
//! (starts its workers, and enters its sandbox)
//! Step::Ready            ---->    (pauses its workers)
//!                        <----    DataState: counters, policies and waiting frames
//! Step::Loaded           ---->
//!                        <----    Step::Go
//! (resumes)                       (exits)
//! ```
//!
//! Invariant: until `Go` the successor changes nothing that the running backend relies on, so on any
//! failure that one carries on. After `Go`, no step can end the successor.

mod counters;
mod protocol;
mod state;
#[cfg(test)]
mod tests;
mod versions;

pub use counters::SavedCounters;
pub use protocol::{Predecessor, Successor};
pub use state::*;
#[cfg(any(test, fuzzing))]
pub use versions::{Half, read, version_of};
