//! Decides when the kernel must segment GSO frames, in front of the TAP's ring.
//!
//! That ring counts a GSO frame as one, so a full one can hold dozens of times the work, which no
//! qdisc manages.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;
use super::drain_rate::DrainRate;
use super::hold_down::HOLD_DOWN;
use super::types::Gso;
use crate::stats::StopReason;

/// Below this many bits a second, a frame of 64 KiB delays all others by over a millisecond.
const LEAST_RATE: u64 = 500_000_000;
/// The frames in the TAP's ring, and the most work that they should be: CoDel's target.
const RING: (usize, Duration) = (64, Duration::from_millis(5));
/// A shorter backlog may be no more than a few time slices in which the guest did not run.
const STANDING: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GsoFallback {
    /// The time with too much work in the ring, less the time without.
    congested: Duration,
    /// For how much longer the kernel segments, and the segments that a frame had before.
    hold_down: Duration,
    segments: usize,
}

impl GsoFallback {
    pub fn is_plausible(&self) -> bool {
        bounds::times([self.congested, self.hold_down]) && bounds::counts([self.segments])
    }

    /// While frames are left in the TAP for a `backlog`, segmenting in the backend gains no rate.
    pub fn advance(
        &mut self,
        elapsed: Duration,
        backlog: Option<StopReason>,
        segments: usize,
        drain_rate: DrainRate,
    ) {
        self.segments = segments.max(if self.hold_down.is_zero() { 0 } else { self.segments });
        let congested = match backlog.filter(|_| self.segments > 1) {
            None | Some(StopReason::NoRing) => false,
            Some(StopReason::RateLimit) => true,
            Some(_) => drain_rate.time_for(RING.0 * self.segments) > RING.1,
        };
        self.congested = match congested {
            true => (self.congested + elapsed).min(STANDING),
            false => self.congested.saturating_sub(elapsed),
        };
        let standing = congested && self.congested == STANDING;
        self.hold_down = if standing { HOLD_DOWN } else { self.hold_down.saturating_sub(elapsed) };
    }

    pub fn hold_down(&self) -> Duration {
        self.hold_down
    }

    pub fn gso(&self, rate: Option<u64>) -> Gso {
        match rate {
            Some(..LEAST_RATE) => Gso::None,
            _ if self.hold_down.is_zero() => Gso::All,
            _ => Gso::Accepted,
        }
    }
}
