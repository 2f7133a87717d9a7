//! When the TAP may next be changed. Each change takes the kernel's rtnl lock, which all of the
//! host's network configuration shares, and a guest can cause any number of them.
//!
//! Invariant: nothing sleeps here. A change is made at once, and whoever has caused it is not
//! listened to again until the rate allows.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use crate::rate_limit::{Bucket, Rate, Unit};

/// Twice what early drop needs. The burst lets a driver with 128 pairs load and unload twice.
const CHANGES: Rate = Rate {
    unit: Unit::Frames,
    per_second: NonZeroU64::new(100).unwrap(),
    burst: Duration::from_secs(5),
};

pub struct Pacer(Bucket);

impl Default for Pacer {
    fn default() -> Self {
        Self(Bucket::new(CHANGES, Instant::now()))
    }
}

impl Pacer {
    /// Takes `changes` that have been made, and returns until when the next must wait, if it must.
    pub fn charge(&self, changes: u64) -> Option<Instant> {
        let now = Instant::now();
        let due = self.0.reserve(CHANGES.time(changes), now);
        (changes > 0 && due > now).then_some(due)
    }
}
