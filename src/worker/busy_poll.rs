//! Whether a worker that has run out of work looks for more, or sleeps: `--busy-poll`.
//!
//! `auto` follows KVM's halt polling (`Documentation/virt/kvm/halt-polling.rst`). The window doubles
//! after a sleep that a longer one would have saved, and closes after a sleep that none would have.
//! It opens only for requests and replies, since a stream in one direction waits for no wake-up.

use std::thread;
use std::time::{Duration, Instant};

use super::turn::{Round, Turn};
use crate::stats::PollStats;

const FIRST_WINDOW: Duration = Duration::from_micros(8);
/// KVM's `halt_poll_ns` on x86. A yield that takes longer has run another thread, and not just an
/// interrupt.
const LONGEST_WINDOW: Duration = Duration::from_micros(200);
/// The window opens after so many changes of direction, so not for one request and its reply.
const LEAST_REPLIES: u8 = 4;
/// It closes after so many rounds without one.
const MOST_ONE_WAY: u8 = 8;

/// After a long yield, polling pauses for a multiple of that time. The first may have met a thread
/// that ran once. Each further one raises the multiple, which leaves the yields that share of the time.
const PAUSE_FACTORS: [u32; 4] = [1, 8, 64, 256];
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// So many short yields in a row show that the CPU is free again. They take several time slices.
const QUIET_YIELDS: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BusyPoll {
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

/// How the recent rounds have followed each other.
#[derive(Clone, Copy, Debug, Default)]
struct Exchange {
    last: Round,
    /// The changes of direction since the last long sleep, and the rounds since the last change.
    replies: u8,
    one_way: u8,
}

impl Exchange {
    /// Returns whether a `round` continues an exchange that is worth polling for.
    fn goes_on(&mut self, round: Round, is_close: bool) -> bool {
        let last = std::mem::replace(&mut self.last, round);
        if round.replies_to(last) {
            self.replies = self.replies.saturating_add(1);
            self.one_way = 0;
        } else {
            self.one_way = self.one_way.saturating_add(1);
        }
        if !is_close || self.one_way >= MOST_ONE_WAY {
            self.replies = 0;
        }
        self.replies >= LEAST_REPLIES
    }
}

pub struct Spinner<'s> {
    mode: BusyPoll,
    window: Duration,
    phase: Phase,
    exchange: Exchange,
    /// The end of the last round that had work.
    worked_at: Instant,
    /// Other threads want the CPU, so there is no polling before this.
    paused_until: Instant,
    /// The recent long yields, and the short ones since the last of those.
    long_yields: usize,
    short_yields: u32,
    stats: &'s PollStats,
}

impl<'s> Spinner<'s> {
    pub fn new(mode: BusyPoll, stats: &'s PollStats, now: Instant) -> Self {
        Self {
            mode,
            window: if let BusyPoll::Fixed(window) = mode { window } else { Duration::ZERO },
            phase: Phase::Sleeping,
            exchange: Exchange::default(),
            worked_at: now,
            paused_until: now,
            long_yields: 0,
            short_yields: 0,
            stats,
        }
    }

    /// Whether to take another round at once, even if nothing announces work. While a `backlog`
    /// waits for the guest, that has work, and a quicker wake-up would gain nothing.
    pub fn spins_after(&mut self, round: Round, began: Instant, backlog: bool) -> bool {
        // Only an open window needs the time at the round's end.
        let now = if self.window.is_zero() { began } else { Instant::now() };
        if self.mode == BusyPoll::Auto && backlog {
            self.exchange.replies = 0;
            self.window = Duration::ZERO;
        }
        let spins =
            if round.turn() == Turn::Idle { self.idle(now) } else { self.worked(round, now) };
        // A thread that spins is not woken, and so cannot preempt another. It has to find out
        // whether there is one, as KVM does with `single_task_running`.
        if self.mode == BusyPoll::Auto && self.phase == Phase::Polling {
            thread::yield_now();
            self.yielded(now, Instant::now());
        }
        spins
    }

    fn worked(&mut self, round: Round, now: Instant) -> bool {
        if self.phase == Phase::Polling {
            self.stats.hits.add(1);
        }
        if self.mode == BusyPoll::Auto {
            self.adapt(round, now);
        }
        self.worked_at = now;
        self.phase = if self.window.is_zero() { Phase::Sleeping } else { Phase::Working };
        self.phase == Phase::Working
    }

    fn idle(&mut self, now: Instant) -> bool {
        if self.phase == Phase::Sleeping {
            return false;
        }
        if now - self.worked_at < self.window {
            self.phase = Phase::Polling;
            return true;
        }
        self.stats.misses.add(1);
        self.phase = Phase::Sleeping;
        false
    }

    fn adapt(&mut self, round: Round, now: Instant) {
        if !self.exchange.goes_on(round, now < self.worked_at + LONGEST_WINDOW)
            || now < self.paused_until
        {
            self.window = Duration::ZERO;
        } else if self.phase == Phase::Sleeping {
            self.window = (2 * self.window).clamp(FIRST_WINDOW, LONGEST_WINDOW);
        }
    }

    fn yielded(&mut self, from: Instant, to: Instant) {
        if to - from < LONGEST_WINDOW {
            self.short_yields = self.short_yields.saturating_add(1);
            return;
        }
        if std::mem::take(&mut self.short_yields) >= QUIET_YIELDS {
            self.long_yields = 0;
        }
        let pause = (to - from).saturating_mul(PAUSE_FACTORS[self.long_yields]);
        self.long_yields = (self.long_yields + 1).min(PAUSE_FACTORS.len() - 1);
        self.paused_until = to + pause.min(LONGEST_PAUSE);
        self.window = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(1);
    const RX: Round = Round { rx: Turn::Worked, tx: Turn::Idle };
    const TX: Round = Round { rx: Turn::Idle, tx: Turn::Worked };

    /// Has a frame come after `gap` microseconds. Returns for how many of those it spun.
    fn spin(spinner: &mut Spinner<'_>, round: Round, gap: u32) -> u32 {
        let start = spinner.worked_at;
        let spun = (0..gap).take_while(|step| spinner.idle(start + STEP * *step)).count();
        spinner.worked(round, start + STEP * gap);
        u32::try_from(spun).unwrap()
    }

    /// The same for requests and replies in turn.
    fn spun(spinner: &mut Spinner<'_>, gaps: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let next = |gap| spin(spinner, if spinner.exchange.last == RX { TX } else { RX }, gap);
        gaps.into_iter().map(next).collect()
    }

    #[test]
    fn the_window_grows_until_it_pays_and_closes_after_a_long_sleep() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [20; 10]), [0, 0, 0, 0, 0, 8, 16, 20, 20, 20]);
        assert_eq!(spun(&mut spinner, [1000; 3]), [32, 0, 0]);
        assert_eq!([stats.hits.get(), stats.misses.get()], [3, 3]);
        assert_eq!(spun(&mut spinner, [199; 20].into_iter().chain([5000])).last(), Some(&200));
    }

    #[test]
    fn sparse_requests_and_their_replies_open_no_window() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [30, 1000].repeat(50)), [0; 100]);
    }

    #[test]
    fn a_stream_in_one_direction_closes_the_window() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        spun(&mut spinner, [10; 20]);
        let spins = [(); 100].map(|()| spin(&mut spinner, TX, 10));
        assert_eq!((&spins[..8], &spins[8..]), (&[10; 8][..], &[0; 92][..]));
    }

    #[test]
    fn polling_pauses_for_longer_the_more_often_another_thread_wants_the_cpu() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Auto, &stats, Instant::now());
        spun(&mut spinner, [100; 20]);
        let mut pause_after = |short_yields, micros| {
            let from = spinner.worked_at;
            (0..short_yields).for_each(|_| spinner.yielded(from, from + STEP));
            spinner.yielded(from, from + STEP * micros);
            let spins = spun(&mut spinner, [100; 3000]);
            spins.iter().take_while(|spun| **spun == 0).count() / 10
        };
        assert_eq!(pause_after(0, 150), 0);
        assert_eq!([(); 5].map(|()| pause_after(100, 1000)), [2, 9, 65, 257, 257]);
        assert_eq!(pause_after(QUIET_YIELDS, 1000), 2);
    }

    #[test]
    fn a_fixed_window_stays() {
        let stats = PollStats::default();
        let mut spinner = Spinner::new(BusyPoll::Fixed(STEP * 50), &stats, Instant::now());
        assert_eq!(spun(&mut spinner, [1000, 1000, 20, 1000]), [0, 50, 20, 50]);
        assert_eq!([stats.hits.get(), stats.misses.get()], [1, 2]);
    }
}
