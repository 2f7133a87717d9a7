//! The dynamic limit on frames in flight: read from the TAP, but not yet taken by the guest.
//!
//! It is Linux's dynamic queue limits (DQL), counted in frames. The limit grows when the guest ran
//! dry while frames were held back, and otherwise follows the least slack, which should cover one
//! wake-up of ours at the guest's rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DrainRate, LimitMode, Progress};

const START: usize = 64;
const MIN: usize = 4;
/// The work that the guest should have left when it is refilled: about one wake-up of ours.
const MARGIN: Duration = Duration::from_micros(400);
/// Running dry may always grow the limit beyond what Linux's driver takes in one poll.
const LEAST_WORTHWHILE: usize = 96;
/// Slack counts only if it lasted this long, and over this many looks.
const WINDOW: Duration = Duration::from_millis(10);
const WINDOW_SAMPLES: u32 = 4;
/// After growing, the limit does not shrink for this long: what starved the guest tends to recur.
const CAUTION: Duration = Duration::from_millis(100);

/// The least slack seen over a stretch of congestion.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Window {
    left: Duration,
    samples: u32,
    slack: usize,
}

/// The limit of one RX ring, from its start to its next stop.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dql {
    mode: LimitMode,
    ring_size: usize,
    limit: usize,
    in_ring: usize,
    window: Option<Window>,
    caution: Duration,
    /// The most frames that the driver has taken without a refill.
    refill_after: usize,
    /// The driver shows when it has caught up, so growth by `give_way` can be taken back.
    tells: bool,
    before_giving_way: Option<usize>,
}

impl Dql {
    pub fn new(mode: LimitMode, ring_size: usize) -> Self {
        let mut dql = Self { mode, ring_size, ..Self::default() };
        dql.set_limit(if mode == LimitMode::Auto { START } else { 0 });
        dql
    }

    pub fn set_mode(&mut self, mode: LimitMode) {
        *self = Self { in_ring: self.in_ring, ..Self::new(mode, self.ring_size) };
    }

    /// The ceiling is more than the guest's ring holds, so there it leaves room.
    fn set_limit(&mut self, limit: usize) {
        let floor =
            if let LimitMode::Fixed(frames) = self.mode { frames.get().into() } else { MIN };
        (self.limit, self.window) = (limit.max(floor).min(self.ring_size + START), None);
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

    pub fn ran_dry(&self) -> bool {
        self.in_ring == 0
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.caution = self.caution.saturating_sub(elapsed);
        self.window.iter_mut().for_each(|window| window.left = window.left.saturating_sub(elapsed));
    }

    pub fn delivered(&mut self, frames: usize) {
        self.in_ring += frames;
    }

    /// Adapts to the guest's progress. While frames are held back, `queued` is how many of them are
    /// within the limit, and lack only buffers.
    pub fn taken(&mut self, progress: Progress, queued: Option<usize>, drain_rate: DrainRate) {
        self.in_ring = self.in_ring.saturating_sub(progress.taken);
        self.tells |= progress.caught_up;
        self.limit = self.before_giving_way.take().unwrap_or(self.limit);
        match (queued.map(|queued| self.in_ring + queued), self.mode) {
            (_, LimitMode::Fixed(_)) if progress.caught_up => self.set_limit(0),
            (Some(0), LimitMode::Auto) => self.feed(progress, drain_rate),
            (Some(slack), _) => self.follow_slack(slack, drain_rate),
            (None, _) => {}
        }
    }

    /// The guest has long taken no frame. Its driver may wait for more before it refills, so at
    /// least one more must pass.
    pub fn give_way(&mut self) {
        if self.tells {
            self.before_giving_way.get_or_insert(self.limit);
        } else {
            self.caution = CAUTION;
        }
        self.set_limit((3 * self.limit.max(self.in_ring)).div_ceil(2));
    }

    /// The guest has run dry. Beyond three margins of work the cause is a lack of CPU for the
    /// worker, which more frames would turn into delay and not into rate.
    fn feed(&mut self, progress: Progress, drain_rate: DrainRate) {
        if !progress.refilled {
            self.refill_after = self.refill_after.max(progress.taken);
        }
        let most =
            LEAST_WORTHWHILE.max(2 * self.refill_after).max(drain_rate.frames_in(3 * MARGIN));
        self.caution = CAUTION;
        self.set_limit((3 * self.limit).div_ceil(2).min(most));
    }

    fn follow_slack(&mut self, slack: usize, drain_rate: DrainRate) {
        let window = self.window.get_or_insert(Window { left: WINDOW, samples: 0, slack });
        (window.samples, window.slack) = (window.samples + 1, window.slack.min(slack));
        if window.left.is_zero() && window.samples >= WINDOW_SAMPLES {
            let (slack, needed) = (window.slack, drain_rate.frames_in(MARGIN) + 1);
            let excess = if self.caution.is_zero() { slack.saturating_sub(needed) } else { 0 };
            let lack = if self.mode == LimitMode::Auto { needed.saturating_sub(slack) } else { 0 };
            self.set_limit((self.limit + lack).saturating_sub(excess.div_ceil(2)));
        }
    }
}
