//! Decides about a frame that is longer than all the buffers that the guest has posted.
//!
//! Usually more buffers are on their way. But a driver may own too few, or refill only after more
//! frames have come, and then both sides would wait for ever.

use std::time::{Duration, Instant};

use super::{Progress, Shortage};

/// An idle driver may still be filling its ring for the first time.
const GRACE: Duration = Duration::from_millis(100);
/// A driver that never shows whether it is idle may just be busy.
const BLIND_GRACE: Duration = Duration::from_millis(500);
/// A driver does not kick when it becomes idle, so the gate looks, at intervals in this range.
const LOOKS: [Duration; 2] = [Duration::from_micros(100), Duration::from_secs(1)];

/// What is known about the driver of one ring.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Misfits {
    /// It will post no buffer before it gets a frame.
    idle: bool,
    /// It shows when it has caught up.
    tells: bool,
    /// A frame has been given up before, so the next one gets no grace.
    outgrown: bool,
}

impl Misfits {
    pub fn observe(&mut self, progress: Progress) {
        self.idle = progress.caught_up || progress.replenished;
        self.tells |= progress.caught_up;
    }

    /// Whether to give up a frame that has `waited` for more buffers.
    pub fn give_up(&mut self, shortage: Shortage, waited: Duration) -> bool {
        let in_vain = shortage != Shortage::NoBuffer && self.idle && waited >= self.grace();
        self.outgrown |= in_vain;
        in_vain || (shortage == Shortage::InTheWay && self.is_suspect(waited))
    }

    /// Whether such a frame should make way, if the frames behind it include one that fits.
    pub fn is_suspect(&self, waited: Duration) -> bool {
        !self.tells && waited >= BLIND_GRACE
    }

    /// When to look again at a frame that has waited `since` then.
    pub fn next_look(&self, since: Instant, now: Instant) -> Option<Instant> {
        let waited = now - since;
        if waited < self.grace() {
            Some(since + self.grace())
        } else if self.tells {
            Some(now + (waited / 2).clamp(LOOKS[0], LOOKS[1]))
        } else {
            (waited < BLIND_GRACE).then(|| since + BLIND_GRACE)
        }
    }

    fn grace(&self) -> Duration {
        if self.outgrown { Duration::ZERO } else { GRACE }
    }
}
