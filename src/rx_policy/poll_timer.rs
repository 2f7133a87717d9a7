//! When to look at the guest's ring while it is at the limit on frames in flight.
//!
//! Linux's driver kicks when it is asked to. FreeBSD's posts each buffer at once, but kicks only
//! when it has emptied the ring, which is too late. Such a driver is polled, for as long as that
//! finds progress before a kick does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;
use super::drain_rate::{DrainRate, LONGEST_GAP};

/// The least wait before the limit grows for a refill: above the jitter of a guest's scheduler.
const MIN_TIMEOUT: Duration = Duration::from_millis(2);
/// A timer is not much more exact than this.
pub const MIN_POLL: Duration = Duration::from_micros(100);
/// Polling ends after this many kicks in a row have come first, which is not by chance.
const PROMPT_KICKS: u8 = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PollTimer {
    /// The time at the limit in which the guest has taken no frame, and when it should have.
    waited: Duration,
    expected: Duration,
    /// The kicks that must still come in time before they are relied on.
    kicks_to_confirm: u8,
}

impl PollTimer {
    pub fn is_plausible(&self) -> bool {
        bounds::times([self.waited, self.expected])
    }

    pub fn start(&mut self, expected: Duration) {
        (self.waited, self.expected) = (Duration::ZERO, expected.max(MIN_POLL));
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.waited += elapsed;
    }

    /// The guest is `starved` if it had taken all its frames by then.
    pub fn found_progress(&mut self, starved: bool) {
        let by_polling = self.kicks_to_confirm > 0 && self.waited >= self.expected;
        self.kicks_to_confirm = if starved || by_polling {
            PROMPT_KICKS
        } else {
            self.kicks_to_confirm.saturating_sub(1)
        };
    }

    /// Whether the guest has taken no frame for four times its usual interval.
    pub fn has_expired(&self, drain_rate: DrainRate) -> bool {
        self.time_left(drain_rate).is_zero()
    }

    /// The time until the next poll. Polls that find nothing get ever rarer.
    pub fn next(&self, drain_rate: DrainRate) -> Duration {
        let poll = match self.expected.saturating_sub(self.waited) {
            _ if self.kicks_to_confirm == 0 => Duration::MAX,
            Duration::ZERO => (self.waited / 4).max(MIN_POLL),
            left => left,
        };
        poll.min(self.time_left(drain_rate))
    }

    fn time_left(&self, drain_rate: DrainRate) -> Duration {
        (4 * drain_rate.interval()).clamp(MIN_TIMEOUT, LONGEST_GAP).saturating_sub(self.waited)
    }
}
