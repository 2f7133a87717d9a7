//! A limit on the log lines that a guest or a front end can cause.

use std::cell::Cell;
use std::fmt::Arguments;
use std::time::{Duration, Instant};

use log::Level;

const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

/// Lets a few lines through in each period, and counts the rest.
#[derive(Debug)]
pub struct Throttle {
    subject: String,
    period_start: Cell<Instant>,
    lines: Cell<u32>,
    suppressed: Cell<u64>,
}

impl Throttle {
    /// Each line starts with `subject`.
    pub fn new(subject: String) -> Self {
        Self {
            subject,
            period_start: Cell::new(Instant::now()),
            lines: Cell::new(0),
            suppressed: Cell::new(0),
        }
    }

    pub fn warn(&self, message: Arguments<'_>) {
        self.log(Level::Warn, message);
    }

    pub fn info(&self, message: Arguments<'_>) {
        self.log(Level::Info, message);
    }

    #[cold]
    fn log(&self, level: Level, message: Arguments<'_>) {
        match self.admit(Instant::now()) {
            Some(0) => log::log!(level, "{}: {message}", self.subject),
            Some(count) => {
                log::log!(level, "{}: {message} ({count} earlier lines suppressed)", self.subject)
            }
            None => {}
        }
    }

    /// If a line may be written, how many were suppressed before it.
    fn admit(&self, now: Instant) -> Option<u64> {
        if now >= self.period_start.get() + PERIOD {
            self.period_start.set(now);
            self.lines.set(0);
        }
        if self.lines.get() == LINES {
            self.suppressed.update(|count| count + 1);
            return None;
        }
        self.lines.update(|count| count + 1);
        Some(self.suppressed.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_period_reports_what_was_suppressed() {
        let throttle = Throttle::new(String::new());
        let now = Instant::now();
        assert_eq!((0..25).filter_map(|_| throttle.admit(now)).count(), 10);
        assert_eq!(throttle.admit(now + PERIOD), Some(15));
        assert_eq!(throttle.admit(now + PERIOD), Some(0));
    }
}
