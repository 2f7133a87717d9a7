//! Measures how long frames wait, from their read until the guest takes them.
//!
//! Frames that were read together share one entry, so the cost is for each batch.
//!
//! The worker sees that a frame has been taken only when it looks at the ring, and an idle worker
//! does not look. So unless it was waiting for the guest, a frame counts as taken soon after the
//! last look that still found it there. An idle card so shows no delay that its frames never had.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::stats::DelayHistogram;

/// About the time in which a guest takes an interrupt.
const SOON: Duration = Duration::from_micros(50);

/// When each of some frames was read, oldest first.
#[derive(Debug, Default)]
pub struct ReadTimes {
    runs: VecDeque<(Instant, usize)>,
    frames: usize,
}

impl ReadTimes {
    #[inline]
    pub fn push(&mut self, read_at: Instant, frames: usize) {
        self.frames += frames;
        match self.runs.back_mut() {
            Some((last, run)) if *last == read_at => *run += frames,
            _ if frames > 0 => self.runs.push_back((read_at, frames)),
            _ => {}
        }
    }

    /// Removes all but the oldest `frames`.
    pub fn retain_oldest(&mut self, frames: usize) {
        while self.frames > frames
            && let Some((read_at, run)) = self.runs.pop_back()
        {
            self.frames -= run;
            self.push(read_at, frames.saturating_sub(self.frames));
        }
    }

    #[inline]
    pub fn retain_newest(&mut self, frames: usize) {
        self.pop(self.frames.saturating_sub(frames), |_, _| ());
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.runs.front().map(|(read_at, _)| *read_at)
    }

    /// Removes the oldest `frames`, and calls `each` with each run of them.
    #[inline]
    pub fn pop(&mut self, mut frames: usize, mut each: impl FnMut(Instant, usize)) {
        while frames > 0
            && let Some((read_at, run)) = self.runs.front_mut()
        {
            let count = frames.min(*run);
            each(*read_at, count);
            *run -= count;
            frames -= count;
            self.frames -= count;
            if *run == 0 {
                self.runs.pop_front();
            }
        }
    }
}

/// What a look at the ring has found.
#[derive(Clone, Copy)]
pub struct Look {
    pub in_flight: usize,
    /// Delivery was stopped for the guest, so its kick has brought this look about.
    pub was_awaited: bool,
    /// The driver shows when it has caught up, or frames wait behind those in its ring. Otherwise it
    /// may have taken a frame long before it refills.
    pub is_telling: bool,
}

pub struct DelayMeter<'s> {
    /// The frames in the guest's ring.
    pub in_ring: ReadTimes,
    /// The last look that was telling.
    looked_at: Instant,
    histogram: &'s DelayHistogram,
}

impl<'s> DelayMeter<'s> {
    pub fn new(histogram: &'s DelayHistogram) -> Self {
        Self { in_ring: ReadTimes::default(), looked_at: Instant::now(), histogram }
    }

    #[inline]
    pub fn on_look(&mut self, now: Instant, look: Look) {
        let looked_at = self.looked_at;
        if look.is_telling {
            self.looked_at = now;
        }
        let taken = self.in_ring.frames.saturating_sub(look.in_flight);
        self.in_ring.pop(taken, |read_at, frames| {
            let delay = if look.was_awaited {
                now - read_at
            } else if looked_at <= read_at {
                SOON
            } else {
                now.min(looked_at + SOON) - read_at
            };
            self.histogram.record(delay, frames);
        });
    }

    /// The frames in the ring will never be seen to go.
    pub fn on_new_ring(&mut self) {
        self.in_ring = ReadTimes::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// The delay of one frame, in µs, if the ring is looked at so many ms after its read.
    fn delay(looks: &[u32], was_awaited: bool, is_telling: bool) -> u64 {
        let histogram = DelayHistogram::default();
        let (mut meter, read_at) = (DelayMeter::new(&histogram), Instant::now());
        meter.in_ring.push(read_at, 1);
        for (look, after) in looks.iter().zip(1..) {
            let in_flight = usize::from(after < looks.len());
            meter.on_look(read_at + *look * MS, Look { in_flight, was_awaited, is_telling });
        }
        histogram.delay_ns.get() / 1000
    }

    #[test]
    fn only_time_counts_in_which_the_frame_is_known_to_have_waited() {
        assert_eq!(delay(&[0, 7], true, true), 7000);
        assert_eq!(delay(&[0, 7000], false, true), 50);
        assert_eq!(delay(&[0, 3, 7000], false, true), 3050);
        assert_eq!(delay(&[0, 3, 7000], false, false), 50);
    }
}
