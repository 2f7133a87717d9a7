//! Saves what the policy has learnt for a take-over, and restores it.
//!
//! Why delivery had stopped is not saved: the successor's first batch finds that out again. Its
//! options may differ, so it keeps only what still holds under them.

use super::batch_size::BatchSize;
use super::delivery::Delivery;
use super::drain_rate::LONGEST_GAP;
use super::early_drop::Flood;
use super::intake::Intake;
use super::policy::{Policy, RxRing};
use super::timers::{Time, Timer};
use super::types::{Health, LimitMode, NewRing, Rules};
use super::watchdog::Watchdog;
use crate::packet::{Check, Sampling, Signature};
use crate::take_over::{
    SavedBatchSize, SavedCheck, SavedDelivery, SavedFlood, SavedHealth, SavedPolicy, SavedWatchdog,
};

/// The stored counts are this narrow, so that none can overflow the rules' arithmetic.
fn narrow(count: impl TryInto<u32>) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Policy {
    pub fn save(&self, now: Time) -> SavedPolicy {
        let time_left = |timer| self.timers.deadline(timer).map(|deadline| deadline - now);
        let timeout = self.rules().stall_timeout.unwrap_or_default();
        let BatchSize { next, len, added, read, .. } = self.batch_size;
        SavedPolicy {
            intake_stopped: self.intake == Intake::Stopped,
            batch_size: SavedBatchSize {
                next: narrow(next),
                len: narrow(len),
                added: narrow(added),
                read: narrow(read),
            },
            watchdog: SavedWatchdog {
                health: match self.watchdog.health {
                    Health::Normal => SavedHealth::Normal,
                    Health::Slow => SavedHealth::Slow,
                    Health::Stalled => SavedHealth::Stalled,
                },
                without_progress: time_left(Timer::Stall).map(|left| timeout.saturating_sub(left)),
                lateness: self.watchdog.lateness,
                unsettled: now - self.watchdog.since,
                owed_frames: self.watchdog.owed.map(narrow),
            },
            shaping_left: time_left(Timer::EndShaping),
            gso_fallback_left: self.gso_fallback.left(now, &self.timers),
            gso_segments: narrow(self.gso_fallback.segments),
            floods: self.floods.list().iter().map(save_flood).collect(),
            ring: match &self.ring {
                RxRing::Running(delivery) => Some(save_delivery(delivery)),
                RxRing::Stopped | RxRing::Disabled => None,
            },
        }
    }

    /// No time has passed since `save`.
    pub fn restore(saved: &SavedPolicy, rules: Rules, now: Time) -> Self {
        let mut policy = Self::new(rules);
        if saved.intake_stopped {
            policy.intake = Intake::Stopped;
        }
        let SavedBatchSize { next, len, added, read } = saved.batch_size;
        policy.batch_size.next = next as usize;
        policy.batch_size.len = len as usize;
        policy.batch_size.added = added as usize;
        policy.batch_size.read = read as usize;
        policy.restore_watchdog(&saved.watchdog, now);
        if let Some(left) = saved.shaping_left {
            policy.timers.set(Timer::EndShaping, now + left);
        }
        if let Some(left) = saved.gso_fallback_left {
            policy.timers.set(Timer::EndGsoFallback, now + left);
        }
        policy.gso_fallback.segments = saved.gso_segments as usize;
        for flood in &saved.floods {
            policy.floods.add(now, restore_flood(flood, now), &mut policy.timers);
        }
        if let Some(ring) = &saved.ring {
            policy.ring = RxRing::Running(restore_delivery(ring, rules.limit));
        }
        policy
    }

    fn restore_watchdog(&mut self, saved: &SavedWatchdog, now: Time) {
        let timeout = self.rules().stall_timeout.unwrap_or_default();
        self.watchdog = Watchdog {
            health: match saved.health {
                SavedHealth::Normal => Health::Normal,
                SavedHealth::Slow => Health::Slow,
                SavedHealth::Stalled => Health::Stalled,
            },
            lateness: saved.lateness.min(timeout),
            since: now - saved.unsettled,
            owed: saved.owed_frames.map(|frames| frames as usize),
        };
        if let Some(waited) = saved.without_progress {
            self.timers.set(Timer::Stall, now + timeout.saturating_sub(waited));
        }
        self.watchdog.follow(&self.rules(), &mut self.timers);
    }
}

fn save_delivery(delivery: &Delivery) -> SavedDelivery {
    let Delivery { in_flight, dql, drain_rate, polling, oversize, .. } = delivery;
    let unreplaced = |end: u64| narrow(end.saturating_sub(in_flight.replaced));
    SavedDelivery {
        size: in_flight.ring_size,
        event_idx: oversize.event_idx,
        avail_index: in_flight.seen,
        unreplaced: unreplaced(in_flight.used),
        unreplaced_is_exact: in_flight.exact,
        frame_ends: in_flight.ends.iter().map(|end| unreplaced(*end)).collect(),
        auto_limit: if dql.mode == LimitMode::Auto { dql.limit().map(narrow) } else { None },
        drain_interval: drain_rate.interval(),
        drain_milliframes: narrow(drain_rate.milliframes),
        kicks_to_confirm: polling.kicks_to_confirm,
        filled: oversize.filled,
    }
}

fn restore_delivery(saved: &SavedDelivery, limit: LimitMode) -> Delivery {
    let ring = NewRing {
        size: saved.size,
        event_idx: saved.event_idx,
        next_avail: saved.avail_index,
        unused: saved.unreplaced_is_exact,
    };
    let mut delivery = Delivery::new(ring, limit);
    delivery.in_flight.used = saved.unreplaced.into();
    delivery.in_flight.ends.extend(saved.frame_ends.iter().map(|end| u64::from(*end)));
    if let (LimitMode::Auto, Some(frames)) = (limit, saved.auto_limit) {
        delivery.dql.set_limit(frames as usize);
    }
    let interval = saved.drain_interval.min(LONGEST_GAP);
    delivery.drain_rate.interval_ns = interval.subsec_nanos().into();
    delivery.drain_rate.milliframes = saved.drain_milliframes.into();
    delivery.polling.kicks_to_confirm = saved.kicks_to_confirm;
    delivery.oversize.filled = saved.filled;
    delivery
}

fn save_flood(flood: &Flood) -> SavedFlood {
    let Sampling { signature: Signature { lens, checks }, keep } = &flood.sampling;
    SavedFlood {
        lens: [*lens.start(), *lens.end()],
        checks: checks
            .iter()
            .map(|&Check { offset, mask, value, equal }| SavedCheck { offset, mask, value, equal })
            .collect(),
        keep: *keep,
        served: narrow(flood.served),
    }
}

fn restore_flood(saved: &SavedFlood, now: Time) -> Flood {
    let [shortest, longest] = saved.lens;
    let checks = saved.checks.iter().map(|&SavedCheck { offset, mask, value, equal }| Check {
        offset,
        mask,
        value,
        equal,
    });
    let signature = Signature { lens: shortest..=longest, checks: checks.collect() };
    let sampling = Sampling { signature, keep: saved.keep.clamp(1, Sampling::ALL) };
    Flood::new(now, sampling, saved.served.into())
}
