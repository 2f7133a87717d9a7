//! The dynamic limit on frames in flight: read from the TAP, but not yet taken by the guest.
//!
//! It is Linux's byte queue limits, counted in frames. A guest does not report that it has taken a
//! frame, so completion is inferred. Each buffer that it posts stands for the oldest one that it
//! was given, and with `EVENT_IDX`, asking for the next interrupt means that it has caught up.
//!
//! The limit grows when the guest ran dry while frames were held back, and otherwise follows
//! the least slack, which should cover one wake-up of ours at the guest's rate. A driver may wait
//! for more frames before it refills, and say nothing. So a hold that sees no completion runs out
//! of patience, and that too grows the limit.

use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

const START: usize = 64;
const MIN: usize = 4;
/// The work that the guest should have left when it is refilled: about one wake-up of ours.
const MARGIN: Duration = Duration::from_micros(400);
/// Slack counts only if it lasted this long, and over this many completions.
const WINDOW: Duration = Duration::from_millis(10);
const WINDOW_SAMPLES: u32 = 4;
/// After growing, the limit does not shrink for this long: what starved the guest tends to recur.
const CAUTION: Duration = Duration::from_millis(100);
const MIN_PATIENCE: Duration = Duration::from_millis(2);
const MAX_PATIENCE: Duration = Duration::from_millis(100);
/// A fixed limit may be too small to cause a refill, so it looks this often for catching up.
const LOOK: Duration = Duration::from_micros(100);

/// The value of `--rx-limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitMode {
    Auto,
    Off,
    /// Exceeded only as far as the driver needs in order to go on.
    Fixed(NonZeroU16),
}

/// What the guest's RX ring shows at one moment.
#[derive(Clone, Copy, Debug)]
pub struct RingView {
    pub avail_index: u16,
    /// The guest has seen every used buffer.
    pub caught_up: bool,
}

/// The least slack seen over a stretch of congestion.
#[derive(Debug)]
struct Window {
    start: Instant,
    samples: u32,
    completed: usize,
    slack: usize,
}

/// The limit of one RX ring, from its start to its next stop.
#[derive(Debug)]
pub struct Limit {
    mode: LimitMode,
    limit: usize,
    floor: usize,
    ceiling: usize,
    /// For each frame in the guest's ring, the value of `used` after it.
    ends: VecDeque<u64>,
    /// Buffers given to the guest, and how many of those it has replaced.
    used: u64,
    refilled: u64,
    avail_index: u16,
    /// While frames are held back, when the hold began or last saw a completion.
    hold: Option<Instant>,
    last_completion: Instant,
    /// The usual time between completions under congestion.
    pace: Duration,
    window: Option<Window>,
    cautious_until: Instant,
}

impl Limit {
    /// `capacity` is the most frames that the guest's ring and the staging ring hold together.
    pub fn new(mode: LimitMode, capacity: usize, avail_index: u16, now: Instant) -> Self {
        let (floor, start) = match mode {
            LimitMode::Auto => (MIN, START),
            LimitMode::Off => (capacity, capacity),
            LimitMode::Fixed(frames) => (frames.get().into(), frames.get().into()),
        };
        Self {
            mode,
            limit: start.min(capacity),
            floor: floor.min(capacity),
            ceiling: capacity,
            ends: VecDeque::with_capacity(capacity),
            used: 0,
            refilled: 0,
            avail_index,
            hold: None,
            last_completion: now,
            pace: Duration::ZERO,
            window: None,
            cautious_until: now,
        }
    }

    /// The current limit, unless it is off.
    pub fn frames(&self) -> Option<usize> {
        (self.mode != LimitMode::Off).then_some(self.limit)
    }

    /// Records a frame that filled `buffers` of the guest's buffers.
    pub fn delivered(&mut self, buffers: u16) {
        if self.mode != LimitMode::Off {
            self.used += u64::from(buffers);
            self.ends.push_back(self.used);
        }
    }

    /// Gathers the completions since the last look, and adapts. `staged` frames wait for buffers.
    pub fn observe(&mut self, view: RingView, staged: usize, now: Instant) {
        let posted = view.avail_index.wrapping_sub(self.avail_index);
        self.avail_index = view.avail_index;
        self.refilled = (self.refilled + u64::from(posted)).min(self.used);
        let taken = if view.caught_up { self.used } else { self.refilled };
        let completed = self.ends.partition_point(|end| *end <= taken);
        self.ends.drain(..completed);

        if completed > 0 {
            self.window.iter_mut().for_each(|window| window.completed += completed);
            if self.hold.is_some() || staged > 0 {
                self.adapt(self.ends.len() + staged, now);
            }
            if view.caught_up && matches!(self.mode, LimitMode::Fixed(_)) {
                self.limit = self.floor;
            }
            self.last_completion = now;
            self.hold = self.hold.map(|_| now);
        } else if staged == 0 && self.hold.is_some_and(|since| now >= since + self.patience()) {
            // Grow from what is in flight, so that at least one more frame passes.
            self.limit = self.limit.max(self.ends.len());
            self.grow(now);
            if self.ends.len() >= self.limit {
                self.ends.clear();
            }
            self.hold = None;
        }
    }

    /// How many more frames may be put in flight. Call it only when there are some to put.
    pub fn admit(&mut self, staged: usize, now: Instant) -> usize {
        if self.mode == LimitMode::Off {
            return usize::MAX;
        }
        let room = self.limit.saturating_sub(self.ends.len() + staged);
        if room == 0 {
            self.hold.get_or_insert(now);
        } else if room >= self.release_room() {
            self.hold = None;
        }
        if self.hold.is_some() { 0 } else { room }
    }

    /// The fewest buffers that the guest must still post to end a hold.
    pub fn awaited_buffers(&self) -> Option<u16> {
        let frames = (self.ends.len() + self.release_room()).saturating_sub(self.limit);
        (self.hold.is_some() && frames > 0).then(|| u16::try_from(frames).unwrap_or(u16::MAX))
    }

    /// During a hold, when to look again even if the guest does not kick.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let patience = self.hold? + self.patience();
        Some(match self.mode {
            LimitMode::Fixed(_) => patience.min(now + LOOK),
            LimitMode::Auto | LimitMode::Off => patience,
        })
    }

    /// A hold ends at a quarter of the limit, not frame by frame, so that batches stay batches.
    fn release_room(&self) -> usize {
        self.limit.div_ceil(4)
    }

    fn patience(&self) -> Duration {
        (4 * self.pace).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }

    fn grow(&mut self, now: Instant) {
        self.cautious_until = now + CAUTION;
        self.limit = (self.limit + self.limit.div_ceil(2)).min(self.ceiling);
        self.window = None;
    }

    fn adapt(&mut self, slack: usize, now: Instant) {
        let gap = now.saturating_duration_since(self.last_completion);
        self.pace = (3 * self.pace + gap.min(MAX_PATIENCE)) / 4;
        if slack == 0 && self.mode == LimitMode::Auto {
            return self.grow(now);
        }
        let window =
            self.window.get_or_insert(Window { start: now, samples: 0, completed: 0, slack });
        window.samples += 1;
        window.slack = window.slack.min(slack);
        let elapsed = now.saturating_duration_since(window.start);
        if elapsed >= WINDOW && window.samples >= WINDOW_SAMPLES {
            let margins = usize::try_from(elapsed.as_micros() / MARGIN.as_micros());
            let needed = window.completed / margins.unwrap_or(usize::MAX) + 1;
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

#[cfg(test)]
mod tests;
