//! The options that concern the workers. They are the same for all, and never change.

use super::busy_poll::BusyPoll;
use crate::offload::Coalescing;
use crate::rx_policy::{Backlog, Rules};
use crate::tap_io::Engine;

#[derive(Clone, Debug)]
pub struct Settings {
    pub engine: Engine,
    pub rules: Rules,
    /// A backlog that the qdisc cannot hold goes to the fair queue.
    pub queues_for_short_qdisc: bool,
    pub coalescing: Coalescing,
    pub busy_poll: BusyPoll,
    /// Handed to the workers in turn; empty for no pinning.
    pub cpus: Vec<usize>,
}

impl Settings {
    /// The rules in force, given whether the TAP's qdisc is too short for a backlog.
    pub fn rules(&self, short_qdisc: bool) -> Rules {
        if short_qdisc && self.queues_for_short_qdisc {
            return Rules { backlog: Backlog::FairQueue, reads_at_once: true, ..self.rules };
        }
        self.rules
    }
}
