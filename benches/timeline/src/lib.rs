//! Records with perf what happens between a qdisc and a guest, and puts it on one time axis.
//!
//! ```text
//! scenario -> record -> perf's events -> Timeline -> { picture, perfetto, a summary }
//! ```

mod frames;
pub mod perf;
pub mod perfetto;
pub mod picture;
mod record;
mod report;
#[cfg(feature = "scenarios")]
pub mod scenario;
mod timeline;

pub use record::{Subject, record};
pub use report::{Report, duration};
pub use timeline::Timeline;

/// Any failure, for the user to read.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
