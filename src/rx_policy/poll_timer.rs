//! When to look at the guest's ring while it is at the limit on frames in flight.
//!
//! Linux's driver kicks when it is asked to. FreeBSD's posts each buffer at once, but kicks only
//! when it has emptied the ring, which is too late. Such a driver is polled, for as long as that
//! finds progress before a kick does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::drain_rate::{DrainRate, LONGEST_GAP};

const MIN_PATIENCE: Duration = Duration::from_millis(2);
pub const MIN_POLL: Duration = Duration::from_micros(100);
/// Polling ends after this many kicks in a row have come first.
const PROMPT_KICKS: u8 = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PollTimer {
    /// The time at the limit in which the guest has taken no frame, and when it should have.
    waited: Duration,
    expected: Duration,
    /// The kicks that must still come in time before they are relied on.
    doubt: u8,
}

impl PollTimer {
    pub fn start(&mut self, expected: Duration) {
        (self.waited, self.expected) = (Duration::ZERO, expected.max(MIN_POLL));
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.waited += elapsed;
    }

    /// The guest `ran_dry` if it had taken all its frames by then.
    pub fn found_progress(&mut self, ran_dry: bool) {
        let by_polling = self.doubt > 0 && self.waited >= self.expected;
        self.doubt =
            if ran_dry || by_polling { PROMPT_KICKS } else { self.doubt.saturating_sub(1) };
    }

    /// Whether the guest has taken no frame for four times its usual interval.
    pub fn has_run_out(&self, drain_rate: DrainRate) -> bool {
        self.patience(drain_rate).is_zero()
    }

    /// The time until the next look. Polls that find nothing get ever rarer.
    pub fn next(&self, drain_rate: DrainRate) -> Duration {
        let poll = match self.expected.saturating_sub(self.waited) {
            _ if self.doubt == 0 => Duration::MAX,
            Duration::ZERO => (self.waited / 4).max(MIN_POLL),
            left => left,
        };
        poll.min(self.patience(drain_rate))
    }

    fn patience(&self, drain_rate: DrainRate) -> Duration {
        (4 * drain_rate.interval()).clamp(MIN_PATIENCE, LONGEST_GAP).saturating_sub(self.waited)
    }
}
