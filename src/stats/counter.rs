//! One count, which a worker writes and anyone may read.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A count with one writer, which therefore needs no atomic read-modify-write.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.store(self.get().wrapping_add(count as u64), Ordering::Relaxed);
    }

    /// In nanoseconds.
    pub fn add_time(&self, time: Duration) {
        self.add(time.as_nanos().try_into().unwrap_or(0));
    }

    pub fn set(&self, value: usize) {
        self.0.store(value as u64, Ordering::Relaxed);
    }

    pub(super) fn assign(&self, other: &Self) {
        self.0.store(other.get(), Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Clone for Counter {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}
