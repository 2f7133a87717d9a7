//! How fast the guest takes frames, and so when to look at its ring while it is at the limit.
//!
//! Linux's driver kicks when it is asked to. FreeBSD's posts each buffer at once, but kicks only
//! when it has emptied the ring, which is too late. Such a driver gets timed looks, for as long as
//! those find progress before a kick does.

use std::time::{Duration, Instant};

const MIN_PATIENCE: Duration = Duration::from_millis(2);
pub const MAX_PATIENCE: Duration = Duration::from_millis(100);
const MIN_LOOK: Duration = Duration::from_micros(100);
/// Timed looks end after this many kicks in a row have come first.
const PROMPT_KICKS: u8 = 8;

/// A time at the limit in which the guest has taken no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lull {
    since: Instant,
    look: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pace {
    /// A fixed limit may be too small to cause a refill, and catching up comes without a kick.
    always_looks: bool,
    /// The kicks that must still come in time before they are relied on.
    doubt: u8,
    last_taken: Instant,
    /// Under congestion, the usual time between two signs of progress, and for one frame.
    interval: Duration,
    frame_time: Duration,
}

impl Pace {
    pub fn new(always_looks: bool, now: Instant) -> Self {
        let (interval, frame_time) = (Duration::ZERO, Duration::ZERO);
        Self { always_looks, doubt: 0, last_taken: now, interval, frame_time }
    }

    /// The guest has taken `frames`, of which there is at least one.
    pub fn taken(&mut self, frames: usize, congested: bool, now: Instant) {
        let gap = (now - std::mem::replace(&mut self.last_taken, now)).min(MAX_PATIENCE);
        if congested {
            self.interval = (3 * self.interval + gap) / 4;
            self.frame_time = (3 * self.frame_time + gap / factor(frames)) / 4;
        }
    }

    pub fn frame_time(&self) -> Duration {
        self.frame_time
    }

    /// A lull in which the guest should take `awaited` frames.
    pub fn begin(&self, awaited: usize, now: Instant) -> Lull {
        let expected = (self.frame_time * factor(awaited)).max(MIN_LOOK);
        Lull { since: now, look: (self.always_looks || self.doubt > 0).then(|| now + expected) }
    }

    /// Progress has ended a lull. The guest `ran_dry` if it had taken all its frames by then.
    pub fn end(&mut self, lull: Lull, ran_dry: bool, now: Instant) {
        let found_by_looking = lull.look.is_some_and(|look| now >= look);
        self.doubt =
            if ran_dry || found_by_looking { PROMPT_KICKS } else { self.doubt.saturating_sub(1) };
    }

    /// The lull goes on, with ever rarer looks, unless patience has run out.
    pub fn prolong(&self, lull: Lull, now: Instant) -> Option<Lull> {
        let later = now + ((now - lull.since) / 4).max(MIN_LOOK);
        let look = lull.look.map(|look| if now >= look { later } else { look });
        (now < lull.since + self.patience()).then_some(Lull { look, ..lull })
    }

    pub fn next_look(&self, lull: Lull) -> Instant {
        let patience = lull.since + self.patience();
        lull.look.map_or(patience, |look| look.min(patience))
    }

    fn patience(&self) -> Duration {
        (4 * self.interval).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }
}

fn factor(frames: usize) -> u32 {
    frames.try_into().unwrap_or(u32::MAX).max(1)
}
