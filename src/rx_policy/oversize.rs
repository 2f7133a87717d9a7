//! Decides about a frame that is longer than all the buffers that the guest has posted.
//!
//! Usually more buffers are on their way. But a driver may own too few, or refill only after more
//! frames have come, and then both sides would wait for ever.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::poll_timer::MIN_POLL;
use super::types::{OversizeRule, Progress, Shortage};

/// An idle driver may still be filling its ring for the first time, which takes milliseconds.
const GRACE: Duration = Duration::from_millis(100);
/// Without `EVENT_IDX`, a driver that waits for frames looks like one that is busy. This
/// is as long as it can be given before the default `--stall-timeout` discards all its frames.
pub const BLIND_GRACE: Duration = Duration::from_millis(1500);

/// What is known about the driver of one ring.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Oversize {
    event_idx: bool,
    /// It will post no buffer before it gets a frame.
    idle: bool,
    /// The time without buffers, since it last posted one or got a frame.
    waited: Duration,
    /// It has had its grace.
    filled: bool,
}

impl Oversize {
    pub fn new(event_idx: bool) -> Self {
        Self { event_idx, ..Self::default() }
    }

    pub fn is_plausible(&self) -> bool {
        self.waited <= BLIND_GRACE
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.waited = (self.waited + elapsed).min(BLIND_GRACE);
    }

    pub fn restart(&mut self) {
        self.waited = Duration::ZERO;
    }

    pub fn observe(&mut self, progress: Progress) {
        self.idle = progress.caught_up || progress.replenished;
        if progress.refilled {
            self.restart();
        }
        self.filled |= self.idle && self.waited >= GRACE;
    }

    pub fn rule(&self) -> OversizeRule {
        match self.idle && self.filled {
            true => OversizeRule::Drop,
            false if !self.event_idx && self.waited == BLIND_GRACE => OversizeRule::DropIfInTheWay,
            false => OversizeRule::Keep,
        }
    }

    /// Whether the rule has become stricter than the one that kept the frame.
    pub fn ends(&self, shortage: Shortage) -> bool {
        matches!(shortage, Shortage::TooFew(kept_by) if self.rule() > kept_by)
    }

    /// The time until the next look. A driver does not kick when it becomes idle.
    pub fn next(&self, shortage: Shortage) -> Option<Duration> {
        match shortage {
            Shortage::NoBuffer => None,
            _ if self.idle => Some(GRACE.saturating_sub(self.waited)),
            _ if self.event_idx => Some((self.waited / 2).max(MIN_POLL)),
            _ => Some(BLIND_GRACE - self.waited).filter(|left| !left.is_zero()),
        }
    }
}
