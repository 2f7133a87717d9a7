//! The dynamic limit on frames in flight: read from the TAP, but not yet taken by the guest.
//!
//! It is Linux's dynamic queue limits (`dql_completed` in `lib/dynamic_queue_limits.c`), counted in
//! frames. The limit grows when the guest was starved while frames were held back, up to a bound
//! on the delay. Otherwise it follows the least slack, which should cover one wake-up of ours at the guest's rate.

use std::time::Duration;

use super::drain_rate::DrainRate;
use super::timers::{Time, Timer, TimerTable};
use super::types::LimitMode;

/// One batch, which is also what Linux's driver takes in one poll.
const START: usize = 64;
/// Below this, the quarter of the limit that wakes delivery would be less than a frame.
const MIN: usize = 4;
/// The work that the guest should have left when it is refilled: about one wake-up of ours.
const MARGIN: Duration = Duration::from_micros(400);
/// Slack counts only if it has lasted this long, which is many refills of a busy guest.
const SLACK_HOLD_TIME: Duration = Duration::from_millis(10);
/// A guest that is starved with more work than this in its ring has a worker that lacks a CPU. More
/// frames would then add more delay than rate.
const MOST_WORK: Duration = Duration::from_micros(1200);
/// The limit may always exceed one poll of Linux's driver, which would else end in an interrupt.
const MORE_THAN_A_POLL: usize = 96;

/// The limit of one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dql {
    pub(super) mode: LimitMode,
    ring_size: usize,
    limit: usize,
    /// The least slack since the limit last changed. It counts once [`Timer::Slack`] has expired.
    least_slack: Option<usize>,
}

impl Dql {
    pub fn new(mode: LimitMode, ring_size: usize) -> Self {
        let mut dql = Self { mode, ring_size, limit: 0, least_slack: None };
        dql.set_limit(if mode == LimitMode::Auto { START } else { 0 });
        dql
    }

    /// The highest limit exceeds the ring's size, so that it never holds back a driver that refills
    /// only when its whole ring is used.
    pub fn set_limit(&mut self, limit: usize) {
        let floor = match self.mode {
            LimitMode::Fixed(frames) => frames.get().into(),
            LimitMode::Auto | LimitMode::Off => MIN,
        };
        self.limit = limit.max(floor).min(self.ring_size + START);
        self.least_slack = None;
    }

    pub fn limit(&self) -> Option<usize> {
        (self.mode != LimitMode::Off).then_some(self.limit)
    }

    /// How many more frames a guest may be given that has so many `in_ring`.
    pub fn room(&self, in_ring: usize) -> usize {
        self.limit().map_or(usize::MAX, |limit| limit.saturating_sub(in_ring))
    }

    /// How many of those it must take before a quarter of the limit is free.
    pub fn awaited(&self, in_ring: usize) -> usize {
        self.limit().map_or(0, |limit| (in_ring + limit.div_ceil(4)).saturating_sub(limit))
    }

    /// The guest has taken every frame. A fixed limit that had to grow is no longer needed.
    pub fn on_caught_up(&mut self) {
        if let LimitMode::Fixed(frames) = self.mode {
            self.set_limit(frames.get().into());
        }
    }

    /// The guest has taken all its frames while others were held back. If it has not even
    /// `refilled` its ring then, it needs more frames for that, whatever their delay.
    pub fn on_starved(
        &mut self,
        now: Time,
        refilled: bool,
        drain_rate: DrainRate,
        timers: &mut TimerTable,
    ) {
        if self.mode != LimitMode::Auto {
            return self.on_slack(now, 0, drain_rate, timers);
        }
        let grown = (3 * self.limit).div_ceil(2);
        let most = drain_rate.frames_in(MOST_WORK).max(MORE_THAN_A_POLL);
        self.set_limit(if refilled { grown.min(most) } else { grown });
    }

    /// It has taken some of them, and had `slack` more to go on with.
    pub fn on_slack(
        &mut self,
        now: Time,
        slack: usize,
        drain_rate: DrainRate,
        timers: &mut TimerTable,
    ) {
        let Some(least) = self.least_slack else {
            self.least_slack = Some(slack);
            timers.set(Timer::Slack, now + SLACK_HOLD_TIME);
            return;
        };
        let least = least.min(slack);
        self.least_slack = Some(least);
        if !timers.is_running(Timer::Slack) {
            let needed = drain_rate.frames_in(MARGIN) + 1;
            let lack = if self.mode == LimitMode::Auto { needed.saturating_sub(least) } else { 0 };
            let excess = least.saturating_sub(needed);
            self.set_limit(self.limit.saturating_add(lack).saturating_sub(excess.div_ceil(2)));
        }
    }

    /// The guest has long taken no frame. Its driver may wait for more before it refills, so at
    /// least one more must pass.
    pub fn grow_for_refill(&mut self, in_ring: usize) {
        self.set_limit((3 * self.limit.max(in_ring)).div_ceil(2));
    }
}
