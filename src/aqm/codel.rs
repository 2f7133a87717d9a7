//! CoDel (RFC 8289): when a flow's frames should be dropped or marked.

use std::time::{Duration, Instant};

/// RFC 8289, sections 4.2 and 4.3: a round trip across the Internet, and 5% of that as the target.
const TARGET: Duration = Duration::from_millis(5);
const INTERVAL: Duration = Duration::from_millis(100);

/// The control law of one flow.
#[derive(Clone, Debug, Default)]
pub struct Codel {
    /// When the delay will have been above the target for a whole interval.
    standing_at: Option<Instant>,
    signalling: bool,
    next_signal: Option<Instant>,
    /// Signals in this episode, and their number at its start.
    count: u32,
    first_count: u32,
}

impl Codel {
    /// Whether the frame that leaves now, after waiting for `delay`, must signal congestion. The
    /// `last` frame of a flow never does: one frame is not a queue.
    pub fn signals(&mut self, delay: Duration, last: bool, now: Instant) -> bool {
        if delay < TARGET || last {
            self.standing_at = None;
            self.signalling = false;
            return false;
        }
        if now < *self.standing_at.get_or_insert(now + INTERVAL) {
            return false;
        }
        let from = match self.next_signal {
            Some(due) if self.signalling && now < due => return false,
            Some(due) if self.signalling => {
                self.count = self.count.saturating_add(1);
                due
            }
            previous => {
                // An episode soon after the last one starts at the rate that ended that one.
                let recent = previous.is_some_and(|due| now < due + 16 * INTERVAL);
                self.count = if recent { (self.count - self.first_count).max(1) } else { 1 };
                self.first_count = self.count;
                self.signalling = true;
                now
            }
        };
        self.next_signal = Some(from + INTERVAL.div_f64(f64::from(self.count).sqrt()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which a flow with a constant delay signals.
    fn signals(delay: Duration) -> Vec<u64> {
        let (start, mut codel) = (Instant::now(), Codel::default());
        (0..400)
            .filter(|ms| codel.signals(delay, false, start + Duration::from_millis(*ms)))
            .collect()
    }

    #[test]
    fn signals_after_an_interval_and_then_by_the_square_root_law() {
        assert_eq!(signals(2 * TARGET), [100, 200, 271, 329, 379]);
    }

    #[test]
    fn a_delay_below_the_target_is_left_alone() {
        assert!(signals(TARGET / 2).is_empty());
    }
}
