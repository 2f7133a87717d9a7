//! Whether a worker that has run out of work looks for more, or sleeps: `--busy-poll`.
//!
//! `auto` follows KVM's halt polling (`Documentation/virt/kvm/halt-polling.rst`). The window doubles
//! after a sleep that a longer one would have saved, and closes after a sleep that none would have.

use std::thread;
use std::time::{Duration, Instant};

use super::turn::Turn;
use crate::stats::PollStats;

/// The first window is short, so that a request and its response alone do not open it far.
const FIRST_WINDOW: Duration = Duration::from_micros(2);
/// KVM's `halt_poll_ns` on x86.
const LONGEST_WINDOW: Duration = Duration::from_micros(200);

/// A yield that takes this long has run another thread.
const CONTENDED_YIELD: Duration = Duration::from_micros(20);
/// Polling then pauses for so many times as long, which leaves it that share of the worker's time.
const PAUSE_FACTOR: u32 = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BusyPoll {
    #[default]
    Off,
    Fixed(Duration),
    Auto,
}

/// What the worker has done since its last frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Working,
    Polling,
    Sleeping,
}

pub struct Spinner<'s> {
    mode: BusyPoll,
    window: Duration,
    phase: Phase,
    /// The end of the last turn that had work, and that of the last sleep.
    worked_at: Instant,
    woke_at: Instant,
    /// Other threads want the CPU, so there is no polling before this.
    paused_until: Instant,
    stats: &'s PollStats,
}

impl<'s> Spinner<'s> {
    pub fn new(mode: BusyPoll, stats: &'s PollStats, now: Instant) -> Self {
        let window = if let BusyPoll::Fixed(window) = mode { window } else { Duration::ZERO };
        let phase = Phase::Sleeping;
        Self { mode, window, phase, worked_at: now, woke_at: now, paused_until: now, stats }
    }

    /// Whether to take another turn at once, even if nothing announces work.
    pub fn spins_after(&mut self, turn: Turn) -> bool {
        if self.mode == BusyPoll::Off {
            return false;
        }
        let now = Instant::now();
        let spins = if turn == Turn::Idle { self.idle(now) } else { self.worked(now) };
        // A thread that spins is not woken, and so cannot preempt another. It has to find out
        // whether there is one, as KVM does with `single_task_running`.
        if self.mode == BusyPoll::Auto && self.phase == Phase::Polling {
            thread::yield_now();
            self.yielded(now, Instant::now());
        }
        spins
    }

    pub fn woke(&mut self) {
        if self.mode == BusyPoll::Auto {
            (self.phase, self.woke_at) = (Phase::Sleeping, Instant::now());
        }
    }

    fn worked(&mut self, now: Instant) -> bool {
        match std::mem::replace(&mut self.phase, Phase::Working) {
            Phase::Polling => self.stats.hits.add(1),
            Phase::Sleeping if self.mode == BusyPoll::Auto => self.adapt(now),
            _ => {}
        }
        self.worked_at = now;
        !self.window.is_zero()
    }

    fn idle(&mut self, now: Instant) -> bool {
        let spins = self.phase != Phase::Sleeping && now - self.worked_at < self.window;
        if !spins && self.phase != Phase::Sleeping && self.window > Duration::ZERO {
            self.stats.misses.add(1);
        }
        self.phase = if spins { Phase::Polling } else { Phase::Sleeping };
        spins
    }

    /// Work has ended a sleep.
    fn adapt(&mut self, now: Instant) {
        let would_have_paid = self.woke_at - self.worked_at < LONGEST_WINDOW;
        self.window = match would_have_paid && now >= self.paused_until {
            true => (2 * self.window).clamp(FIRST_WINDOW, LONGEST_WINDOW),
            false => Duration::ZERO,
        };
    }

    fn yielded(&mut self, from: Instant, to: Instant) {
        if to - from >= CONTENDED_YIELD {
            self.stats.misses.add(1);
            (self.phase, self.window) = (Phase::Working, Duration::ZERO);
            self.paused_until = to + (to - from).saturating_mul(PAUSE_FACTOR).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(1);

    /// Has frames come after each of `gaps` microseconds. Returns how long it spun in each.
    fn spun(spinner: &mut Spinner<'_>, gaps: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let spin = |gap| {
            let start = spinner.worked_at;
            let spun = (0..gap).take_while(|step| spinner.idle(start + STEP * *step)).count();
            spinner.woke_at = start + STEP * gap;
            spinner.worked(spinner.woke_at);
            u32::try_from(spun).unwrap()
        };
        gaps.into_iter().map(spin).collect()
    }

    #[test]
    fn the_window_grows_until_it_pays_and_closes_after_a_long_sleep() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [20; 8]), [0, 2, 4, 8, 16, 20, 20, 20]);
        assert_eq!(spun(&mut spinner, [1000; 3]), [32, 0, 0]);
        assert_eq!([stats.hits.get(), stats.misses.get()], [3, 5]);
        assert_eq!(spun(&mut spinner, [199; 20].into_iter().chain([5000])).last(), Some(&200));
    }

    #[test]
    fn sparse_requests_and_their_responses_keep_the_window_small() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [30, 1000].repeat(50)), [0, 2].repeat(50));
    }

    #[test]
    fn polling_pauses_while_another_thread_wants_the_cpu() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        spun(&mut spinner, [10; 5]);
        spinner.yielded(spinner.worked_at, spinner.worked_at + STEP);
        assert_eq!(spun(&mut spinner, [10]), [10]);
        spinner.yielded(spinner.worked_at, spinner.worked_at + STEP * 50);
        assert_eq!(spun(&mut spinner, [10; 1000]), [0; 1000]);
        assert_eq!(spun(&mut spinner, [10; 20]).last(), Some(&10));
    }

    #[test]
    fn a_fixed_window_stays() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Fixed(STEP * 50), &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [1000, 1000, 20, 1000]), [0, 50, 20, 50]);
        assert_eq!([stats.hits.get(), stats.misses.get()], [1, 2]);
    }
}
