//! Notices that frames have waited too long for a guest that takes none.

use std::time::{Duration, Instant};

/// Times how long frames have waited without progress.
#[derive(Debug)]
pub struct StallWatch {
    timeout: Option<Duration>,
    deadline: Option<Instant>,
}

impl StallWatch {
    /// Without a timeout, frames wait for ever.
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, deadline: None }
    }

    /// Takes the outcome of one pass, and says whether the guest has now stalled.
    pub fn expired(&mut self, now: Instant, waiting: bool, progressed: bool) -> bool {
        if !waiting {
            self.deadline = None;
        } else if progressed || self.deadline.is_none() {
            self.deadline = self.timeout.and_then(|timeout| now.checked_add(timeout));
        }
        self.deadline.take_if(|deadline| now >= *deadline).is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_unbroken_waiting_expires() {
        let start = Instant::now();
        let mut watch = StallWatch::new(Some(2 * SECOND));
        assert!(!watch.expired(start, true, false));
        assert!(!watch.expired(start + SECOND, true, true));
        assert!(!watch.expired(start + 2 * SECOND, true, false));
        assert!(!watch.expired(start + 9 * SECOND, false, false));
        assert!(!watch.expired(start + 10 * SECOND, true, false));
        assert!(watch.expired(start + 12 * SECOND, true, false));
    }

    #[test]
    fn off_holds_for_ever() {
        let start = Instant::now();
        let mut watch = StallWatch::new(None);
        assert!(!watch.expired(start, true, false));
        assert!(!watch.expired(start + 1_000_000 * SECOND, true, false));
    }
}
