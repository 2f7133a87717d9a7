//! When to look at the guest's ring although no kick has come.
//!
//! Linux's driver kicks when it is asked to. FreeBSD's posts each buffer at once, but kicks only
//! when it has emptied the ring, which is too late. Such a driver is polled while it is at the limit
//! on frames in flight, for as long as that finds progress before a kick does.

use std::time::Duration;

use super::timers::{Time, Timer, TimerTable};

/// A timer is not much more exact than the first. Polls that find nothing get rarer, up to the second.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(750);
/// Polling ends after this many kicks in a row have come first, which is not by chance.
const PROMPT_KICKS: u8 = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Polling {
    /// When the present wait for the guest began, and when it should have ended.
    started: Time,
    expected: Time,
    /// The kicks that must still come in time before they are relied on.
    pub(super) kicks_to_confirm: u8,
}

impl Polling {
    pub fn relies_on_kicks(&self) -> bool {
        self.kicks_to_confirm == 0
    }

    /// Polls until [`Timer::Poll`] is stopped, first when the guest is `expected` to be done.
    pub fn start(&mut self, now: Time, expected: Duration, timers: &mut TimerTable) {
        self.started = now;
        self.expected = now + expected.max(SHORTEST_INTERVAL);
        timers.set(Timer::Poll, self.expected);
    }

    pub fn on_timer(&self, now: Time, timers: &mut TimerTable) {
        let interval = ((now - self.started) / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        timers.set(Timer::Poll, now + interval);
    }

    /// A guest at the limit has taken frames. It is `starved` if it has taken all of them.
    pub fn on_consumed(&mut self, now: Time, starved: bool) {
        let found_by_polling = !self.relies_on_kicks() && now >= self.expected;
        if starved || found_by_polling {
            self.kicks_to_confirm = PROMPT_KICKS;
        } else {
            self.kicks_to_confirm = self.kicks_to_confirm.saturating_sub(1);
        }
    }
}
