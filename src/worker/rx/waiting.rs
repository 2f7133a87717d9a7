//! The frames that have been read and not yet delivered.
//!
//! They move one way: from the slots in which they were read, through the fair queue if the policy
//! says so, to the guest. Those in the fair queue are always the older ones. A frame that the guest
//! cannot take whole is segmented as it leaves the slots, so the limit and the fair queue count
//! what the guest gets.

use std::time::Instant;

use super::slots::{SLOT, Slots};
use crate::aqm::{FairQueue, Losses};
use crate::offload::Segmenter;
use crate::packet::{HEADER_LEN, Offloads};
use crate::rate_limit::Traffic;
use crate::rx_policy::{Flood, WaitingReport};
use crate::stats::{DropReason, RxStats};

/// The frame or the segment whose turn it is.
pub struct Front<'w> {
    /// With the TAP's header.
    pub frame: &'w mut [u8],
    /// The segments of the same frame that follow it.
    pub segments_behind: usize,
}

pub struct Waiting<'s> {
    slots: Slots,
    /// It exists only during a backlog, and shortly after.
    fair: Option<FairQueue>,
    /// It has had frames since the last report.
    queued: bool,
    /// For the first frame in the slots, and for one that was queued with no guest in sight.
    slots_segmenter: Segmenter,
    fair_segmenter: Segmenter,
    stats: &'s RxStats,
}

impl<'s> Waiting<'s> {
    pub fn new(batch: usize, stats: &'s RxStats) -> Self {
        Self {
            slots: Slots::new(batch),
            fair: None,
            queued: false,
            slots_segmenter: Segmenter::default(),
            fair_segmenter: Segmenter::default(),
            stats,
        }
    }

    /// A large frame counts as one until it is being segmented.
    pub fn len(&self) -> usize {
        let segments = self.slots_segmenter.following() + self.fair_segmenter.following();
        self.slots.len() + self.fair_len() + segments
    }

    fn fair_len(&self) -> usize {
        self.fair.as_ref().map_or(0, FairQueue::len)
    }

    /// Where new frames go.
    pub fn slots(&mut self) -> &mut Slots {
        &mut self.slots
    }

    /// The same, if no waiting frame is elsewhere, or half segmented.
    pub fn all_in_slots(&mut self) -> Option<&mut Slots> {
        (self.fair_len() == 0 && self.slots_segmenter.is_idle()).then_some(&mut self.slots)
    }

    pub fn fair_queue_is_idle(&self) -> bool {
        self.fair.as_ref().is_none_or(FairQueue::is_idle)
    }

    /// The next frame for a guest that has accepted `offloads`. With `managed`, CoDel may drop or
    /// mark frames of the fair queue.
    #[inline]
    pub fn front(&mut self, offloads: Offloads, managed: bool, now: Instant) -> Option<Front<'_>> {
        let (whole, segmenter) = match &mut self.fair {
            Some(fair) if fair.len() > 0 => (fair.front(managed, now)?, &mut self.fair_segmenter),
            _ => (self.slots.front()?, &mut self.slots_segmenter),
        };
        let frame = segmenter.part(whole, offloads);
        Some(Front { frame, segments_behind: segmenter.following() })
    }

    /// When that was read.
    #[inline]
    pub fn front_read_at(&mut self) -> Option<Instant> {
        self.fair.as_ref().and_then(FairQueue::front_arrival).or_else(|| self.slots.front_read_at())
    }

    /// Removes what `front` has returned.
    #[inline]
    pub fn pop_front(&mut self) {
        if let Some(fair) = &mut self.fair
            && fair.len() > 0
        {
            if self.fair_segmenter.advance() {
                fair.pop();
            }
        } else if self.slots_segmenter.advance() {
            self.slots.pop(1);
        }
    }

    pub fn drop_front(&mut self, reason: DropReason) {
        self.stats.queue.dropped(reason, 1);
        self.pop_front();
    }

    /// Whether a frame behind the front one is that short, without its header.
    pub fn has_frame_of_at_most(&self, bytes: usize) -> bool {
        let queued = self.fair.iter().flat_map(FairQueue::lens);
        self.slots.lens().chain(queued).any(|len| len <= HEADER_LEN + bytes)
    }

    /// Moves the frames in the slots to the fair queue, as a guest with `offloads` can take them.
    pub fn enqueue(&mut self, offloads: Offloads, now: Instant) -> Traffic {
        let mut moved = Traffic::default();
        while let Some(frame) = self.slots.front() {
            let fair = self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN));
            self.queued = true;
            let part = self.slots_segmenter.part(frame, offloads);
            moved += Traffic::frame(part.len(), 1);
            fair.push(part, now);
            if self.slots_segmenter.advance() {
                self.slots.pop(1);
            }
        }
        moved
    }

    /// Takes out all frames. One that is being segmented comes as the rest of its segments.
    pub fn take_all(&mut self, now: Instant) -> Vec<Vec<u8>> {
        self.count_changes();
        let mut frames = Vec::new();
        if let Some(fair) = &mut self.fair {
            while let Some(frame) = fair.front(false, now) {
                self.fair_segmenter.finish(frame, &mut frames);
                fair.pop();
            }
        }
        self.fair = None;
        while let Some(frame) = self.slots.front() {
            self.slots_segmenter.finish(frame, &mut frames);
            self.slots.pop(1);
        }
        frames
    }

    /// Adds a frame as if it had been read.
    pub fn push(&mut self, frame: &[u8], now: Instant) {
        if self.slots.is_full() {
            self.enqueue(Offloads::all(), now);
        }
        let frame = &frame[..frame.len().min(SLOT)];
        self.slots.push(now, |slot| {
            slot[..frame.len()].copy_from_slice(frame);
            frame.len()
        });
    }

    /// Whether the fair queue can take all that wait and `count` more, and drop none.
    pub fn has_room(&self, count: usize) -> bool {
        self.fair.as_ref().is_none_or(|fair| fair.has_room(self.slots.len() + count, SLOT))
    }

    pub fn discard(&mut self, reason: DropReason) {
        self.count_changes();
        self.stats.queue.dropped(reason, self.len());
        self.slots.clear();
        self.slots_segmenter.abandon();
        self.fair_segmenter.abandon();
        self.fair = None;
    }

    /// The fair queue counts `floods` from now on.
    pub fn report(&mut self, floods: &[Flood]) -> WaitingReport {
        let mut report = WaitingReport::default();
        if self.fair.is_some() || !floods.is_empty() {
            let fair = self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN));
            report.floods = fair.count(floods.iter().map(Flood::watch));
            report.overflowed = fair.take_overflowed();
            report.queued = std::mem::replace(&mut self.queued, fair.len() > 0);
        }
        report.added = self.count_changes();
        report.frames = self.len();
        report
    }

    pub fn free_fair_queue(&mut self) {
        self.fair.take_if(|fair| fair.len() == 0);
    }

    /// Counts the frames that segmenting has added, and those that the fair queue has dropped.
    /// Returns the former.
    fn count_changes(&mut self) -> usize {
        let added = self.slots_segmenter.take_added() + self.fair_segmenter.take_added();
        self.stats.queue.segmented(added);
        let losses = self.fair.as_mut().map(FairQueue::take_losses).unwrap_or_default();
        if losses != Losses::default() {
            self.stats.queue.dropped(DropReason::AqmOverflow, losses.overflowed);
            self.stats.queue.dropped(DropReason::AqmDelay, losses.delayed);
            self.stats.ecn_marks.add(losses.marked);
        }
        added
    }
}
