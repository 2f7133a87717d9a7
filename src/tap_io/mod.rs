//! The hot path's system calls: batches of reads or writes on one TAP queue, in order, with
//! io_uring or one by one. Each worker has a [`QueueIo`].
//!
//! Invariant: the requests of a batch run in order, and nothing is in flight when it returns, so no
//! buffer outlives its borrow.

mod engine;
mod queue;
mod request;
mod uring;

pub use engine::Engine;
pub use queue::QueueIo;
pub use request::{MAX_BATCH, Outcome};
pub use uring::{UNREGISTER_FILES, Uring};
