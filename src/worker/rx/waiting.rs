//! The frames that have been read and not yet delivered.
//!
//! They move one way: from the slots in which they were read, through the fair queue if the gate
//! says so, to the guest. Those in the fair queue are always the older ones.

use std::time::Instant;

use super::guest::{Guest, Offer};
use super::slots::{SLOT, Slots};
use crate::flow::{FairQueue, Grant, Losses, Shortage, Surplus, Thinning};
use crate::stats::{DropReason, RxStats};
use crate::tap::HEADER_LEN;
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
    stats: &'s RxStats,
}

impl<'s> Waiting<'s> {
    pub fn new(batch: usize, stats: &'s RxStats) -> Self {
        Self { slots: Slots::new(batch), fair: None, stats }
    }

    pub fn len(&self) -> usize {
        self.slots.len() + self.queued()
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
        guest: Option<&mut Guest<'_>>,
        now: Instant,
    ) -> Offered {
        if grant.surplus == Surplus::Queue && self.fair.as_ref().is_some_and(|fair| !fair.is_idle())
        {
            self.enqueue(now);
        }
        let offered = guest.map(|guest| self.offer(grant, guest, now)).unwrap_or_default();
        match grant.surplus {
            Surplus::Hold => {}
            Surplus::Queue => self.enqueue(now),
            Surplus::Discard(reason) => self.discard(reason),
        }
        self.count_losses();
        offered
    }

    fn offer(&mut self, grant: Grant, guest: &mut Guest<'_>, now: Instant) -> Offered {
        let (mut offered, count) = (Offered::default(), grant.delivery.min(self.len()));
        let mut skip_misfits = grant.skip_misfits;
        guest.prefetch(count);
        while offered.work.frames < count {
            let fair = self.fair.as_mut().filter(|fair| fair.len() > 0);
            let from_queue = fair.is_some();
            let front = match fair {
                Some(fair) => fair.front(grant.surplus == Surplus::Queue, now),
                None => self.slots.front(),
            };
            let Some(frame) = front else { break };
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

    /// Moves the frames in the slots to the fair queue.
    pub fn enqueue(&mut self, now: Instant) {
        self.slots.drain(|frame| {
            self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN, now)).push(frame, now);
        });
    }

    /// Whether the fair queue can take all that wait and `count` more, and drop none.
    pub fn has_room(&self, count: usize) -> bool {
        self.fair.as_ref().is_none_or(|fair| fair.has_room(self.slots.len() + count, SLOT))
    }

    pub fn discard(&mut self, reason: DropReason) {
        self.count_losses();
        self.stats.queue.dropped(reason, self.len());
        self.slots.drain(|_| {});
        self.fair = None;
    }

    /// Lets the fair queue review its floods, and frees it when it is no longer needed.
    pub fn tend(&mut self, now: Instant) {
        if let Some(needed) = self.fair.as_mut().map(|fair| fair.tend(now)) {
            self.count_losses();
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

    fn count_losses(&mut self) {
        let losses = self.fair.as_mut().map(FairQueue::take_losses).unwrap_or_default();
        if losses != Losses::default() {
            self.stats.queue.dropped(DropReason::AqmOverflow, losses.overflowed);
            self.stats.queue.dropped(DropReason::AqmDelay, losses.delayed);
            self.stats.ecn_marks.add(losses.marked);
        }
    }
}
