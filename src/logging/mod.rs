//! The log. `cli` installs [`LogWriter`] behind the `log` crate, and all code that a guest or a
//! front end can make log uses a [`LogLimiter`].
//!
//! Invariant: logging never makes a worker or the control thread wait, and each line that is left
//! out is counted.

mod limiter;
mod writer;

pub use limiter::LogLimiter;
pub use writer::LogWriter;

/// Names come from outside, and must not start a line or steer a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
