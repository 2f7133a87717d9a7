//! The options that concern the workers. They are the same for all, and never change.

use super::busy_poll::BusyPoll;
use crate::offload::Coalescing;
use crate::rx_policy::Rules;
use crate::tap_io::Engine;

#[derive(Clone, Debug)]
pub struct Settings {
    pub engine: Engine,
    pub rules: Rules,
    pub coalescing: Coalescing,
    pub busy_poll: BusyPoll,
    /// Handed to the workers in turn; empty for no pinning.
    pub cpus: Vec<usize>,
}
