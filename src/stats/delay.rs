//! How long frames have waited, from their read until the guest took them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counter::Counter;

/// The first bucket ends here, and each further one at twice the last: up to 8 s, and then the rest.
const FIRST_BOUND_MICROS: u64 = 16;
const BUCKETS: usize = 21;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DelayHistogram {
    pub delay_buckets: [Counter; BUCKETS],
    /// The sum over all frames.
    pub delay_ns: Counter,
}

impl DelayHistogram {
    pub fn record(&self, delay: Duration, frames: usize) {
        let nanoseconds = u64::try_from(delay.as_nanos()).unwrap_or(u64::MAX);
        let units = nanoseconds.saturating_sub(1) / (1000 * FIRST_BOUND_MICROS);
        let bucket = (u64::BITS - units.leading_zeros()) as usize;
        self.delay_buckets[bucket.min(BUCKETS - 1)].add(frames);
        self.delay_ns.add(usize::try_from(nanoseconds).unwrap_or(0).wrapping_mul(frames));
    }

    /// The upper bound of a bucket. The last has none.
    pub fn bound(bucket: usize) -> Option<Duration> {
        (bucket < BUCKETS - 1).then(|| Duration::from_micros(FIRST_BOUND_MICROS << bucket))
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = &Counter> {
        self.delay_buckets.iter().chain([&self.delay_ns])
    }
}

/// The frames in each bucket, over some pairs and some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delays([u64; BUCKETS]);

impl Delays {
    pub fn of<'h>(histograms: impl Iterator<Item = &'h DelayHistogram>) -> Self {
        let mut sums = Self::default();
        for histogram in histograms {
            for (sum, bucket) in sums.0.iter_mut().zip(&histogram.delay_buckets) {
                *sum = sum.saturating_add(bucket.get());
            }
        }
        sums
    }

    pub fn since(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|bucket| self.0[bucket].saturating_sub(earlier.0[bucket])))
    }

    /// The delay that this `share` of the frames has not exceeded. As in Prometheus, the frames of
    /// a bucket count as spread evenly over it.
    pub fn quantile(self, share: f64) -> Option<Duration> {
        let mut rank = share * self.0.iter().map(|frames| *frames as f64).sum::<f64>();
        let mut lower = Duration::ZERO;
        for (bucket, frames) in self.0.into_iter().enumerate() {
            let upper = DelayHistogram::bound(bucket).unwrap_or(lower);
            if frames > 0 && rank <= frames as f64 {
                return Some(lower + (upper - lower).mul_f64(rank / frames as f64));
            }
            rank -= frames as f64;
            lower = upper;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_lie_in_the_buckets_of_their_frames() {
        let histogram = DelayHistogram::default();
        let micros = |share| {
            Delays::of([&histogram].into_iter()).quantile(share).map(|time| time.as_micros())
        };
        assert_eq!(micros(0.5), None);
        histogram.record(Duration::from_micros(16), 50);
        histogram.record(Duration::from_micros(1025), 40);
        histogram.record(Duration::MAX, 10);
        assert_eq!([0.25, 0.5, 0.7, 0.99].map(micros), [8, 16, 1536, 16 << 19].map(Some));
    }
}
