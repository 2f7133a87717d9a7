//! Decides when large frames must be cut up by the kernel, and not by the backend.
//!
//! The TAP's ring counts a large frame as one. While the guest is the bottleneck that ring is full,
//! and so holds dozens of times the work, which no qdisc manages. Cutting in the backend gains no
//! rate then, so it pauses.

use std::time::{Duration, Instant};

use super::Batch;

/// The guest's pace is measured over this long a time in which the TAP was never empty.
const WINDOW: Duration = Duration::from_millis(10);
/// A guest that takes fewer large frames in a window needs over 5 ms for a ring of 64.
const LEAST_FRAMES: usize = 128;
/// A pause outlasts its cause by this long, since each change takes the kernel's rtnl lock.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
struct Pause {
    /// The segments that a frame had before.
    segments: usize,
    until: Instant,
}

#[derive(Debug, Default)]
pub struct Grain {
    /// When the window began, and the frames that the guest has got since.
    window: Option<(Instant, usize)>,
    pause: Option<Pause>,
}

impl Grain {
    /// Takes the outcome of a batch. Frames have lately been cut into `segments`.
    pub fn after_batch(&mut self, batch: Batch, segments: usize, now: Instant) {
        let segments = segments.max(self.pause.map_or(0, |pause| pause.segments));
        if batch.drained || segments < 2 {
            self.window = None;
            return;
        }
        let (start, frames) = self.window.get_or_insert((now, 0));
        *frames += batch.delivered;
        if now - *start >= WINDOW {
            let needed = (now - *start).div_duration_f64(WINDOW) * (LEAST_FRAMES * segments) as f64;
            if (*frames as f64) < needed {
                self.pause = Some(Pause { segments, until: now + LINGER });
            }
            self.window = None;
        }
    }

    /// Ends a pause that is over.
    pub fn tend(&mut self, now: Instant) {
        self.pause.take_if(|pause| now >= pause.until);
    }

    /// While the kernel should cut, when that ends.
    pub fn pause_ends(&self) -> Option<Instant> {
        self.pause.map(|pause| pause.until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a batch each millisecond, and returns whether cutting is paused after the last.
    fn run(
        grain: &mut Grain,
        now: &mut Instant,
        batches: u32,
        batch: (bool, usize, usize),
    ) -> bool {
        for _ in 0..batches {
            *now += Duration::from_millis(1);
            grain.tend(*now);
            let (drained, delivered, segments) = batch;
            grain.after_batch(Batch { drained, delivered, ..Batch::default() }, segments, *now);
        }
        grain.pause_ends().is_some()
    }

    #[test]
    fn only_a_standing_queue_of_large_frames_for_a_slow_guest_causes_a_pause() {
        for (batch, pauses) in [
            ((false, 50, 44), true),
            ((true, 50, 44), false),
            ((false, 50, 1), false),
            ((false, 600, 44), false),
        ] {
            assert_eq!(
                run(&mut Grain::default(), &mut Instant::now(), 30, batch),
                pauses,
                "{batch:?}"
            );
        }
    }

    #[test]
    fn a_pause_lasts_as_long_as_its_cause() {
        for relief in [(true, 50, 1), (false, 600, 1)] {
            let (mut grain, mut now) = (Grain::default(), Instant::now());
            assert!(run(&mut grain, &mut now, 30, (false, 50, 44)));
            assert!(run(&mut grain, &mut now, 5000, (false, 50, 1)));
            assert!(!run(&mut grain, &mut now, 1020, relief));
        }
    }
}
