//! Shows the policy's state to the outside: in the counters, and to perf.

use probe::probe;

use crate::rx_policy::{Gauges, Health, Observation};
use crate::stats::{RxStats, StopReason};

pub struct Metrics<'s> {
    pair: usize,
    stats: &'s RxStats,
    /// As last counted.
    pub gauges: Gauges,
}

impl<'s> Metrics<'s> {
    pub fn new(pair: usize, stats: &'s RxStats) -> Self {
        Self { pair, stats, gauges: Gauges::default() }
    }

    pub fn observe(&self, Observation { elapsed, progress, .. }: Observation) {
        if progress.refilled || progress.consumed > 0 {
            probe!(vhost_user_tap, refill, self.pair, progress.consumed);
        }
        if self.gauges.intake_stopped {
            self.stats.stopped_ns.add_time(elapsed);
        }
        if let Some(reason) = self.gauges.stop {
            self.stats.stop_reasons_ns[&reason].add_time(elapsed);
        }
    }

    pub fn record(&mut self, gauges: Gauges, waiting: usize) {
        let (before, limit) = (std::mem::replace(&mut self.gauges, gauges), gauges.limit);
        self.stats.queue.held.set(waiting);
        self.stats.limit.set(limit.unwrap_or(0));
        probe!(vhost_user_tap, gate, self.pair, state(gauges), limit.unwrap_or(0));
        if gauges.intake_stopped && !before.intake_stopped {
            self.stats.stops.add(1);
            probe!(vhost_user_tap, stop, self.pair, waiting);
        } else if !gauges.intake_stopped && before.intake_stopped {
            self.stats.wakes.add(1);
            probe!(vhost_user_tap, wake, self.pair, waiting);
        }
        match gauges.health {
            health if health == before.health => {}
            Health::Normal => {}
            Health::Slow => self.stats.slow_spells.add(1),
            Health::Stalled => self.stats.stalls.add(1),
        }
    }
}

/// The numbers are those of the probe `gate`, and so must stay.
fn state(gauges: Gauges) -> u8 {
    match (gauges.health, gauges.stop) {
        (Health::Normal, None) if gauges.has_ring => 0,
        (Health::Normal, Some(StopReason::InFlightLimit)) => 1,
        (Health::Normal, Some(StopReason::NoBuffers)) => 2,
        (Health::Normal, Some(StopReason::RateLimit)) => 3,
        (Health::Normal, None | Some(StopReason::NoRing)) => 4,
        (Health::Slow, _) => 5,
        (Health::Stalled, _) => 6,
    }
}
