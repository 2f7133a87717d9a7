//! Finds a guest that holds its senders for too long.
//!
//! Frames in a qdisc stay charged to their socket, so holding them is only safe while it is brief.
//! Time in which the guest is late fills a leaky bucket, which is as large as the stall timeout. A
//! guest that is merely overloaded is never late. One that crawls, or runs in fits, fills it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Backlog, DrainRate, Health, Rules};
use crate::stats::StopReason;

/// A guest is late if it takes no frame for this long, or needs as long for a burst. At 1,000
/// datagrams a second, a socket is full soon after.
const LATE: Duration = Duration::from_millis(150);
/// A burst is this many frames, or this many bytes if that is less.
const BURST: (usize, usize) = (64, 256 << 10);
/// The bucket leaks this many times slower than it fills.
const LEAK: u32 = 4;

/// How frames are being held.
#[derive(Clone, Copy)]
pub struct Held {
    pub rules: Rules,
    pub stop: Option<StopReason>,
    pub waiting: usize,
    pub frame_len: usize,
    pub drain_rate: DrainRate,
}

impl Held {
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
    pub fn health(&self) -> Health {
        self.health
    }

    /// If the guest has `moved` and the timer is overdue, it is the worker that was late.
    pub fn advance(&mut self, elapsed: Duration, held: Held, moved: bool) {
        match held.stop {
            _ if self.health == Health::Stalled || held.rules.stall_timeout.is_none() => {}
            Some(StopReason::NoRing) => self.paused += elapsed,
            _ if !held.by_guest() => self.lateness = self.lateness.saturating_sub(elapsed / LEAK),
            _ if moved && self.next(held).is_some_and(|due| elapsed > due) => {}
            _ => self.unserved += elapsed,
        }
    }

    /// The guest has taken or got a frame, or none is left for it.
    pub fn served(&mut self, held: Held) {
        if !self.unserved.is_zero() {
            self.lateness = match self.is_late(held) {
                true => (self.lateness + self.unserved).min(held.timeout()),
                false => self.lateness.saturating_sub(self.unserved / LEAK),
            };
            self.unserved = Duration::ZERO;
        }
    }

    pub fn refilled(&mut self, held: Held) {
        if self.health == Health::Stalled {
            self.served(held);
            (self.health, self.lateness) = (Health::Well, self.lateness.min(held.recovered()));
        }
    }

    pub fn judge(&mut self, held: Held) {
        if held.stop != Some(StopReason::NoRing) {
            self.paused = Duration::ZERO;
        }
        if self.until_stalled(held) == Some(Duration::ZERO) {
            self.health = Health::Stalled;
        } else if self.until_slow(held) == Some(Duration::ZERO) {
            self.health = Health::Slow;
        } else if self.until_well(held) == Some(Duration::ZERO) {
            self.health = Health::Well;
        }
    }

    /// The time until the verdict changes, if nothing else happens.
    pub fn next(&self, held: Held) -> Option<Duration> {
        let verdicts = [self.until_stalled(held), self.until_slow(held), self.until_well(held)];
        verdicts.into_iter().flatten().min()
    }

    fn is_late(&self, held: Held) -> bool {
        let burst = BURST.0.min(BURST.1 / held.frame_len);
        self.unserved.max(held.drain_rate.time_for(burst)) >= LATE
    }

    fn until_stalled(&self, held: Held) -> Option<Duration> {
        let waited = match held.stop? {
            _ if self.health == Health::Stalled || held.waiting == 0 => return None,
            StopReason::RateLimit => return None,
            StopReason::NoRing => self.paused,
            StopReason::InFlightLimit | StopReason::NoBuffers => self.unserved,
        };
        Some(held.rules.stall_timeout?.saturating_sub(waited))
    }

    /// Where frames hold no sender, a slow guest harms no one else.
    fn until_slow(&self, held: Held) -> Option<Duration> {
        let judged = self.health == Health::Well && held.rules.backlog == Backlog::Qdisc;
        let timeout = held.rules.stall_timeout.filter(|_| judged && held.by_guest())?;
        Some(match self.is_late(held) {
            true => timeout.saturating_sub(self.lateness + self.unserved),
            false => LATE - self.unserved,
        })
    }

    fn until_well(&self, held: Held) -> Option<Duration> {
        let late =
            || held.stop == Some(StopReason::NoRing) || self.is_late(held) && held.by_guest();
        (self.health == Health::Slow && !late())
            .then(|| self.lateness.saturating_sub(held.recovered()).saturating_mul(LEAK))
    }
}
