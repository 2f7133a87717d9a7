//! The dynamic limit on frames in flight: read from the TAP, but not yet taken by the guest.
//!
//! It is Linux's byte queue limits, counted in frames. The limit grows when the guest ran dry while
//! frames were held back, and otherwise follows the least slack, which should cover one wake-up of
//! ours at the guest's rate. A driver may wait for more frames before it refills, and say nothing.
//! So a lull in which no frame is taken runs out of patience, and that too grows the limit. For a
//! driver that does say when it waits, a lull is only a lack of CPU, and that growth is taken back.

use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use super::Progress;

const START: usize = 64;
const MIN: usize = 4;
/// The work that the guest should have left when it is refilled: about one wake-up of ours.
const MARGIN: Duration = Duration::from_micros(400);
/// Running dry grows the limit only up to this much work. Beyond that the cause is a lack of CPU
/// for the worker, which more frames would turn into delay and not into rate.
const MOST_WORK: Duration = Duration::from_micros(1200);
/// But always beyond what Linux's driver takes in one poll, which would then end with an interrupt.
const LEAST_WORTHWHILE: usize = 96;
/// Slack counts only if it lasted this long, and over this many looks.
const WINDOW: Duration = Duration::from_millis(10);
const WINDOW_SAMPLES: u32 = 4;
/// After growing, the limit does not shrink for this long: what starved the guest tends to recur.
const CAUTION: Duration = Duration::from_millis(100);

/// The value of `--rx-limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LimitMode {
    Auto,
    Off,
    /// Exceeded only as far as the driver needs in order to go on.
    Fixed(NonZeroU16),
}

/// The least slack seen over a stretch of congestion.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Window {
    start: Instant,
    samples: u32,
    taken: usize,
    slack: usize,
}

/// The limit of one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    mode: LimitMode,
    limit: usize,
    floor: usize,
    /// More than the guest's ring holds, so at this limit there is always room.
    ceiling: usize,
    in_ring: usize,
    window: Option<Window>,
    cautious_until: Instant,
    /// Growth up to here pays at any rate, since the driver refills no sooner.
    worthwhile: usize,
    /// The driver shows when it has caught up.
    tells: bool,
    before_lull: Option<usize>,
}

impl Limit {
    pub fn new(mode: LimitMode, ring_size: usize, now: Instant) -> Self {
        let ceiling = ring_size + START;
        let (floor, start) = match mode {
            LimitMode::Auto => (MIN, START),
            LimitMode::Off => (ceiling, ceiling),
            LimitMode::Fixed(frames) => (frames.get().into(), frames.get().into()),
        };
        Self {
            mode,
            limit: start.min(ceiling),
            floor: floor.min(ceiling),
            ceiling,
            in_ring: 0,
            window: None,
            cautious_until: now,
            worthwhile: LEAST_WORTHWHILE,
            tells: false,
            before_lull: None,
        }
    }

    /// The current limit, unless it is off.
    pub fn frames(&self) -> Option<usize> {
        (self.mode != LimitMode::Off).then_some(self.limit)
    }

    /// How many more frames the guest may be given.
    pub fn room(&self) -> usize {
        self.frames().map_or(usize::MAX, |limit| limit.saturating_sub(self.in_ring))
    }

    /// How many frames the guest must take before a quarter of the limit is free.
    pub fn awaited(&self) -> usize {
        (self.in_ring + self.limit.div_ceil(4)).saturating_sub(self.limit)
    }

    pub fn delivered(&mut self, frames: usize) {
        self.in_ring += frames;
    }

    /// Adapts to the guest's progress. While frames are held back, `queued` is how many of them are
    /// within the limit, and lack only buffers.
    pub fn taken(
        &mut self,
        progress: Progress,
        queued: Option<usize>,
        frame_time: Duration,
        now: Instant,
    ) {
        self.in_ring = self.in_ring.saturating_sub(progress.taken);
        self.tells |= progress.caught_up;
        self.limit = self.before_lull.take().unwrap_or(self.limit);
        self.window.iter_mut().for_each(|window| window.taken += progress.taken);
        if let Some(queued) = queued {
            match self.in_ring + queued {
                0 if self.mode == LimitMode::Auto => self.feed(progress, frame_time, now),
                slack => self.adapt(slack, now),
            }
        }
        if progress.caught_up && matches!(self.mode, LimitMode::Fixed(_)) {
            self.limit = self.floor;
        }
    }

    /// Whether the guest has taken every frame that it was given.
    pub fn ran_dry(&self) -> bool {
        self.in_ring == 0
    }

    /// Grows from what is in flight, so that at least one more frame passes.
    pub fn give_way(&mut self, now: Instant) {
        if self.tells {
            self.before_lull.get_or_insert(self.limit);
        } else {
            self.cautious_until = now + CAUTION;
        }
        self.limit = self.limit.max(self.in_ring);
        self.grow();
    }

    fn grow(&mut self) {
        self.limit = (self.limit + self.limit.div_ceil(2)).min(self.ceiling);
        self.window = None;
    }

    /// The guest has run dry.
    fn feed(&mut self, progress: Progress, frame_time: Duration, now: Instant) {
        if !progress.refilled {
            self.worthwhile = self.worthwhile.max(2 * progress.taken);
        }
        let work = MOST_WORK.as_nanos() / frame_time.as_nanos().max(1);
        self.cautious_until = now + CAUTION;
        self.grow();
        self.limit = self.limit.min(self.worthwhile.max(work.try_into().unwrap_or(usize::MAX)));
    }

    fn adapt(&mut self, slack: usize, now: Instant) {
        let window = self.window.get_or_insert(Window { start: now, samples: 0, taken: 0, slack });
        window.samples += 1;
        window.slack = window.slack.min(slack);
        let elapsed = now.saturating_duration_since(window.start);
        if elapsed >= WINDOW && window.samples >= WINDOW_SAMPLES {
            let margins = usize::try_from(elapsed.as_micros() / MARGIN.as_micros());
            let needed = window.taken / margins.unwrap_or(usize::MAX) + 1;
            let excess = if now < self.cautious_until {
                0
            } else {
                window.slack.saturating_sub(needed).div_ceil(2)
            };
            let lack =
                if self.mode == LimitMode::Auto { needed.saturating_sub(window.slack) } else { 0 };
            self.limit = (self.limit + lack).saturating_sub(excess).clamp(self.floor, self.ceiling);
            self.window = None;
        }
    }
}
