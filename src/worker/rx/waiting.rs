//! The frames that have been read and not yet delivered.
//!
//! They move one way: from the slots in which they were read, through the fair queue if the policy
//! says so, to the guest. Those in the fair queue are always the older ones. A frame that the guest
//! cannot take whole is segmented as it leaves the slots, so the limit and the fair queue count
//! what the guest gets.

use std::time::Instant;

use super::guest::{Guest, OfferResult};
use super::slots::{SLOT, Slots};
use crate::aqm::{FairQueue, Losses};
use crate::offload::Segmenter;
use crate::packet::{HEADER_LEN, Offloads};
use crate::rx_policy::{BatchOutcome, Budget, Flood, OversizeRule, Shortage, Surplus};
use crate::stats::{DropReason, RxStats};
use crate::worker::turn::Work;

/// What came of offering frames to the guest.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeliveryOutcome {
    /// The frames that it got, or can never take.
    pub work: Work,
    pub head_moved: bool,
    /// The next one lacks buffers.
    pub shortage: Option<Shortage>,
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
        let (slots_segmenter, fair_segmenter) = Default::default();
        Self {
            slots: Slots::new(batch),
            fair: None,
            queued: false,
            slots_segmenter,
            fair_segmenter,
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

    /// Gives the guest what `budget` allows, and does with the rest what it says.
    pub fn deliver(
        &mut self,
        budget: Budget,
        mut guest: Option<&mut Guest<'_>>,
        now: Instant,
    ) -> DeliveryOutcome {
        let mut queued = Work::default();
        if budget.surplus == Surplus::Queue
            && self.fair.as_ref().is_some_and(|fair| !fair.is_idle())
        {
            queued += self.enqueue(guest.as_deref(), now);
        }
        let mut offered =
            guest.as_mut().map(|guest| self.offer(budget, guest, now)).unwrap_or_default();
        match budget.surplus {
            Surplus::Hold => {}
            Surplus::Queue => queued += self.enqueue(guest.as_deref(), now),
            Surplus::Discard(reason) => self.discard(reason),
        }
        offered.work = offered.work.max(queued);
        offered
    }

    fn offer(&mut self, budget: Budget, guest: &mut Guest<'_>, now: Instant) -> DeliveryOutcome {
        let (mut offered, offloads) = (DeliveryOutcome::default(), guest.offloads());
        if self.fair_len() == 0 && self.slots_segmenter.is_idle() {
            offered.work = guest.offer_singles(&mut self.slots, budget).into();
            offered.head_moved = offered.work.frames > 0;
        }
        guest.prefetch((budget.frames - offered.work.frames).min(self.len()));
        while offered.work.frames < budget.frames && !guest.unpublished().reaches(budget.quota) {
            let fair = self.fair.as_mut().filter(|fair| fair.len() > 0);
            let from_queue = fair.is_some();
            let (front, segmenter) = match fair {
                Some(fair) => {
                    (fair.front(budget.surplus == Surplus::Queue, now), &mut self.fair_segmenter)
                }
                None => (self.slots.front(), &mut self.slots_segmenter),
            };
            let Some(frame) = front.map(|frame| segmenter.part(frame, offloads)) else { break };
            let len = frame.len();
            if let following @ 1.. = segmenter.following() {
                guest.prefetch((1 + following).min(budget.frames - offered.work.frames));
            }
            match (guest.offer(frame), budget.surplus) {
                (OfferResult::Done, _) => {}
                (OfferResult::NoRoom, Surplus::Discard(reason)) => {
                    self.stats.queue.dropped(reason, 1)
                }
                (OfferResult::NoRoom, _) => {
                    offered.shortage = self.shortage(budget.oversize, guest);
                    if offered.shortage.is_some() {
                        break;
                    }
                    self.stats.queue.dropped(DropReason::TooBig, 1);
                }
            }
            offered.work.add_frame(len);
            offered.head_moved = true;
            match self.fair.as_mut().filter(|_| from_queue) {
                Some(fair) if self.fair_segmenter.advance() => fair.pop(),
                None if self.slots_segmenter.advance() => self.slots.pop(1),
                Some(_) | None => {}
            }
        }
        offered
    }

    /// The first frame does not fit. Returns nothing if `rule` has it dropped.
    fn shortage(&self, rule: OversizeRule, guest: &mut Guest<'_>) -> Option<Shortage> {
        let rule = if guest.unpublished().frames == 0 { rule } else { OversizeRule::Keep };
        let mut lens = self.slots.lens().chain(self.fair.iter().flat_map(FairQueue::lens));
        match (guest.room(), rule) {
            (0, _) => Some(Shortage::NoBuffer),
            (_, OversizeRule::Drop) => None,
            (room, OversizeRule::DropIfInTheWay) if lens.any(|len| len <= HEADER_LEN + room) => {
                None
            }
            _ => Some(Shortage::TooFew(rule)),
        }
    }

    /// Moves the frames in the slots to the fair queue, as `guest` can take them.
    pub fn enqueue(&mut self, guest: Option<&Guest<'_>>, now: Instant) -> Work {
        let (offloads, mut work) =
            (guest.map_or(Offloads::all(), Guest::offloads), Work::default());
        while let Some(frame) = self.slots.front() {
            let fair = self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN));
            self.queued = true;
            let part = self.slots_segmenter.part(frame, offloads);
            work.add_frame(part.len());
            fair.push(part, now);
            if self.slots_segmenter.advance() {
                self.slots.pop(1);
            }
        }
        work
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
            self.enqueue(None, now);
        }
        let frame = &frame[..frame.len().min(SLOT)];
        self.slots.push(|slot| {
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

    /// Its part of the outcome of a batch.
    pub fn report(&mut self, floods: &[Flood]) -> BatchOutcome {
        let mut batch = BatchOutcome::default();
        if self.fair.is_some() || !floods.is_empty() {
            let fair = self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN));
            (batch.floods, batch.overflowed) =
                (fair.count(floods.iter().map(Flood::watch)), fair.take_overflowed());
            batch.queued = std::mem::replace(&mut self.queued, fair.len() > 0);
        }
        BatchOutcome { added: self.count_changes(), waiting: self.len(), ..batch }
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
