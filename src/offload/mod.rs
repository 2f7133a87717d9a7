//! GRO and GSO in user space: merges runs of frames from the guest, and segments large frames for
//! it, so that many frames share one system call or one io_uring request.
//!
//! `worker::tx` calls the [`Merger`], and `worker::rx` the [`Segmenter`]. Both work on private
//! memory, and do no I/O.
//!
//! Invariant: the receiver gets the frames that it would have got without either.

mod coalescing;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod merge;
mod split;
mod trigger;

pub use coalescing::Coalescing;
pub use merge::{Frames, Merger, Role, Span};
pub use split::Segmenter;
