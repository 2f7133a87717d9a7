//! Compares two kernels. The benchmarks measure each in the lab, and this judges their results.
//!
//! ```text
//! lab: the scenarios `readers` and `coupling` -> Measured -> Comparison -> { text, JSON, Verdict }
//! ```

pub mod comparison;
pub mod lab;
pub mod measured;
pub mod names;
pub mod profile;
mod text;

/// Any failure, for the user to read.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
