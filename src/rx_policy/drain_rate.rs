//! How fast the guest takes frames while it is the bottleneck. Every rule asks this one measure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bounds;

/// A longer gap is a pause or a stall, and says nothing more about the rate.
pub const LONGEST_GAP: Duration = Duration::from_millis(100);
/// The averages follow about this many signs of progress, as TCP's smoothed RTT does.
const SAMPLES: u32 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DrainRate {
    /// The guest's time since it last took a frame, and whether delivery has stopped for it since.
    gap: Duration,
    congested: bool,
    /// Moving averages over the signs of progress: the gap, and the frames taken.
    interval_ns: u64,
    milliframes: u64,
}

impl DrainRate {
    pub fn is_plausible(&self) -> bool {
        self.gap.max(self.interval()) <= LONGEST_GAP && bounds::counts([self.milliframes])
    }

    pub fn advance(&mut self, elapsed: Duration, congested: bool) {
        self.gap = (self.gap + elapsed).min(LONGEST_GAP);
        self.congested |= congested;
    }

    pub fn consumed(&mut self, frames: usize) {
        let gap = std::mem::take(&mut self.gap);
        if std::mem::take(&mut self.congested) {
            let blend = |mean, new| (mean * u64::from(SAMPLES - 1) + new) / u64::from(SAMPLES);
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

    pub fn frames_in(self, time: Duration) -> usize {
        let frames = time.as_nanos() / self.time_for(1).as_nanos().max(1);
        frames.try_into().unwrap_or(usize::MAX)
    }
}
