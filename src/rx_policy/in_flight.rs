//! Turns the indices of the guest's RX ring into the frames that the policy counts.
//!
//! A guest does not report that it has taken a frame, so that is inferred. Each buffer that it
//! posts stands for the oldest one that it was given, and with `EVENT_IDX`, asking for the next
//! interrupt means that it has caught up.

use std::collections::VecDeque;

use super::types::{Kick, NewRing, RingView};

/// What the guest has done since the last look at its ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The frames that it has taken.
    pub consumed: usize,
    /// Those that it has not.
    pub in_flight: usize,
    /// It has posted buffers.
    pub refilled: bool,
}

/// The frames in one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InFlight {
    pub(super) ring_size: u16,
    /// For each frame in the ring, the value of `used` after it.
    pub(super) ends: VecDeque<u64>,
    /// Buffers given to the guest, and how many of those it has replaced.
    pub(super) used: u64,
    pub(super) replaced: u64,
    /// The available index at the last look.
    pub(super) seen: u16,
    /// The count began with the ring's first use, so it is known when no buffer is outstanding.
    pub(super) exact: bool,
}

impl InFlight {
    /// The buffers that the ring already has count as posted at the first look.
    pub fn new(ring: NewRing) -> Self {
        Self {
            ring_size: ring.size,
            ends: VecDeque::with_capacity(ring.size.into()),
            used: 0,
            replaced: 0,
            seen: ring.next_avail,
            exact: ring.unused,
        }
    }

    /// The frames that the guest has been given, and has not taken.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether the guest is known to have replaced every buffer that it was ever given.
    pub fn is_replenished(&self) -> bool {
        self.exact && self.replaced == self.used
    }

    /// Records frames, each by the number of `buffers` that it has filled.
    pub fn on_delivered(&mut self, buffers: &[u16]) {
        // The first buffers, if no look has seen them, would later pass for replacements.
        self.exact &= buffers.is_empty() || self.used > 0 || self.seen > 0;
        let mut used = self.used;
        self.ends.extend(buffers.iter().map(|buffers| {
            used += u64::from(*buffers);
            used
        }));
        self.used = used;
    }

    pub fn observe(&mut self, view: RingView) -> Progress {
        let posted = view.avail_index.wrapping_sub(self.seen);
        self.seen = view.avail_index;
        self.replaced = (self.replaced + u64::from(posted)).min(self.used);
        let done = if view.caught_up { self.used } else { self.replaced };
        // Whatever the guest shows, its ring holds no more frames than it has entries.
        let overrun = self.ends.len().saturating_sub(self.ring_size.into());
        let consumed = self.ends.partition_point(|end| *end <= done).max(overrun);
        self.ends.drain(..consumed);
        Progress { consumed, in_flight: self.ends.len(), refilled: posted > 0 }
    }

    /// The kick that comes once the guest has taken so many `frames`. Each has at least one buffer.
    pub fn kick_after(&self, frames: usize) -> Kick {
        Kick { seen: self.seen, buffers: u16::try_from(frames).unwrap_or(u16::MAX).max(1) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn new(size: u16, next_avail: u16) -> InFlight {
        InFlight::new(NewRing { size, event_idx: true, next_avail, unused: true })
    }

    fn busy(avail_index: u16) -> RingView {
        RingView { avail_index, caught_up: false }
    }

    #[test]
    fn a_frame_is_taken_once_all_its_buffers_are_replaced() {
        let mut in_flight = new(8, u16::MAX - 8);
        assert!(in_flight.observe(busy(u16::MAX)).refilled);
        in_flight.on_delivered(&[3, 2, 1]);
        assert_eq!([1, 3, 4].map(|index| in_flight.observe(busy(index)).consumed), [0, 1, 1]);
        assert_eq!(in_flight.observe(RingView { avail_index: 4, caught_up: true }).consumed, 1);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn stays_bounded_whatever_the_ring_shows(
            indices in prop::collection::vec((any::<u16>(), 0..64_usize), 0..300),
        ) {
            let mut in_flight = new(32, 0);
            for (index, frames) in indices {
                in_flight.on_delivered(&vec![1; frames]);
                in_flight.observe(busy(if index % 8 == 0 { index } else { in_flight.seen }));
                prop_assert!(in_flight.len() <= 32);
            }
        }
    }
}
