//! The commands, their messages, and how the program fits its surroundings.

mod cards;
pub mod check;
mod ecosystem;
mod fleet;
mod run;
pub mod start_up;
pub mod stats;
