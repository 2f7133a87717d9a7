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
/// One slow window may be a hiccup.
const SLOW_WINDOWS: u8 = 3;
/// A pause outlasts its cause by this long, since each change takes the kernel's rtnl lock.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
struct Pause {
    /// The segments that a frame had before.
    segments: usize,
    until: Instant,
}

#[derive(Clone, Copy, Debug)]
struct Window {
    start: Instant,
    /// The frames that the guest has got, and the time spent waiting for it.
    frames: usize,
    waited: Duration,
    /// The slow windows that led up to this one.
    slow_before: u8,
}

impl Window {
    fn new(start: Instant, slow_before: u8) -> Self {
        Self { start, frames: 0, waited: Duration::ZERO, slow_before }
    }

    /// Whether few frames have moved, and the guest is the cause.
    fn is_slow(&self, segments: usize, now: Instant) -> bool {
        let needed = (now - self.start).div_duration_f64(WINDOW) * (LEAST_FRAMES * segments) as f64;
        (self.frames as f64) < needed && 2 * self.waited >= now - self.start
    }
}

#[derive(Debug, Default)]
pub struct Grain {
    window: Option<Window>,
    /// Since when no batch has been granted.
    resting: Option<Instant>,
    pause: Option<Pause>,
}

impl Grain {
    pub fn rest(&mut self, now: Instant) {
        self.resting.get_or_insert(now);
    }

    /// Takes the outcome of a batch. Frames have lately been cut into `segments`.
    pub fn after_batch(&mut self, batch: Batch, segments: usize, now: Instant) {
        let segments = segments.max(self.pause.map_or(0, |pause| pause.segments));
        let resting = self.resting.take();
        if batch.drained || segments < 2 {
            self.window = None;
            return;
        }
        let window = self.window.get_or_insert(Window::new(now, 0));
        window.frames += batch.delivered;
        window.waited += now - resting.unwrap_or(now).max(window.start);
        if now - window.start >= WINDOW {
            let slow = if window.is_slow(segments, now) { window.slow_before + 1 } else { 0 };
            if slow >= SLOW_WINDOWS {
                self.pause = Some(Pause { segments, until: now + LINGER });
            }
            *window = Window::new(now, slow.min(SLOW_WINDOWS));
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

    /// What each batch is like.
    #[derive(Clone, Copy, Debug)]
    struct Load {
        drained: bool,
        delivered: usize,
        segments: usize,
        waits: bool,
    }

    const SLOW: Load = Load { drained: false, delivered: 50, segments: 44, waits: true };
    const RELIEFS: [Load; 3] = [
        Load { drained: true, ..SLOW },
        Load { delivered: 600, ..SLOW },
        Load { waits: false, ..SLOW },
    ];

    /// Runs a batch each millisecond, and returns whether cutting is paused after the last.
    fn run(grain: &mut Grain, now: &mut Instant, batches: u32, load: Load) -> bool {
        let Load { drained, delivered, segments, waits } = load;
        for _ in 0..batches {
            if waits {
                grain.rest(*now);
            }
            *now += Duration::from_millis(1);
            grain.tend(*now);
            grain.after_batch(Batch { drained, delivered, ..Batch::default() }, segments, *now);
        }
        grain.pause_ends().is_some()
    }

    #[test]
    fn only_a_standing_queue_of_large_frames_for_a_slow_guest_causes_a_pause() {
        let pauses = |batches, load| run(&mut Grain::default(), &mut Instant::now(), batches, load);
        assert!(pauses(50, SLOW) && !pauses(25, SLOW) && !pauses(50, Load { segments: 1, ..SLOW }));
        assert_eq!(RELIEFS.map(|relief| pauses(50, relief)), [false; 3]);
    }

    #[test]
    fn a_pause_lasts_as_long_as_its_cause() {
        for relief in RELIEFS {
            let (mut grain, mut now) = (Grain::default(), Instant::now());
            assert!(run(&mut grain, &mut now, 50, SLOW));
            assert!(run(&mut grain, &mut now, 5000, Load { segments: 1, ..SLOW }));
            assert!(!run(&mut grain, &mut now, 1020, Load { segments: 1, ..relief }));
        }
    }
}
