//! A token bucket whose tokens are time: a frame costs the time that it would take at the rate.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::rate::Rate;

#[derive(Debug)]
pub struct Bucket {
    pub rate: Rate,
    start: Instant,
    /// Up to when the link's time is spoken for, in nanoseconds since a burst before the start.
    reserved: AtomicU64,
}

impl Bucket {
    pub fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, start: now, reserved: 0.into() }
    }

    /// Returns when `time` will have passed.
    pub fn reserve(&self, time: Duration, now: Instant) -> Instant {
        let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let earliest = nanoseconds(now - self.start);
        let end = |reserved: u64| reserved.max(earliest).saturating_add(nanoseconds(time));
        let before = self.reserved.update(Relaxed, Relaxed, end);
        self.start + Duration::from_nanos(end(before)).saturating_sub(self.rate.burst)
    }

    /// What a new bucket must `reserve` to be like this one.
    pub fn debt(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.reserved.load(Relaxed)).saturating_sub(now - self.start)
    }
}
