//! Decides when the kernel must segment GSO frames, in front of the TAP's ring.
//!
//! That ring and the limit on frames in flight count a GSO frame as one. So they can hold dozens of
//! times the work, which no qdisc manages. There are two cases:
//!
//! - The backend would segment the frames anyway. The kernel takes that over as soon as the guest is
//!   the bottleneck, which costs the guest nothing.
//! - The guest takes them whole. Segments cost it more work, so it gets those only if it is slow.

use std::time::Duration;

use super::batch_size::BatchSize;
use super::drain_rate::DrainRate;
use super::timers::{HOLD_DOWN, Time, Timer, TimerTable};
use super::types::Gso;
use crate::stats::StopReason;

/// Below this many bits a second, a frame of 64 KiB delays all others by over a millisecond.
const LEAST_RATE: u64 = 500_000_000;
/// The length of a segment on an ordinary Ethernet.
const SEGMENT_LEN: usize = 1514;
/// The frames in the TAP's ring, and the most work that they should be: CoDel's target.
const RING_FRAMES: usize = 64;
const RING_WORK: Duration = Duration::from_millis(5);

/// One of the two cases.
struct Rule {
    /// For how long its cause must have lasted.
    standing: Duration,
    end: Timer,
}

/// A shorter backlog may be no more than a few time slices in which the guest did not run.
const FOR_BACKEND: Rule = Rule { standing: Duration::from_millis(20), end: Timer::EndGsoFallback };
/// A mistake costs the guest its rate, so this waits for longer than a busy host delays a guest.
const FOR_GUEST: Rule = Rule { standing: Duration::from_millis(300), end: Timer::EndTsoFallback };

/// What a decision has found.
#[derive(Clone, Copy)]
pub struct Load<'p> {
    pub stop: Option<StopReason>,
    pub intake_stopped: bool,
    pub batch_size: &'p BatchSize,
    pub drain_rate: DrainRate,
}

/// A rule is in force while its cause is standing, and for [`HOLD_DOWN`] after that.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Cause {
    /// Whether it has been there since `updated`.
    present: bool,
    updated: Time,
    /// Up to then, the time with it less the time without.
    lasted: Duration,
}

impl Cause {
    fn is_gone(&self) -> bool {
        !self.present && self.lasted.is_zero()
    }

    fn update(&mut self, now: Time, present: bool, rule: &Rule, timers: &mut TimerTable) {
        if self.is_gone() && !present {
            return;
        }
        if self.present {
            self.lasted = (self.lasted + (now - self.updated)).min(rule.standing);
        } else {
            self.lasted = self.lasted.saturating_sub(now - self.updated);
        }
        if self.is_standing(rule) && !present {
            timers.set(rule.end, now + HOLD_DOWN);
        }
        self.present = present;
        self.updated = now;
    }

    fn is_standing(&self, rule: &Rule) -> bool {
        self.present && self.lasted == rule.standing
    }

    fn is_in_force(&self, rule: &Rule, timers: &TimerTable) -> bool {
        self.is_standing(rule) || timers.is_running(rule.end)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GsoFallback {
    full_ring: Cause,
    slow_guest: Cause,
    /// The segments in a frame from the TAP. During the fallback, those that it had before.
    pub(super) segments: usize,
}

impl GsoFallback {
    pub fn update(&mut self, now: Time, load: Load<'_>, timers: &mut TimerTable) {
        if load.stop.is_none() && self.full_ring.is_gone() && self.slow_guest.is_gone() {
            return;
        }
        let segments = load.batch_size.segments();
        if segments > self.segments || !self.full_ring.is_in_force(&FOR_BACKEND, timers) {
            self.segments = segments;
        }
        let (is_full, is_slow) = match load.stop {
            None | Some(StopReason::NoRing | StopReason::Blocked) => (false, false),
            Some(StopReason::RateLimit) => (self.leaves_gso_frames(load), false),
            Some(StopReason::InFlightLimit | StopReason::NoBuffers) => (
                self.leaves_gso_frames(load)
                    && load.drain_rate.time_for(RING_FRAMES * self.segments) > RING_WORK,
                self.is_too_slow(load, timers),
            ),
        };
        self.full_ring.update(now, is_full, &FOR_BACKEND, timers);
        self.slow_guest.update(now, is_slow, &FOR_GUEST, timers);
    }

    /// Whether frames that the backend would have to segment are left in the TAP.
    fn leaves_gso_frames(&self, load: Load<'_>) -> bool {
        load.intake_stopped && self.segments > 1
    }

    /// Whether the guest takes less than [`LEAST_RATE`] of large frames, or of their segments.
    fn is_too_slow(&self, load: Load<'_>, timers: &TimerTable) -> bool {
        let takes_large_frames = load.batch_size.is_direct();
        if !takes_large_frames && !self.slow_guest.is_in_force(&FOR_GUEST, timers) {
            return false;
        }
        let bits = 8 * load.batch_size.len.max(SEGMENT_LEN) as u64;
        load.drain_rate.time_for(1) > Duration::from_micros(bits * 1_000_000 / LEAST_RATE)
    }

    /// For how long the kernel will segment for the backend, at least.
    pub fn left(&self, now: Time, timers: &TimerTable) -> Option<Duration> {
        if self.full_ring.is_standing(&FOR_BACKEND) {
            return Some(HOLD_DOWN);
        }
        timers.deadline(FOR_BACKEND.end).map(|end| end - now)
    }

    /// `rate` is the limit in bits a second, if one looks at the size of frames.
    pub fn gso(&self, rate: Option<u64>, timers: &TimerTable) -> Gso {
        if rate.is_some_and(|rate| rate < LEAST_RATE)
            || self.slow_guest.is_in_force(&FOR_GUEST, timers)
        {
            Gso::None
        } else if self.full_ring.is_in_force(&FOR_BACKEND, timers) {
            Gso::Accepted
        } else {
            Gso::All
        }
    }
}
