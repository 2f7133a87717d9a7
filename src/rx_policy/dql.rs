//! The dynamic limit on frames in flight: read from the TAP, but not yet taken by the guest.
//!
//! It is Linux's dynamic queue limits (`dql_completed` in `lib/dynamic_queue_limits.c`), counted in
//! frames. The limit grows when the guest was starved while frames were held back. Otherwise it
//! follows the least slack, which should cover one wake-up of ours at the guest's rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;
use super::drain_rate::DrainRate;
use super::types::{LimitMode, Progress};

/// One batch, which is also what Linux's driver takes in one poll.
const START: usize = 64;
/// Below this, the quarter of the limit that wakes delivery would be less than a frame.
const MIN: usize = 4;
/// The work that the guest should have left when it is refilled: about one wake-up of ours.
const MARGIN: Duration = Duration::from_micros(400);
/// Slack counts only if it has lasted this long, which is many refills of a busy guest.
const SLACK_HOLD_TIME: Duration = Duration::from_millis(10);

/// The limit of one RX ring, from its start to its next stop.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dql {
    mode: LimitMode,
    ring_size: usize,
    limit: usize,
    in_ring: usize,
    /// The least slack since the limit last changed, and the time until it counts.
    slack: Option<(usize, Duration)>,
}

impl Dql {
    pub fn new(mode: LimitMode, ring_size: usize) -> Self {
        let mut dql = Self { mode, ring_size, ..Self::default() };
        dql.set_limit(if mode == LimitMode::Auto { START } else { 0 });
        dql
    }

    pub fn is_plausible(&self) -> bool {
        let slack = self.slack.map_or(0, |(slack, _)| slack);
        bounds::counts([self.ring_size, self.limit, self.in_ring, slack])
    }

    pub fn set_mode(&mut self, mode: LimitMode) {
        *self = Self { in_ring: self.in_ring, ..Self::new(mode, self.ring_size) };
    }

    /// The highest limit exceeds the ring's size, so that it never holds back a driver that refills
    /// only when its whole ring is used.
    fn set_limit(&mut self, limit: usize) {
        let floor =
            if let LimitMode::Fixed(frames) = self.mode { frames.get().into() } else { MIN };
        (self.limit, self.slack) = (limit.max(floor).min(self.ring_size + START), None);
    }

    pub fn limit(&self) -> Option<usize> {
        (self.mode != LimitMode::Off && self.ring_size > 0).then_some(self.limit)
    }

    /// How many more frames the guest may be given.
    pub fn room(&self) -> usize {
        self.limit().map_or(usize::MAX, |limit| limit.saturating_sub(self.in_ring))
    }

    /// How many frames the guest must take before a quarter of the limit is free.
    pub fn awaited(&self) -> usize {
        self.limit().map_or(0, |limit| (self.in_ring + limit.div_ceil(4)).saturating_sub(limit))
    }

    pub fn is_starved(&self) -> bool {
        self.in_ring == 0
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.slack.iter_mut().for_each(|(_, left)| *left = left.saturating_sub(elapsed));
    }

    pub fn delivered(&mut self, frames: usize) {
        self.in_ring += frames;
    }

    /// Adapts to the guest's progress. While frames are held back, `queued` is how many of them are
    /// within the limit, and lack only buffers.
    pub fn consumed(&mut self, progress: Progress, queued: Option<usize>, drain_rate: DrainRate) {
        self.in_ring = self.in_ring.saturating_sub(progress.consumed);
        match (queued.map(|queued| self.in_ring + queued), self.mode) {
            (_, LimitMode::Fixed(_)) if progress.caught_up => self.set_limit(0),
            (Some(0), LimitMode::Auto) => self.set_limit((3 * self.limit).div_ceil(2)),
            (Some(slack), _) => self.follow_slack(slack, drain_rate),
            (None, _) => {}
        }
    }

    /// The guest has long taken no frame. Its driver may wait for more before it refills, so at
    /// least one more must pass.
    pub fn grow_for_refill(&mut self) {
        self.set_limit((3 * self.limit.max(self.in_ring)).div_ceil(2));
    }

    fn follow_slack(&mut self, slack: usize, drain_rate: DrainRate) {
        let (least, left) = self.slack.get_or_insert((slack, SLACK_HOLD_TIME));
        *least = slack.min(*least);
        if left.is_zero() {
            let (least, needed) = (*least, drain_rate.frames_in(MARGIN) + 1);
            let lack = if self.mode == LimitMode::Auto { needed.saturating_sub(least) } else { 0 };
            let excess = least.saturating_sub(needed);
            self.set_limit(self.limit.saturating_add(lack).saturating_sub(excess.div_ceil(2)));
        }
    }
}
