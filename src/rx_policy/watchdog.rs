//! Finds a guest that holds its senders for too long.
//!
//! Frames in a qdisc stay charged to their socket, so holding them is only safe while it is brief.
//! Two rules bound that. Neither asks why the frames wait, unless it is for our own limit on the rate.
//!
//! - **Stalled.** Frames have waited for the stall timeout, and the guest has shown no *progress*: it has
//!   neither taken a frame nor posted a buffer. Any progress ends the stall.
//! - **Slow.** A guest that holds senders owes a *burst* of frames in each *period*. If a burst takes
//!   longer, all of its time is added to the guest's *lateness*, and a quarter of any other time is
//!   taken off. The guest is slow when its lateness reaches the timeout, and until that is down to
//!   three quarters.
//!
//! A guest can feign progress, and so put off a stall. But only frames that it has really been given
//! count towards a burst, so the second rule alone keeps the manual's promise. With a timeout T, a
//! guest that holds senders for 2 T and is not slow has been late for at most 1.25 T. All but one
//! period of the other 0.75 T went on whole bursts, which makes 106 frames for each second of 2 T.

use std::time::Duration;

use super::timers::{Time, Timer, TimerTable};
use super::types::{Backlog, Health, Rules};
use crate::rate_limit::Traffic;

/// At 1,000 datagrams a second, a socket is full soon after this. With a short timeout, the period
/// is a quarter of that, and the burst shrinks with it.
const PERIOD: Duration = Duration::from_millis(150);
/// A burst is a batch of frames. A long frame counts once for each `FRAME_BYTES`, so that a socket's
/// buffer of 256 KiB is a burst too.
const BURST: u32 = 64;
const FRAME_BYTES: usize = 4096;
/// Lateness shrinks this many times slower than it grows, so that a guest that is late for a fifth
/// of its time or more ends up slow.
const LEAK: u32 = 4;
/// While a burst is owed, the guest is checked this often in each period. A worker that loses its
/// CPU is then overdue early in the period, and the guest keeps the rest of that.
const CHECKS_PER_PERIOD: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Watchdog {
    pub(super) health: Health,
    /// The lateness at the time `since`.
    pub(super) lateness: Duration,
    pub(super) since: Time,
    /// The frames that are missing from the burst that has been owed since then.
    pub(super) owed: Option<usize>,
}

fn period(timeout: Duration) -> Duration {
    PERIOD.min(timeout / 4)
}

/// The lateness at which a slow guest is well again.
fn recovered(timeout: Duration) -> Duration {
    timeout - timeout / LEAK
}

impl Watchdog {
    /// Forgets the verdicts that cannot be reached under `rules`.
    pub fn follow(&mut self, rules: &Rules, timers: &mut TimerTable) {
        if rules.stall_timeout.is_none() {
            *self = Self::default();
            timers.stop(Timer::Stall);
        }
        // Where frames hold no sender, a slow guest harms no one else.
        if rules.backlog != Backlog::Qdisc {
            let health = if self.health == Health::Slow { Health::Normal } else { self.health };
            *self = Self { health, ..Self::default() };
        }
        timers.stop(Timer::Lateness);
    }

    /// The guest has taken frames, or has posted buffers.
    pub fn on_progress(&mut self, now: Time, timers: &mut TimerTable) {
        timers.stop(Timer::Stall);
        // It keeps its lateness, so it is slow as soon as it is late again.
        if self.health == Health::Stalled {
            self.health = Health::Normal;
            self.since = now;
        }
    }

    /// [`Timer::Stall`] has expired.
    pub fn on_stall(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        self.end_burst(now, timeout, timers);
        self.health = Health::Stalled;
    }

    pub fn on_delivered(
        &mut self,
        now: Time,
        delivered: Traffic,
        timeout: Duration,
        timers: &mut TimerTable,
    ) {
        let Some(owed) = self.owed else { return };
        let paid = delivered.frames.max(delivered.bytes / FRAME_BYTES);
        if paid < owed {
            self.owed = Some(owed - paid);
        } else {
            self.end_burst(now, timeout, timers);
        }
    }

    /// The worker has not run for this time, which therefore does not count.
    pub fn on_worker_late(&mut self, time: Duration, timers: &mut TimerTable) {
        self.since = self.since + time;
        timers.postpone(Timer::Stall, time);
    }

    /// No frame is left for the guest, or only our own limit on the rate holds them back.
    pub fn on_guest_clear(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        timers.stop(Timer::Stall);
        if self.owed.is_some() {
            self.end_burst(now, timeout, timers);
        }
    }

    /// Frames wait for the guest or its front end.
    pub fn on_waiting(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        if self.health != Health::Stalled && !timers.is_running(Timer::Stall) {
            timers.set(Timer::Stall, now + timeout);
        }
    }

    /// They hold their senders, or would if the guest were not slow.
    pub fn on_holding(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        if self.owed.is_none() {
            self.settle(now, timeout);
            let burst = (period(timeout) * BURST).as_micros().div_ceil(PERIOD.as_micros());
            self.owed = Some(usize::try_from(burst).unwrap_or(usize::MAX));
            timers.stop(Timer::Lateness);
        }
    }

    /// Finds the guest slow or well again, unless [`Timer::Lateness`] says that it is too early.
    pub fn judge(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        if timers.is_running(Timer::Lateness) {
            return;
        }
        if self.owed.is_some() {
            let interval = period(timeout) / CHECKS_PER_PERIOD;
            let mut slow_at =
                self.since + timeout.saturating_sub(self.lateness).max(period(timeout));
            // A guest that dies in the middle of a burst is not called slow just before its stall.
            if let Some(stall_at) = timers.deadline(Timer::Stall)
                && stall_at <= slow_at + interval
            {
                slow_at = slow_at.max(stall_at);
            }
            if now < slow_at {
                // Once it is late, the checks get rarer.
                let elapsed = now - self.since;
                let pause = if elapsed < period(timeout) { interval } else { elapsed };
                timers.set(Timer::Lateness, slow_at.min(now + pause));
            } else {
                self.health = Health::Slow;
            }
        } else if self.health == Health::Slow {
            self.settle(now, timeout);
            if self.health == Health::Slow {
                let excess = self.lateness - recovered(timeout);
                timers.set(Timer::Lateness, now + excess.saturating_mul(LEAK));
            }
        }
    }

    fn end_burst(&mut self, now: Time, timeout: Duration, timers: &mut TimerTable) {
        self.settle(now, timeout);
        self.owed = None;
        timers.stop(Timer::Lateness);
    }

    /// Brings the lateness up to `now`.
    fn settle(&mut self, now: Time, timeout: Duration) {
        let elapsed = now - self.since;
        self.since = now;
        if self.owed.is_some() && elapsed >= period(timeout) {
            self.lateness = self.lateness.saturating_add(elapsed).min(timeout);
            if self.lateness == timeout {
                self.health = Health::Slow;
            }
        } else if !self.lateness.is_zero() {
            self.lateness = self.lateness.saturating_sub(elapsed / LEAK);
        }
        if self.health == Health::Slow && self.lateness <= recovered(timeout) {
            self.health = Health::Normal;
        }
    }
}
