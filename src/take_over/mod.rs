//! x

mod protocol;
mod state;

pub use protocol::{Predecessor, Successor};
pub use state::*;
