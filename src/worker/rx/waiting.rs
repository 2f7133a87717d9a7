//! The frames that have been read and not yet delivered.
//!
//! They move one way: from the slots in which they were read, through the fair queue if the gate
//! says so, to the guest. Those in the fair queue are always the older ones.

use std::time::Instant;

use super::guest::{Guest, Offer};
use super::slots::Slots;
use crate::flow::{FairQueue, Grant, Losses, Shortage, Surplus};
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
    /// There is none before the first backlog.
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
        // While the fair queue is empty, new frames pass it by.
        if grant.surplus == Surplus::Queue && self.queued() > 0 {
            self.enqueue(now);
        }
        let offered = guest.map(|guest| self.offer(grant, guest, now)).unwrap_or_default();
        match grant.surplus {
            Surplus::Hold => {}
            Surplus::Queue => self.enqueue(now),
            Surplus::Discard => self.discard(DropReason::Stalled),
        }
        self.count_losses();
        offered
    }

    fn offer(&mut self, grant: Grant, guest: &mut Guest<'_>, now: Instant) -> Offered {
        let (mut offered, count) = (Offered::default(), grant.delivery.min(self.len()));
        guest.prefetch(count);
        while offered.work.frames < count {
            let fair = self.fair.as_mut().filter(|fair| fair.len() > 0);
            let from_queue = fair.is_some();
            let front = match fair {
                Some(fair) => fair.front(now),
                None => self.slots.front(),
            };
            let Some(frame) = front else { break };
            if let Offer::NoRoom(shortage) = guest.offer(frame) {
                offered.shortage = Some(shortage);
                break;
            }
            offered.work.add_frame(frame.len());
            match &mut self.fair {
                Some(fair) if from_queue => fair.pop(),
                _ => self.slots.pop(),
            }
        }
        offered
    }

    fn enqueue(&mut self, now: Instant) {
        self.slots.drain(|frame| {
            self.fair.get_or_insert_with(|| FairQueue::new(HEADER_LEN)).push(frame, now);
        });
    }

    pub fn discard(&mut self, reason: DropReason) {
        self.count_losses();
        self.stats.queue.dropped(reason, self.len());
        self.slots.drain(|_| {});
        self.fair = None;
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
