//! A token bucket whose tokens are time: a frame costs the time that it would take at the rate.
//!
//! A worker reserves that time in short slices, in turn with the others, and sleeps until its slice
//! has passed. What a last frame costs beyond that comes off the next.

use std::fmt::{self, Display, Formatter};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The most that a worker reserves at a time. Less would cost more wake-ups, and more would let
/// frames through in longer bursts.
const SLICE: Duration = Duration::from_millis(1);
const NANOS: u128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Bits,
    Frames,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub unit: Unit,
    pub per_second: NonZeroU64,
    /// The unused time that may be made up for.
    pub burst: Duration,
}

impl Rate {
    /// The time that this many of its units take.
    pub fn time(&self, units: u64) -> Duration {
        Duration::from_nanos(saturate(
            u128::from(units) * NANOS / u128::from(self.per_second.get()),
        ))
    }
}

impl Display for Rate {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (mut number, mut prefixes) =
            (self.per_second.get(), ["", "k", "m", "g"].iter().peekable());
        while number.is_multiple_of(1000) && prefixes.next_if(|prefix| **prefix != "g").is_some() {
            number /= 1000;
        }
        let unit = if self.unit == Unit::Bits { "bit" } else { "pps" };
        write!(out, "{number}{}{unit}:{:?}", prefixes.next().unwrap_or(&""), self.burst)
    }
}

fn saturate(number: u128) -> u64 {
    number.try_into().unwrap_or(u64::MAX)
}

/// What may move now. The frame that reaches either figure is the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub frames: usize,
    pub bytes: usize,
}

impl Quota {
    pub const UNLIMITED: Self = Self { frames: usize::MAX, bytes: usize::MAX };
}

/// The card's token bucket.
#[derive(Debug)]
pub struct Bucket {
    pub rate: Rate,
    start: Instant,
    /// Up to when the link's time is spoken for, in nanoseconds since a burst before the start.
    reserved: AtomicU64,
}

impl Bucket {
    pub fn new(rate: Rate, now: Instant) -> Arc<Self> {
        Arc::new(Self { rate, start: now, reserved: 0.into() })
    }

    /// Returns when `time` will have passed.
    pub fn reserve(&self, time: Duration, now: Instant) -> Instant {
        let earliest = saturate((now - self.start).as_nanos());
        let end = |reserved: u64| reserved.max(earliest).saturating_add(saturate(time.as_nanos()));
        let before = self.reserved.update(Relaxed, Relaxed, end);
        self.start + Duration::from_nanos(end(before)).saturating_sub(self.rate.burst)
    }

    /// What a new bucket must `reserve` to be like this one.
    pub fn debt(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.reserved.load(Relaxed)).saturating_sub(now - self.start)
    }
}

/// One worker's part of a bucket, if there is one.
#[derive(Debug)]
pub struct TokenCache {
    bucket: Option<Arc<Bucket>>,
    /// What it has reserved and not spent, and from when on it may spend that.
    tokens: Duration,
    due: Instant,
}

impl TokenCache {
    /// It reserves nothing, since most are dropped unused. Its first frame goes on credit, once the
    /// present debt is paid.
    pub fn new(bucket: Option<Arc<Bucket>>, now: Instant) -> Self {
        let due = bucket.as_ref().map_or(now, |bucket| bucket.reserve(Duration::ZERO, now));
        Self { bucket, tokens: Duration::ZERO, due }
    }

    pub fn rate(&self) -> Option<Rate> {
        self.bucket.as_ref().map(|bucket| bucket.rate)
    }

    /// What may move, or else when to ask again.
    #[inline]
    pub fn quota(&self, now: Instant) -> Result<Quota, Instant> {
        let Some(rate) = self.rate() else { return Ok(Quota::UNLIMITED) };
        if now < self.due {
            return Err(self.due);
        }
        let units = (self.tokens.as_nanos() * u128::from(rate.per_second.get())).max(1);
        let count =
            |size: u128| usize::try_from(units.div_ceil(size * NANOS)).unwrap_or(usize::MAX);
        Ok(match rate.unit {
            Unit::Bits => Quota { bytes: count(8), ..Quota::UNLIMITED },
            Unit::Frames => Quota { frames: count(1), ..Quota::UNLIMITED },
        })
    }

    /// A debt goes to the bucket at once, so that it outlives the cache, and idle time pays it.
    pub fn spend(&mut self, frames: usize, bytes: usize, now: Instant) {
        let Some(bucket) = self.bucket.as_ref().filter(|_| frames > 0) else { return };
        let units = if bucket.rate.unit == Unit::Bits { 8 * bytes } else { frames };
        let cost = bucket.rate.time(units as u64);
        if let Some(debt) = cost.checked_sub(self.tokens) {
            self.tokens = (bucket.rate.burst / 2).clamp(SLICE / 100, SLICE);
            self.due = bucket.reserve(debt + self.tokens, now);
        } else {
            self.tokens -= cost;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Greedy workers with frames of these lengths run for a time. Returns the bytes of each.
    fn compete(rate: Rate, lens: &[usize], time: Duration) -> Vec<usize> {
        let start = Instant::now();
        let bucket = Bucket::new(rate, start);
        let mut workers = Vec::from_iter(
            lens.iter().map(|len| (start, TokenCache::new(Some(bucket.clone()), start), *len, 0)),
        );
        while let Some((now, cache, len, bytes)) = workers
            .iter_mut()
            .min_by_key(|worker| worker.0)
            .filter(|worker| worker.0 < start + time)
        {
            match cache.quota(*now) {
                Ok(quota) => {
                    let frames = quota.frames.min(quota.bytes.div_ceil(*len)).min(64);
                    cache.spend(frames, frames * *len, *now);
                    *bytes += frames * *len;
                }
                // It wakes late.
                Err(due) => *now = due + Duration::from_micros(300),
            }
        }
        workers.iter().map(|worker| worker.3).collect()
    }

    fn rate(unit: Unit, per_second: u64) -> Rate {
        Rate { unit, per_second: per_second.try_into().unwrap(), burst: Duration::from_millis(10) }
    }

    #[test]
    fn the_pairs_together_get_the_rate() {
        for bits in [1_000_000, 37_000_000, 1_000_000_000] {
            for lens in [&[60][..], &[1514], &[65_000], &[60, 1514, 1514]] {
                let moved: usize =
                    compete(rate(Unit::Bits, bits), lens, Duration::from_secs(100)).iter().sum();
                assert!((8 * moved as u64 / 100).abs_diff(bits) < bits / 100, "{moved} at {bits}");
            }
        }
    }

    #[test]
    fn no_pair_is_starved() {
        let moved = compete(rate(Unit::Frames, 30_000), &[1; 3], Duration::from_secs(10));
        assert!(moved.iter().all(|frames| frames.abs_diff(100_000) < 1000), "{moved:?}");
    }

    #[test]
    fn a_debt_is_paid_by_waiting_and_not_by_a_new_cache() {
        let start = Instant::now();
        let bucket = Some(Bucket::new(rate(Unit::Frames, 2), start));
        let mut cache = TokenCache::new(bucket.clone(), start);
        cache.spend(1, 0, start);
        assert!(TokenCache::new(bucket, start).quota(start).is_err());
        assert!(cache.quota(start + Duration::from_millis(500)).is_ok());
    }

    #[test]
    fn a_cache_that_is_not_used_costs_nothing() {
        let start = Instant::now();
        let bucket = Some(Bucket::new(rate(Unit::Frames, 1000), start));
        assert!((0..1000).all(|_| TokenCache::new(bucket.clone(), start).quota(start).is_ok()));
    }

    #[test]
    fn only_the_burst_is_saved_up() {
        let start = Instant::now();
        let mut cache =
            TokenCache::new(Some(Bucket::new(rate(Unit::Frames, 10_000), start)), start);
        let later = start + Duration::from_secs(5);
        let batches = std::iter::from_fn(|| {
            cache.quota(later).ok().inspect(|quota| cache.spend(quota.frames, 0, later))
        });
        assert_eq!(batches.map(|quota| quota.frames).sum::<usize>(), 91);
    }
}
