//! Decides when the kernel must segment GSO frames, in front of the TAP's ring.
//!
//! That ring counts a GSO frame as one, so a full one can hold dozens of times the work, which no
//! qdisc manages.

use std::time::Duration;

use super::drain_rate::DrainRate;
use super::timers::{HOLD_DOWN, Time, Timer, TimerTable};
use super::types::Gso;
use crate::stats::StopReason;

/// Below this many bits a second, a frame of 64 KiB delays all others by over a millisecond.
const LEAST_RATE: u64 = 500_000_000;
/// The frames in the TAP's ring, and the most work that they should be: CoDel's target.
const RING_FRAMES: usize = 64;
const RING_WORK: Duration = Duration::from_millis(5);
/// A shorter backlog may be no more than a few time slices in which the guest did not run.
const STANDING: Duration = Duration::from_millis(20);

/// The kernel segments while there is a standing backlog, and then until [`Timer::EndGsoFallback`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GsoFallback {
    /// Whether the ring has had too much work since `updated`.
    congested: bool,
    updated: Time,
    /// Up to then, the time with too much work less the time without.
    congested_for: Duration,
    /// The segments in a frame from the TAP. During the fallback, those that it had before.
    pub(super) segments: usize,
}

impl GsoFallback {
    /// While frames are left in the TAP for a `backlog`, segmenting in the backend gains no rate.
    pub fn update(
        &mut self,
        now: Time,
        backlog: Option<StopReason>,
        segments: usize,
        drain_rate: DrainRate,
        timers: &mut TimerTable,
    ) {
        if self.congested {
            self.congested_for = (self.congested_for + (now - self.updated)).min(STANDING);
        } else if !self.congested_for.is_zero() {
            self.congested_for = self.congested_for.saturating_sub(now - self.updated);
        }
        if segments > self.segments || !self.is_active(timers) {
            self.segments = segments;
        }
        let was_standing = self.is_standing();
        self.congested = self.segments > 1
            && match backlog {
                None | Some(StopReason::NoRing | StopReason::Blocked) => false,
                Some(StopReason::RateLimit) => true,
                Some(StopReason::InFlightLimit | StopReason::NoBuffers) => {
                    drain_rate.time_for(RING_FRAMES * self.segments) > RING_WORK
                }
            };
        if was_standing && !self.congested {
            timers.set(Timer::EndGsoFallback, now + HOLD_DOWN);
        }
        if self.congested || !self.congested_for.is_zero() {
            self.updated = now;
        }
    }

    pub fn is_standing(&self) -> bool {
        self.congested && self.congested_for == STANDING
    }

    fn is_active(&self, timers: &TimerTable) -> bool {
        self.is_standing() || timers.is_running(Timer::EndGsoFallback)
    }

    /// `rate` is the limit in bits a second, if one looks at the size of frames.
    pub fn gso(&self, rate: Option<u64>, timers: &TimerTable) -> Gso {
        if rate.is_some_and(|rate| rate < LEAST_RATE) {
            Gso::None
        } else if self.is_active(timers) {
            Gso::Accepted
        } else {
            Gso::All
        }
    }
}
