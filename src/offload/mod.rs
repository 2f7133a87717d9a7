//! Fewer, larger trips through the kernel: merging runs of frames from the guest, and cutting up
//! large ones for it. It is pure logic on private memory.

mod coalescing;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod merge;
mod split;

pub use coalescing::Coalescing;
pub use merge::{Frames, Merger, Role, Span};
pub use split::Splitter;
