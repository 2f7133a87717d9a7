//! The commands, their messages, and how the program fits its surroundings.

pub mod check;
mod ecosystem;
mod fleet;
pub mod start_up;
pub mod stats;
