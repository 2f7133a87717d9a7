//! Finds a guest that holds its senders for too long.
//!
//! Frames in a qdisc stay charged to their socket, so holding them is only safe while it is brief.
//! Time in which the guest is late fills a leaky bucket, which is as large as the stall timeout. A
//! guest that is merely overloaded is never late. One that crawls, or runs in fits, fills it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;
use super::drain_rate::DrainRate;
use super::types::{Backlog, Health, Rules};
use crate::stats::StopReason;

/// A guest is late if it takes no frame for this long, or needs as long for a burst. At 1,000
/// datagrams a second, a socket is full soon after.
const LATE: Duration = Duration::from_millis(150);
/// A burst is this many frames, or this many bytes if that is less: a batch, or a socket's buffer.
const BURST: (usize, usize) = (64, 256 << 10);
/// The bucket leaks this many times slower than it fills, so that a guest that is late for a fifth
/// of its time or more ends up slow.
const LEAK: u32 = 4;

/// What the watchdog needs to know of the policy's state.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub rules: Rules,
    pub stop: Option<StopReason>,
    pub waiting: usize,
    pub frame_len: usize,
    pub drain_rate: DrainRate,
}

impl Inputs {
    fn by_guest(&self) -> bool {
        self.stop.is_some_and(StopReason::is_the_guests)
    }

    fn timeout(&self) -> Duration {
        self.rules.stall_timeout.unwrap_or_default()
    }

    /// The level to which a full bucket leaks in one timeout.
    fn recovered(&self) -> Duration {
        self.timeout() - self.timeout() / LEAK
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Watchdog {
    health: Health,
    /// How long frames have waited for the guest since it last took one, and for a ring.
    unserved: Duration,
    paused: Duration,
    /// The level of the bucket, without `unserved`.
    lateness: Duration,
}

impl Watchdog {
    pub fn is_plausible(&self) -> bool {
        bounds::times([self.unserved, self.paused, self.lateness])
    }

    pub fn health(&self) -> Health {
        self.health
    }

    /// If the guest has `moved` and the timer is overdue, it is the worker that was late.
    pub fn advance(&mut self, elapsed: Duration, inputs: Inputs, moved: bool) {
        match inputs.stop {
            _ if self.health == Health::Stalled || inputs.rules.stall_timeout.is_none() => {}
            Some(StopReason::NoRing) => self.paused += elapsed,
            _ if !inputs.by_guest() => self.lateness = self.lateness.saturating_sub(elapsed / LEAK),
            _ if moved && self.next(inputs).is_some_and(|due| elapsed > due) => {}
            _ => self.unserved += elapsed,
        }
    }

    /// The guest has taken or got a frame, or none is left for it.
    pub fn served(&mut self, inputs: Inputs) {
        if !self.unserved.is_zero() {
            self.lateness = match self.is_late(inputs) {
                true => (self.lateness + self.unserved).min(inputs.timeout()),
                false => self.lateness.saturating_sub(self.unserved / LEAK),
            };
            self.unserved = Duration::ZERO;
        }
    }

    pub fn refilled(&mut self, inputs: Inputs) {
        if self.health == Health::Stalled {
            self.served(inputs);
            (self.health, self.lateness) = (Health::Normal, self.lateness.min(inputs.recovered()));
        }
    }

    pub fn judge(&mut self, inputs: Inputs) {
        if inputs.stop != Some(StopReason::NoRing) {
            self.paused = Duration::ZERO;
        }
        if self.until_stalled(inputs) == Some(Duration::ZERO) {
            self.health = Health::Stalled;
        } else if self.until_slow(inputs) == Some(Duration::ZERO) {
            self.health = Health::Slow;
        } else if self.until_well(inputs) == Some(Duration::ZERO) {
            self.health = Health::Normal;
        }
    }

    /// The time until the verdict changes, if nothing else happens.
    pub fn next(&self, inputs: Inputs) -> Option<Duration> {
        let verdicts =
            [self.until_stalled(inputs), self.until_slow(inputs), self.until_well(inputs)];
        verdicts.into_iter().flatten().min()
    }

    fn is_late(&self, inputs: Inputs) -> bool {
        let burst = BURST.0.min(BURST.1 / inputs.frame_len);
        self.unserved.max(inputs.drain_rate.time_for(burst)) >= LATE
    }

    fn until_stalled(&self, inputs: Inputs) -> Option<Duration> {
        let waited = match inputs.stop? {
            _ if self.health == Health::Stalled || inputs.waiting == 0 => return None,
            StopReason::RateLimit => return None,
            StopReason::NoRing => self.paused,
            StopReason::InFlightLimit | StopReason::NoBuffers => self.unserved,
        };
        Some(inputs.rules.stall_timeout?.saturating_sub(waited))
    }

    /// Where frames hold no sender, a slow guest harms no one else.
    fn until_slow(&self, inputs: Inputs) -> Option<Duration> {
        let judged = self.health == Health::Normal && inputs.rules.backlog == Backlog::Qdisc;
        let timeout = inputs.rules.stall_timeout.filter(|_| judged && inputs.by_guest())?;
        Some(match self.is_late(inputs) {
            true => timeout.saturating_sub(self.lateness + self.unserved),
            false => LATE - self.unserved,
        })
    }

    fn until_well(&self, inputs: Inputs) -> Option<Duration> {
        let late =
            || inputs.stop == Some(StopReason::NoRing) || self.is_late(inputs) && inputs.by_guest();
        (self.health == Health::Slow && !late())
            .then(|| self.lateness.saturating_sub(inputs.recovered()).saturating_mul(LEAK))
    }
}
