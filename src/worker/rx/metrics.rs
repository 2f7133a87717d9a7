//! Shows the policy's state to the outside: in the counters, and to perf.

use probe::probe;

use crate::rx_policy::{Gauges, Health, Progress, Time};
use crate::stats::{RxStats, StopReason};

pub struct Metrics<'s> {
    pair: usize,
    stats: &'s RxStats,
    /// The state that was last recorded, and when.
    gauges: Gauges,
    recorded_at: Time,
}

impl<'s> Metrics<'s> {
    pub fn new(pair: usize, stats: &'s RxStats) -> Self {
        Self { pair, stats, gauges: Gauges::default(), recorded_at: Time::START }
    }

    /// Goes on from a state whose beginning a predecessor has counted.
    pub fn resume(&mut self, now: Time, gauges: Gauges) {
        self.gauges = gauges;
        self.recorded_at = now;
    }

    pub fn on_progress(&self, progress: Progress) {
        if progress.refilled || progress.consumed > 0 {
            probe!(vhost_user_tap, refill, self.pair, progress.consumed);
        }
    }

    pub fn record(&mut self, now: Time, gauges: Gauges, waiting: usize) {
        let (before, limit) = (self.gauges, gauges.limit);
        if before.intake_stopped {
            self.stats.stopped_ns.add_time(now - self.recorded_at);
        }
        if let Some(reason) = before.stop {
            self.stats.stop_reasons_ns[&reason].add_time(now - self.recorded_at);
        }
        self.resume(now, gauges);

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
        if gauges.health != before.health {
            match gauges.health {
                Health::Normal => {}
                Health::Slow => self.stats.slow_spells.add(1),
                Health::Stalled => self.stats.stalls.add(1),
            }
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
        (Health::Normal, Some(StopReason::Blocked)) => 7,
    }
}
