//! The policy's clock, and the one table that has all of its deadlines.

use std::ops::{Add, Sub};
use std::time::Duration;

use strum::{EnumCount, VariantArray};

/// How long a mode that is costly to switch outlasts its cause. It is several of TCP's round trips,
/// and makes switches so rare that they cost nothing.
pub const HOLD_DOWN: Duration = Duration::from_secs(1);

/// A moment, in nanoseconds since the worker's start. It is cheaper to work with than an `Instant`,
/// and its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

impl Time {
    pub const START: Self = Self(0);
}

fn nanoseconds(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanoseconds(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanoseconds(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is the later one.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// Each is named after what its expiry does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub enum Timer {
    /// The limit on the rate allows a frame again.
    Rate,
    /// The frames that have gathered in the TAP are read.
    Read,
    /// The worker looks at a ring whose driver may not kick.
    Poll,
    /// The limit on frames in flight grows, since the guest has taken none.
    GrowLimit,
    /// The slack in that limit has lasted long enough to count.
    Slack,
    /// An oversize frame has had one of its periods of grace.
    Oversize,
    /// The guest has stalled.
    Stall,
    /// The watchdog checks whether the guest is slow.
    Lateness,
    /// The share that the kernel drops of each flood is reviewed.
    FloodReview,
    /// The limit on the rate no longer counts as the bottleneck.
    EndShaping,
    /// The kernel stops segmenting what the backend could segment.
    EndGsoFallback,
    /// It stops segmenting what the guest could take whole.
    EndTsoFallback,
    /// The fair queue's memory is freed.
    FreeFairQueue,
}

/// These matter only once something else happens, so they wake no worker.
const PASSIVE: u16 = 1 << Timer::Slack as usize | 1 << Timer::EndShaping as usize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TimerTable {
    /// A bit for each timer. Few run at a time, and only those are looked at.
    running: u16,
    deadlines: [Time; Timer::COUNT],
}

impl TimerTable {
    pub fn set(&mut self, timer: Timer, deadline: Time) {
        self.running |= 1 << timer as usize;
        self.deadlines[timer as usize] = deadline;
    }

    pub fn stop(&mut self, timer: Timer) {
        self.running &= !(1 << timer as usize);
        self.deadlines[timer as usize] = Time::START;
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.running & (1 << timer as usize) != 0
    }

    pub fn deadline(&self, timer: Timer) -> Option<Time> {
        self.is_running(timer).then_some(self.deadlines[timer as usize])
    }

    pub fn postpone(&mut self, timer: Timer, delay: Duration) {
        if let Some(deadline) = self.deadline(timer) {
            self.set(timer, deadline + delay);
        }
    }

    /// When the worker must wake.
    pub fn next_wake_up(&self) -> Option<Time> {
        self.first_of(self.running & !PASSIVE).map(|(_, deadline)| deadline)
    }

    fn first_of(&self, timers: u16) -> Option<(Timer, Time)> {
        let mut first: Option<(Timer, Time)> = None;
        let mut left = timers;
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            if first.is_none_or(|(_, deadline)| self.deadlines[index] < deadline) {
                first = Some((Timer::VARIANTS[index], self.deadlines[index]));
            }
            left &= left - 1;
        }
        first
    }

    /// Stops and returns a timer whose deadline has come.
    pub fn pop_expired(&mut self, now: Time) -> Option<Timer> {
        let (timer, deadline) = self.first_of(self.running)?;
        if now < deadline {
            return None;
        }
        self.stop(timer);
        Some(timer)
    }
}
