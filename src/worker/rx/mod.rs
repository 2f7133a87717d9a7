//! From the TAP to the guest: consume a batch, then run the queue-wake logic.
//!
//! ```text
//! source (the TAP) --> waiting (in order, or in the fair queue) --> guest (its ring)
//! ```
//!
//! The three only move frames. Every decision is the [`Gate`]'s.

mod guest;
mod meter;
mod slots;
mod source;
mod waiting;

use std::io;
use std::time::Instant;

pub use guest::Guest;
use meter::Meter;
use source::Source;
use waiting::Waiting;

use super::budget::{Turn, Work};
use super::plan::{Plan, RingId};
use super::shared::Status;
use crate::flow::{Batch, Gate, Grain, Health, Ledger, Purse, Rules, Wait};
use crate::offload::Coalescing;
use crate::ring::Ring;
use crate::stats::{DropReason, RxStats};
use crate::tap::{QueueIo, Shedding};

/// The most frames that one flush or evacuation reads, in case they keep coming.
const MAX_FLUSH: usize = 1 << 20;

/// The receive path of one pair. It outlives the guest's rings.
pub struct Rx<'s> {
    rules: Rules,
    gate: Gate,
    grain: Grain,
    purse: Purse,
    source: Source<'s>,
    waiting: Waiting<'s>,
    meter: Meter<'s>,
    stats: &'s RxStats,
    /// What the last turn ended on.
    wait: Wait,
    /// The ring that the gate knows, and between two plans its ledger.
    ring: Option<RingId>,
    ledger: Option<Ledger>,
}

impl<'s> Rx<'s> {
    pub fn new(pair: usize, rules: Rules, coalescing: Coalescing, stats: &'s RxStats) -> Self {
        Self {
            rules,
            gate: Gate::new(rules, Instant::now()),
            grain: Grain::default(),
            purse: Purse::new(None, Instant::now()),
            source: Source::new(pair, stats),
            waiting: Waiting::new(rules.batch(), coalescing, stats),
            meter: Meter::new(pair, stats),
            stats,
            wait: Wait::default(),
            ring: None,
            ledger: None,
        }
    }

    /// Moves batches until the gate grants no more, or TX is due its turn.
    pub fn poll(
        &mut self,
        tap: &mut QueueIo,
        mut guest: Option<&mut Guest<'_>>,
    ) -> io::Result<Turn> {
        let mut total = Work::default();
        while !total.exhausts_budget() {
            let now = Instant::now();
            self.waiting.tend(now);
            self.grain.tend(now);
            if let Some(progress) = guest.as_deref_mut().map(Guest::progress) {
                self.meter.note_progress(progress);
                self.gate.after_progress(progress, now);
            }
            self.gate.set_quota(self.purse.quota(now), now);
            let grant = self.gate.grant(now);
            self.meter.record(&self.gate, self.waiting.len(), now);
            let grant = match grant {
                Ok(grant) => grant,
                Err(wait) => return Ok(self.rest(wait, total, now)),
            };

            let intake = self.source.read(tap, grant, &mut self.waiting, guest.as_deref_mut())?;
            let offered = self.waiting.deliver(grant, guest.as_deref_mut(), now);
            let delivery = guest.as_deref_mut().map(Guest::publish).unwrap_or_default();

            let batch = Batch {
                read: intake.work.frames,
                drained: intake.drained,
                bulk: self.source.is_bulk() || self.waiting.mean_segments() > 1,
                delivered: delivery.frames,
                bytes: delivery.bytes,
                shortage: offered.shortage,
                waiting: self.waiting.len(),
            };
            self.purse.spend(delivery.frames, delivery.bytes, now);
            self.gate.after_batch(batch, now);
            self.grain.after_batch(batch, self.waiting.mean_segments(), now);
            total.add_batch(intake.work.max(offered.work));
        }
        self.stats.queue.held.set(self.waiting.len());
        self.wait = Wait { tap: self.gate.is_dry(), ..Wait::default() };
        Ok(Turn::Yielded)
    }

    fn rest(&mut self, wait: Wait, total: Work, now: Instant) -> Turn {
        self.grain.rest(now);
        let deadline = [wait.deadline, self.waiting.deadline(), self.grain.pause_ends()]
            .into_iter()
            .flatten()
            .min();
        self.wait = Wait { deadline, ..wait };
        total.into()
    }

    /// What ends the sleep after a turn.
    pub fn wait(&self) -> Wait {
        self.wait
    }

    pub fn tap_became_readable(&mut self) {
        self.gate.tap_became_readable();
    }

    /// Takes the RX ring of a new plan, if that has one. What the gate has learnt about a ring
    /// outlives a change of memory or of descriptors.
    pub fn attach<'a>(&mut self, plan: &Plan, ring: Option<(RingId, Ring<'a>)>) -> Option<Guest<'a>>
    where
        's: 'a,
    {
        let (now, id) = (Instant::now(), ring.as_ref().map(|(id, _)| *id));
        self.purse = Purse::new(plan.limits.to_guest.clone(), now);
        let same = std::mem::replace(&mut self.ring, id) == id;
        let kept = self.ledger.take().filter(|_| same);
        let Some((_, ring)) = ring else {
            if plan.discard_rx {
                self.gate.ring_disabled(now)
            } else {
                self.gate.ring_stopped(now)
            }
            return None;
        };
        let ledger = kept.unwrap_or_else(|| {
            self.gate.ring_started(ring.size().into(), now);
            Ledger::new(ring.size(), ring.taken_index())
        });
        Some(Guest::new(ring, plan.format, ledger, self.stats))
    }

    /// Lets go of the ring at the end of a plan.
    pub fn detach(&mut self, guest: Option<Guest<'_>>) {
        self.ledger = guest.map(Guest::into_ledger);
    }

    /// Reads the TAP until it is empty, or until a further frame might be dropped.
    pub fn evacuate(&mut self, tap: &mut QueueIo) -> io::Result<()> {
        let (now, mut drained, mut reads) = (Instant::now(), false, 0..MAX_FLUSH);
        while !drained && self.waiting.has_room(self.rules.batch()) && reads.next().is_some() {
            self.waiting.enqueue(None, now);
            drained = self.source.stage(tap, self.rules.batch(), self.waiting.slots())?.drained;
        }
        self.recount(now);
        Ok(())
    }

    /// Gives up the waiting frames, oldest first. They still count as held.
    pub fn unload(&mut self) -> Vec<Vec<u8>> {
        self.waiting.unload(Instant::now())
    }

    /// Takes such frames, when none waits.
    pub fn load(&mut self, frames: impl Iterator<Item = impl AsRef<[u8]>>) {
        let now = Instant::now();
        frames.for_each(|frame| self.waiting.load(frame.as_ref(), now));
        self.recount(now);
    }

    fn recount(&mut self, now: Instant) {
        self.gate.after_batch(Batch { waiting: self.waiting.len(), ..Batch::default() }, now);
        self.meter.record(&self.gate, self.waiting.len(), now);
    }

    /// Discards all frames, those in the TAP too, and starts afresh.
    pub fn flush(&mut self, tap: &mut QueueIo, reason: DropReason) -> io::Result<()> {
        let mut frames = 0;
        self.waiting.discard(reason);
        while frames < MAX_FLUSH {
            let intake = self.source.stage(tap, self.rules.batch(), self.waiting.slots())?;
            self.waiting.discard(reason);
            frames += if intake.drained { MAX_FLUSH } else { intake.work.frames };
        }
        (self.gate, self.ledger) = (Gate::new(self.rules, Instant::now()), None);
        self.grain = Grain::default();
        self.meter.record(&self.gate, 0, Instant::now());
        Ok(())
    }

    /// How the guest is doing, and what the kernel should therefore do, if that is no longer what
    /// is `known`.
    pub fn news(&self, known: &Status, guest: Option<&mut Guest<'_>>) -> Option<Status> {
        let (health, floods) = (self.gate.health(), self.waiting.thinning());
        let wants_segments = self.grain.pause_ends().is_some();
        let same_state = (health, wants_segments) == (known.health, known.wants_segments);
        let shedding = match (health, &known.shedding) {
            (Health::Stalled, _) => Some(Shedding::LongerThan(guest.map_or(0, Guest::room))),
            _ if floods.is_empty() => None,
            (_, Some(same)) if same_state && same.floods() == floods => return None,
            _ => Some(Shedding::Floods(floods.into())),
        };
        Some(Status { health, shedding, wants_segments }).filter(|status| status != known)
    }
}

#[cfg(test)]
mod tests;
