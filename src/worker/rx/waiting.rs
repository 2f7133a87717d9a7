//! The frames that have been read and not yet delivered.
//!
//! They move one way: from the slots in which they were read, through the fair queue if the gate
//! says so, to the guest. Those in the fair queue are always the older ones. With coalescing, a
//! frame that the guest cannot take whole is cut up as it leaves the slots, so the limit and the
//! fair queue count what the guest gets.

use std::time::Instant;

use super::guest::{Guest, Offer};
use super::slots::{SLOT, Slots};
use crate::flow::{FairQueue, Grant, Losses, Shortage, Surplus, Thinning};
use crate::offload::{Coalescing, Splitter};
use crate::stats::{DropReason, RxStats};
use crate::tap::{HEADER_LEN, Offloads};
use crate::worker::budget::Work;

/// What came of offering frames to the guest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offered {
    /// The frames that it got, or can never take.
    pub work: Work,
    /// The next one lacks buffers.
    pub shortage: Option<Shortage>,
}

pub struct Waiting<'s> {
    slots: Slots,
    /// It exists only during a backlog, and shortly after.
    fair: Option<FairQueue>,
    coalescing: Coalescing,
    /// For the first frame in the slots, and for one that was queued with no guest in sight.
    slots_splitter: Splitter,
    fair_splitter: Splitter,
    stats: &'s RxStats,
}

impl<'s> Waiting<'s> {
    pub fn new(batch: usize, coalescing: Coalescing, stats: &'s RxStats) -> Self {
        let (slots_splitter, fair_splitter) = Default::default();
        Self {
            slots: Slots::new(batch),
            fair: None,
            coalescing,
            slots_splitter,
            fair_splitter,
            stats,
        }
    }

    /// A large frame counts as one until it is being cut.
    pub fn len(&self) -> usize {
        let segments = self.slots_splitter.following() + self.fair_splitter.following();
        self.slots.len() + self.queued() + segments
    }

    /// How many frames for the guest a frame from the TAP has lately been.
    pub fn mean_segments(&self) -> usize {
        self.slots_splitter.mean_segments()
    }

    /// The offloads that frames may keep. Without coalescing or a guest, they stay as they are.
    pub fn offloads_for(&self, guest: Option<&Guest<'_>>) -> Offloads {
        guest.filter(|_| self.coalescing.is_on()).map_or(Offloads::all(), Guest::offloads)
    }

    fn queued(&self) -> usize {
        self.fair.as_ref().map_or(0, FairQueue::len)
    }

    /// Where new frames go.
    pub fn slots(&mut self) -> &mut Slots {
        &mut self.slots
    }

    /// Gives the guest what `grant` allows, and does with the rest what it says.
    pub fn deliver(
        &mut self,
        grant: Grant,
        mut guest: Option<&mut Guest<'_>>,
        now: Instant,
    ) -> Offered {
        let mut queued = Work::default();
        if grant.surplus == Surplus::Queue && self.fair.as_ref().is_some_and(|fair| !fair.is_idle())
        {
            queued += self.enqueue(guest.as_deref(), now);
        }
        let mut offered =
            guest.as_mut().map(|guest| self.offer(grant, guest, now)).unwrap_or_default();
        match grant.surplus {
            Surplus::Hold => {}
            Surplus::Queue => queued += self.enqueue(guest.as_deref(), now),
            Surplus::Discard(reason) => self.discard(reason),
        }
        offered.work = offered.work.max(queued);
        self.count_changes();
        offered
    }

    fn offer(&mut self, grant: Grant, guest: &mut Guest<'_>, now: Instant) -> Offered {
        let (mut offered, mut skip_misfits) = (Offered::default(), grant.skip_misfits);
        let offloads = self.offloads_for(Some(guest));
        guest.prefetch(grant.delivery.min(self.len() * self.mean_segments()));
        while offered.work.frames < grant.delivery && guest.unpublished_bytes() < grant.bytes {
            let fair = self.fair.as_mut().filter(|fair| fair.len() > 0);
            let from_queue = fair.is_some();
            let (front, splitter) = match fair {
                Some(fair) => {
                    (fair.front(grant.surplus == Surplus::Queue, now), &mut self.fair_splitter)
                }
                None => (self.slots.front(), &mut self.slots_splitter),
            };
            let Some(frame) = front.map(|frame| splitter.part(frame, offloads)) else { break };
            match (guest.offer(frame), grant.surplus) {
                (Offer::Gone, _) => skip_misfits = false,
                (Offer::NoRoom, Surplus::Discard(reason)) => self.stats.queue.dropped(reason, 1),
                (Offer::NoRoom, _) if skip_misfits => {
                    self.stats.queue.dropped(DropReason::TooBig, 1)
                }
                (Offer::NoRoom, _) => {
                    offered.shortage = Some(self.shortage(guest.room()));
                    break;
                }
            }
            offered.work.add_frame(frame.len());
            match &mut self.fair {
                _ if !splitter.advance() => {}
                Some(fair) if from_queue => fair.pop(),
                _ => self.slots.pop(),
            }
        }
        offered
    }

    /// The first frame is longer than `room`. In the fair queue, any other might be next.
    fn shortage(&self, room: usize) -> Shortage {
        match room {
            0 => Shortage::NoBuffer,
            _ if self.queued() > 1 || self.slots.lens().any(|len| len <= HEADER_LEN + room) => {
                Shortage::InTheWay
            }
            _ => Shortage::TooFew,
        }
    }

    /// Moves the frames in the slots to the fair queue, as `guest` can take them.
    pub fn enqueue(&mut self, guest: Option<&Guest<'_>>, now: Instant) -> Work {
        let (offloads, mut work) = (self.offloads_for(guest), Work::default());
        while let Some(frame) = self.slots.front() {
            let fair = self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN, now));
            let part = self.slots_splitter.part(frame, offloads);
            work.add_frame(part.len());
            fair.push(part, now);
            if self.slots_splitter.advance() {
                self.slots.pop();
            }
        }
        work
    }

    /// Takes out all frames. One that is being cut comes as the rest of its segments.
    pub fn unload(&mut self, now: Instant) -> Vec<Vec<u8>> {
        self.count_changes();
        let mut frames = Vec::new();
        if let Some(fair) = &mut self.fair {
            while let Some(frame) = fair.front(false, now) {
                self.fair_splitter.finish(frame, &mut frames);
                fair.pop();
            }
        }
        while let Some(frame) = self.slots.front() {
            self.slots_splitter.finish(frame, &mut frames);
            self.slots.pop();
        }
        frames
    }

    /// Adds a frame as if it had been read.
    pub fn load(&mut self, frame: &[u8], now: Instant) {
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
        self.slots_splitter.abandon();
        self.fair_splitter.abandon();
        self.fair = None;
    }

    /// Lets the fair queue review its floods, and frees it when it is no longer needed.
    pub fn tend(&mut self, now: Instant) {
        if let Some(needed) = self.fair.as_mut().map(|fair| fair.tend(now)) {
            self.count_changes();
            self.fair.take_if(|_| !needed);
        }
    }

    /// When `tend` has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.fair.as_ref()?.deadline()
    }

    pub fn thinning(&self) -> &[Thinning] {
        self.fair.as_ref().map_or(&[], FairQueue::thinning)
    }

    /// Counts the frames that cutting has added, and those that the fair queue has dropped.
    fn count_changes(&mut self) {
        let added = self.slots_splitter.take_added() + self.fair_splitter.take_added();
        self.stats.queue.cut_into_more(added);
        let losses = self.fair.as_mut().map(FairQueue::take_losses).unwrap_or_default();
        if losses != Losses::default() {
            self.stats.queue.dropped(DropReason::AqmOverflow, losses.overflowed);
            self.stats.queue.dropped(DropReason::AqmDelay, losses.delayed);
            self.stats.ecn_marks.add(losses.marked);
        }
    }
}
