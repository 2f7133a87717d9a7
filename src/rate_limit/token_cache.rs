//! One worker's part of the buckets of a direction.
//!
//! A worker reserves a bucket's time in short slices, in turn with the others, and sleeps until its
//! slice has passed. What a last frame costs beyond that comes off the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::limits::Buckets;
use super::rate::{Traffic, Unit};
use super::token_bucket::Bucket;

/// The most that a worker reserves at a time. Less would cost more wake-ups, and more would let
/// frames through in longer bursts.
const SLICE: Duration = Duration::from_millis(1);

#[derive(Debug)]
struct Reservation {
    bucket: Arc<Bucket>,
    /// What has been reserved and not spent, and from when on it may be spent.
    tokens: Duration,
    due: Instant,
}

/// The default has no limit.
#[derive(Debug, Default)]
pub struct TokenCache(Vec<Reservation>);

impl TokenCache {
    /// It reserves nothing, since most are dropped unused. Its first frame goes on credit, once the
    /// present debts are paid.
    pub fn new(buckets: &Buckets, now: Instant) -> Self {
        let reserve = |bucket: &Arc<Bucket>| Reservation {
            due: bucket.reserve(Duration::ZERO, now),
            tokens: Duration::ZERO,
            bucket: bucket.clone(),
        };
        Self(buckets.0.iter().map(reserve).collect())
    }

    pub fn counts_segments(&self) -> bool {
        self.0.iter().any(|reservation| reservation.bucket.rate.unit == Unit::Segments)
    }

    /// The lowest rate at which it lets GSO frames through, if a limit looks at their size.
    pub fn bits_per_second(&self) -> Option<u64> {
        self.0.iter().filter_map(|reservation| reservation.bucket.rate.bits_per_second()).min()
    }

    /// What may move, or else when to ask again. The frame that reaches the quota is the last.
    #[inline]
    pub fn quota(&self, now: Instant) -> Result<Traffic, Instant> {
        if let Some(due) = self.0.iter().map(|one| one.due).max().filter(|due| now < *due) {
            return Err(due);
        }
        let mut quota = Traffic::UNLIMITED;
        for Reservation { bucket, tokens, .. } in &self.0 {
            let units = bucket.rate.units(*tokens).max(1);
            match bucket.rate.unit {
                Unit::Bits => quota.bytes = quota.bytes.min(units.div_ceil(8)),
                Unit::Frames => quota.frames = quota.frames.min(units),
                Unit::Segments => quota.segments = quota.segments.min(units),
            }
        }
        // Each frame is at least one segment.
        Ok(Traffic { frames: quota.frames.min(quota.segments), ..quota })
    }

    /// A debt goes to the bucket at once, so that it outlives the cache, and idle time pays it.
    pub fn spend(&mut self, traffic: Traffic, now: Instant) {
        if traffic.frames == 0 {
            return;
        }
        for Reservation { bucket, tokens, due } in &mut self.0 {
            let units = match bucket.rate.unit {
                Unit::Bits => 8 * traffic.bytes,
                Unit::Frames => traffic.frames,
                Unit::Segments => traffic.segments,
            };
            let cost = bucket.rate.time(units as u64);
            if let Some(debt) = cost.checked_sub(*tokens) {
                *tokens = (bucket.rate.burst / 2).clamp(SLICE / 100, SLICE);
                *due = bucket.reserve(debt + *tokens, now);
            } else {
                *tokens -= cost;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rate_limit::{Rate, Rates};

    /// Greedy workers with frames of these lengths run for a time. Returns what each has moved.
    fn compete(rates: &[Rate], lens: &[usize], time: Duration) -> Vec<Traffic> {
        let start = Instant::now();
        let buckets = Buckets::new(&Rates(rates.into()), start);
        let worker = |len| (start, TokenCache::new(&buckets, start), len, Traffic::default());
        let mut workers = Vec::from_iter(lens.iter().copied().map(worker));
        while let Some((now, cache, len, moved)) = workers
            .iter_mut()
            .min_by_key(|worker| worker.0)
            .filter(|worker| worker.0 < start + time)
        {
            match cache.quota(*now) {
                Ok(quota) => {
                    let mut batch = Traffic::default();
                    while !batch.reaches(quota) && batch.frames < 64 {
                        batch += Traffic::frame(*len, len.div_ceil(1514));
                    }
                    cache.spend(batch, *now);
                    *moved += batch;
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

    fn frames(per_second: u64, start: Instant) -> Buckets {
        Buckets::new(&Rates(vec![rate(Unit::Frames, per_second)]), start)
    }

    #[test]
    fn the_pairs_together_get_the_rate() {
        for bits in [1_000_000, 37_000_000, 1_000_000_000] {
            for lens in [&[60][..], &[1514], &[65_000], &[60, 1514, 1514]] {
                let moved = compete(&[rate(Unit::Bits, bits)], lens, Duration::from_secs(100));
                let bytes: usize = moved.iter().map(|moved| moved.bytes).sum();
                assert!((8 * bytes as u64 / 100).abs_diff(bits) < bits / 100, "{bytes} at {bits}");
            }
        }
    }

    #[test]
    fn the_tightest_limit_is_met_and_none_is_exceeded() {
        let limits = [(Unit::Bits, 40_000_000), (Unit::Frames, 4000), (Unit::Segments, 5000)];
        for lens in [&[60][..], &[1250], &[1514], &[1600, 1600], &[60, 1514, 65_000]] {
            let mut sum = Traffic::default();
            let rates = limits.map(|(unit, per_second)| rate(unit, per_second));
            compete(&rates, lens, Duration::from_secs(100)).into_iter().for_each(|one| sum += one);
            let moved = [8 * sum.bytes, sum.frames, sum.segments].into_iter().zip(limits);
            let most = moved.map(|(moved, (_, limit))| moved as u64 * 10 / limit).max().unwrap();
            assert!(most.abs_diff(1000) <= 10, "{lens:?}: {sum:?}");
        }
    }

    #[test]
    fn no_pair_is_starved() {
        let moved = compete(&[rate(Unit::Frames, 30_000)], &[1; 3], Duration::from_secs(10));
        assert!(moved.iter().all(|moved| moved.frames.abs_diff(100_000) < 1000), "{moved:?}");
    }

    #[test]
    fn a_debt_is_paid_by_waiting_and_not_by_a_new_cache() {
        let start = Instant::now();
        let buckets = frames(2, start);
        let mut cache = TokenCache::new(&buckets, start);
        cache.spend(Traffic::frame(0, 1), start);
        assert!(TokenCache::new(&buckets, start).quota(start).is_err());
        assert!(cache.quota(start + Duration::from_millis(500)).is_ok());
    }

    #[test]
    fn a_cache_that_is_not_used_costs_nothing() {
        let start = Instant::now();
        let buckets = frames(1000, start);
        assert!((0..1000).all(|_| TokenCache::new(&buckets, start).quota(start).is_ok()));
    }

    #[test]
    fn only_the_burst_is_saved_up() {
        let start = Instant::now();
        let mut cache = TokenCache::new(&frames(10_000, start), start);
        let later = start + Duration::from_secs(5);
        let batches = std::iter::from_fn(|| {
            let frames = cache.quota(later).ok()?.frames;
            cache.spend(Traffic { frames, ..Traffic::default() }, later);
            Some(frames)
        });
        assert_eq!(batches.sum::<usize>(), 91);
    }
}
