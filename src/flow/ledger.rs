//! Turns the indices of the guest's RX ring into the frames that the gate counts.
//!
//! A guest does not report that it has taken a frame, so that is inferred. Each buffer that it
//! posts stands for the oldest one that it was given, and with `EVENT_IDX`, asking for the next
//! interrupt means that it has caught up.

use std::collections::VecDeque;

use super::{Kick, Progress};

/// The frames in one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ledger {
    ring_size: usize,
    /// For each frame in the ring, the value of `used` after it.
    ends: VecDeque<u64>,
    /// Buffers given to the guest, and how many of those it has replaced.
    used: u64,
    replaced: u64,
    /// The available index at the last look.
    seen: u16,
}

impl Ledger {
    /// The buffers that follow index `next` count as posted at the first look.
    pub fn new(ring_size: u16, next: u16) -> Self {
        let ring_size = ring_size.into();
        Self {
            ring_size,
            ends: VecDeque::with_capacity(ring_size),
            used: 0,
            replaced: 0,
            seen: next,
        }
    }

    /// Records a frame that filled `buffers` of the guest's buffers.
    pub fn delivered(&mut self, buffers: u16) {
        self.used += u64::from(buffers);
        self.ends.push_back(self.used);
    }

    pub fn look(&mut self, avail_index: u16, caught_up: bool) -> Progress {
        let posted = avail_index.wrapping_sub(std::mem::replace(&mut self.seen, avail_index));
        self.replaced = (self.replaced + u64::from(posted)).min(self.used);
        let done = if caught_up { self.used } else { self.replaced };
        // Whatever the guest shows, its ring holds no more frames than it has entries.
        let overrun = self.ends.len().saturating_sub(self.ring_size);
        let taken = self.ends.partition_point(|end| *end <= done).max(overrun);
        self.ends.drain(..taken);
        Progress { taken, refilled: posted > 0, caught_up, replenished: self.replaced == self.used }
    }

    /// The index of the last look, and how many buffers after it the guest should kick.
    pub fn kick_point(&self, kick: Kick) -> (u16, u16) {
        let buffers = match kick {
            Kick::NextBuffer => 1,
            // A frame has at least one.
            Kick::Taken(frames) => u16::try_from(frames).unwrap_or(u16::MAX).max(1),
        };
        (self.seen, buffers)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_frame_is_taken_once_all_its_buffers_are_replaced() {
        let mut ledger = Ledger::new(8, u16::MAX - 8);
        assert!(ledger.look(u16::MAX, false).refilled);
        [3, 2, 1].into_iter().for_each(|buffers| ledger.delivered(buffers));
        assert_eq!([1, 3, 4].map(|index| ledger.look(index, false).taken), [0, 1, 1]);
        assert_eq!(ledger.look(4, true).taken, 1);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn stays_bounded_whatever_the_ring_shows(
            looks in prop::collection::vec((any::<u16>(), 0..64_usize), 0..300),
        ) {
            let mut ledger = Ledger::new(32, 0);
            for (index, frames) in looks {
                (0..frames).for_each(|_| ledger.delivered(1));
                ledger.look(if index % 8 == 0 { index } else { ledger.seen }, false);
                prop_assert!(ledger.ends.len() <= 32);
            }
        }
    }
}
