//! How fast the guest takes frames while it is the bottleneck. Every rule asks this one measure.

use std::time::Duration;

use super::timers::Time;

/// A longer gap is a pause or a stall, and says nothing more about the rate.
pub const LONGEST_GAP: Duration = Duration::from_millis(100);
/// The averages follow about this many signs of progress, as TCP's smoothed RTT does.
const SAMPLES: u64 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DrainRate {
    /// Since when the guest has had frames on offer, and has taken none.
    gap_start: Option<Time>,
    /// Delivery has had to wait for the guest in that gap, which makes the gap a sample.
    congested: bool,
    /// Moving averages over the signs of progress: the gap, and the frames taken.
    pub(super) interval_ns: u64,
    pub(super) milliframes: u64,
}

impl DrainRate {
    /// There are frames for the guest. It is `congested` if they wait for it.
    pub fn on_offer(&mut self, now: Time, congested: bool) {
        self.gap_start.get_or_insert(now);
        self.congested |= congested;
    }

    /// There are none, or they wait for something else than the guest.
    pub fn on_lull(&mut self) {
        self.gap_start = None;
        self.congested = false;
    }

    pub fn on_consumed(&mut self, now: Time, frames: usize) {
        if let Some(start) = self.gap_start.take()
            && std::mem::take(&mut self.congested)
        {
            let blend = |mean, new| (mean * (SAMPLES - 1) + new) / SAMPLES;
            let gap = (now - start).min(LONGEST_GAP);
            self.interval_ns = blend(self.interval_ns, gap.subsec_nanos().into());
            self.milliframes = blend(self.milliframes, 1000 * frames as u64);
        }
    }

    /// The usual time between two signs of progress.
    pub fn interval(self) -> Duration {
        Duration::from_nanos(self.interval_ns)
    }

    /// Zero while nothing is known.
    pub fn time_for(self, frames: usize) -> Duration {
        Duration::from_nanos(
            (self.interval_ns * 1000).saturating_mul(frames as u64) / self.milliframes.max(1),
        )
    }

    /// Also zero while nothing is known.
    pub fn frames_in(self, time: Duration) -> usize {
        let frames = time.as_nanos().checked_div(self.time_for(1).as_nanos()).unwrap_or(0);
        frames.try_into().unwrap_or(usize::MAX)
    }
}
