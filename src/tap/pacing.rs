//! Paces the changes to the device that a guest can cause. Each takes the kernel's rtnl lock, which
//! all of the host's network configuration shares.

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
    /// Waits until the next change may be made, which is 10 ms at most.
    pub fn wait(&self) {
        let now = Instant::now();
        std::thread::sleep(self.0.reserve(CHANGES.time(1), now) - now);
    }
}
