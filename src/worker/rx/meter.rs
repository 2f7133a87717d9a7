//! Shows the gate's state to the outside: in the counters, and to perf.

use std::time::Instant;

use probe::probe;

use crate::flow::{Gate, Health, Progress};
use crate::stats::RxStats;

pub struct Meter<'s> {
    pair: usize,
    stats: &'s RxStats,
    /// While intake is stopped, up to when that has been counted.
    stopped: Option<Instant>,
    health: Health,
}

impl<'s> Meter<'s> {
    pub fn new(pair: usize, stats: &'s RxStats) -> Self {
        Self { pair, stats, stopped: None, health: Health::Well }
    }

    pub fn note_progress(&self, progress: Progress) {
        if progress.refilled || progress.taken > 0 {
            probe!(vhost_user_tap, refill, self.pair, progress.taken);
        }
    }

    pub fn record(&mut self, gate: &Gate, waiting: usize, now: Instant) {
        self.stats.queue.held.set(waiting);
        let limit = gate.limit().unwrap_or(0);
        self.stats.limit.set(limit);
        probe!(vhost_user_tap, gate, self.pair, gate.state() as u8, limit);
        let since = std::mem::replace(&mut self.stopped, gate.is_stopped().then_some(now));
        if let Some(since) = since {
            self.stats.stopped_ns.add((now - since).as_nanos().try_into().unwrap_or(0));
        }
        if gate.is_stopped() && since.is_none() {
            self.stats.stops.add(1);
            probe!(vhost_user_tap, stop, self.pair, waiting);
        } else if !gate.is_stopped() && since.is_some() {
            self.stats.wakes.add(1);
            probe!(vhost_user_tap, wake, self.pair, waiting);
        }
        if std::mem::replace(&mut self.health, gate.health()) != self.health {
            match self.health {
                Health::Well => {}
                Health::Slow => self.stats.slow_spells.add(1),
                Health::Stalled => self.stats.stalls.add(1),
            }
        }
    }
}
