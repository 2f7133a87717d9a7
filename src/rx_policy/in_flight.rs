//! Turns the indices of the guest's RX ring into the frames that the policy counts.
//!
//! A guest does not report that it has taken a frame, so that is inferred. Each buffer that it
//! posts stands for the oldest one that it was given, and with `EVENT_IDX`, asking for the next
//! interrupt means that it has caught up.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::types::{Kick, Progress};

/// The frames in one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InFlight {
    ring_size: usize,
    /// For each frame in the ring, the value of `used` after it.
    ends: VecDeque<u64>,
    /// Buffers given to the guest, and how many of those it has replaced.
    used: u64,
    replaced: u64,
    /// The available index at the last observation.
    seen: u16,
    /// The count began with the ring's first use, so it is known when no buffer is outstanding.
    exact: bool,
}

impl InFlight {
    /// The buffers that follow index `next` count as posted at the first observation.
    pub fn new(ring_size: u16, next: u16, unused: bool) -> Self {
        let (ring_size, ends) = (ring_size.into(), VecDeque::with_capacity(ring_size.into()));
        Self { ring_size, ends, used: 0, replaced: 0, seen: next, exact: unused }
    }

    pub fn is_plausible(&self) -> bool {
        self.ring_size <= u16::MAX.into() && self.replaced <= self.used && self.used < u64::MAX / 2
    }

    /// Records a frame that filled `buffers` of the guest's buffers.
    pub fn delivered(&mut self, buffers: u16) {
        // The first buffers, if no observation has seen them, would later pass for replacements.
        self.exact &= self.used > 0 || self.seen > 0;
        self.used += u64::from(buffers);
        self.ends.push_back(self.used);
    }

    /// Records frames that filled one buffer each.
    pub fn delivered_singles(&mut self, frames: usize) {
        if frames > 0 {
            self.delivered(1);
            let last = self.used + frames as u64 - 1;
            self.ends.extend(self.used + 1..last + 1);
            self.used = last;
        }
    }

    pub fn observe(&mut self, avail_index: u16, caught_up: bool) -> Progress {
        let posted = avail_index.wrapping_sub(std::mem::replace(&mut self.seen, avail_index));
        self.replaced = (self.replaced + u64::from(posted)).min(self.used);
        let done = if caught_up { self.used } else { self.replaced };
        // Whatever the guest shows, its ring holds no more frames than it has entries.
        let overrun = self.ends.len().saturating_sub(self.ring_size);
        let consumed = self.ends.partition_point(|end| *end <= done).max(overrun);
        self.ends.drain(..consumed);
        let replenished = self.exact && self.replaced == self.used;
        Progress { consumed, refilled: posted > 0, caught_up, replenished }
    }

    /// The index of the last observation, and how many buffers after it the guest should kick.
    pub fn kick_point(&self, kick: Kick) -> (u16, u16) {
        let buffers = match kick {
            Kick::NextBuffer => 1,
            // A frame has at least one.
            Kick::Consumed(frames) => u16::try_from(frames).unwrap_or(u16::MAX).max(1),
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
        let mut in_flight = InFlight::new(8, u16::MAX - 8, true);
        assert!(in_flight.observe(u16::MAX, false).refilled);
        [3, 2, 1].into_iter().for_each(|buffers| in_flight.delivered(buffers));
        assert_eq!([1, 3, 4].map(|index| in_flight.observe(index, false).consumed), [0, 1, 1]);
        assert_eq!(in_flight.observe(4, true).consumed, 1);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn stays_bounded_whatever_the_ring_shows(
            indices in prop::collection::vec((any::<u16>(), 0..64_usize), 0..300),
        ) {
            let mut in_flight = InFlight::new(32, 0, true);
            for (index, frames) in indices {
                (0..frames).for_each(|_| in_flight.delivered(1));
                in_flight.observe(if index % 8 == 0 { index } else { in_flight.seen }, false);
                prop_assert!(in_flight.ends.len() <= 32);
            }
        }
    }
}
