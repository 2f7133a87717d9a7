//! Decides about a frame that is longer than all the buffers that the guest has posted.
//!
//! Usually more buffers are on their way. But a driver may own too few, or refill only after more
//! frames have come, and then both sides would wait for ever.

use std::time::Duration;

use super::timers::{Time, Timer, TimerTable};
use super::types::OversizeRule;

/// An idle driver may still be filling its ring for the first time, which takes milliseconds.
const GRACE: Duration = Duration::from_millis(100);
/// Without `EVENT_IDX`, a driver that waits for frames looks like one that is busy. This
/// is as long as it can be given before the default `--stall-timeout` discards all its frames.
pub const BLIND_GRACE: Duration = Duration::from_millis(1500);

/// How long ago a frame failed to fit, if the driver has since posted no buffer and got no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Waited {
    NotAtAll,
    Briefly,
    Grace,
    BlindGrace,
}

/// What is known about the driver of one ring.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Oversize {
    pub(super) event_idx: bool,
    /// It will post no buffer before it gets a frame.
    idle: bool,
    waited: Waited,
    /// It has once been idle after its grace, so its ring is as full as it gets.
    pub(super) filled: bool,
}

impl Oversize {
    pub fn new(event_idx: bool) -> Self {
        Self { event_idx, idle: false, waited: Waited::NotAtAll, filled: false }
    }

    pub fn set_idle(&mut self, idle: bool) {
        self.idle = idle;
        self.filled |= idle && self.waited >= Waited::Grace;
    }

    /// A frame does not fit, although the guest has buffers.
    pub fn on_too_few(&mut self, now: Time, timers: &mut TimerTable) {
        if self.waited == Waited::NotAtAll {
            self.waited = Waited::Briefly;
            timers.set(Timer::Oversize, now + GRACE);
        }
    }

    /// The driver has posted a buffer or got a frame, so more buffers may come.
    pub fn restart(&mut self, timers: &mut TimerTable) {
        self.waited = Waited::NotAtAll;
        timers.stop(Timer::Oversize);
    }

    pub fn on_timer(&mut self, now: Time, timers: &mut TimerTable) {
        if self.waited == Waited::Briefly {
            self.waited = Waited::Grace;
            self.filled |= self.idle;
            if !self.event_idx {
                timers.set(Timer::Oversize, now + (BLIND_GRACE - GRACE));
            }
        } else {
            self.waited = Waited::BlindGrace;
        }
    }

    pub fn rule(&self) -> OversizeRule {
        if self.idle && self.filled {
            OversizeRule::Drop
        } else if self.waited == Waited::BlindGrace {
            OversizeRule::DropIfInTheWay
        } else {
            OversizeRule::Keep
        }
    }

    /// Whether the driver may yet show that it is idle. It does not kick for that.
    pub fn needs_polling(&self) -> bool {
        self.event_idx && !self.idle
    }
}
