//! A limit on the log lines that a guest or a front end can cause.

use std::cell::Cell;
use std::fmt::Arguments;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use log::Level;

use super::writer::{LogWriter, Suppressed};

/// The defaults of Linux's `printk_ratelimit`: ten lines in five seconds.
const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

/// Lets a few lines through in each period. The number of the rest is logged when that ends.
#[derive(Debug)]
pub struct LogLimiter {
    period_start: Cell<Instant>,
    lines: Cell<u32>,
    suppressed: Arc<Suppressed>,
}

impl LogLimiter {
    /// Each line starts with `subject`.
    pub fn new(subject: String) -> Self {
        Self {
            period_start: Cell::new(Instant::now()),
            lines: Cell::new(0),
            suppressed: Arc::new(Suppressed { subject, count: 0.into() }),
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
        if log::log_enabled!(level) && self.admit(Instant::now()) {
            log::log!(level, "{}: {message}", self.suppressed.subject);
        }
    }

    fn admit(&self, now: Instant) -> bool {
        if now >= self.period_start.get() + PERIOD {
            self.period_start.set(now);
            self.lines.set(0);
        }
        if self.lines.get() < LINES {
            self.lines.update(|count| count + 1);
            return true;
        }
        if self.suppressed.count.fetch_add(1, Relaxed) == 0 {
            LogWriter::remind(self.period_start.get() + PERIOD, self.suppressed.clone());
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_period_has_its_lines() {
        let (limiter, now) = (LogLimiter::new(String::new()), Instant::now());
        for time in [now, now + PERIOD] {
            assert_eq!((0..25).filter(|_| limiter.admit(time)).count(), 10);
        }
        assert_eq!(limiter.suppressed.count.load(Relaxed), 30);
    }
}
