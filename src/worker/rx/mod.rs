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

use super::Format;
use super::budget::{Turn, Work};
use crate::flow::{Batch, Gate, Health, Ledger, Rules, Wait};
use crate::ring::Ring;
use crate::stats::{DropReason, RxStats};
use crate::tap::QueueIo;

/// The most frames that one flush discards, in case they keep coming.
const MAX_FLUSH: usize = 1 << 20;

/// The receive path of one pair. It outlives the guest's rings.
pub struct Rx<'s> {
    rules: Rules,
    gate: Gate,
    source: Source<'s>,
    waiting: Waiting<'s>,
    meter: Meter<'s>,
    stats: &'s RxStats,
    /// What the last turn ended on.
    wait: Wait,
}

impl<'s> Rx<'s> {
    pub fn new(pair: usize, rules: Rules, stats: &'s RxStats) -> Self {
        Self {
            rules,
            gate: Gate::new(rules, Instant::now()),
            source: Source::new(pair, stats),
            waiting: Waiting::new(rules.batch(), stats),
            meter: Meter::new(pair, stats),
            stats,
            wait: Wait::default(),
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
            if let Some(guest) = &mut guest {
                self.gate.after_progress(guest.progress(), now);
            }
            let grant = self.gate.grant(now);
            self.meter.record(&self.gate, self.waiting.len(), now);
            let grant = match grant {
                Ok(grant) => grant,
                Err(wait) => return Ok(self.rest(wait, total)),
            };

            let intake = self.source.read(tap, grant, &mut self.waiting, guest.as_deref_mut())?;
            let offered = self.waiting.deliver(grant, guest.as_deref_mut(), now);
            let delivery = guest.as_deref_mut().map(Guest::publish).unwrap_or_default();

            let batch = Batch {
                drained: intake.drained,
                bulk: self.source.is_bulk(),
                delivered: delivery.frames,
                shortage: offered.shortage,
                waiting: self.waiting.len(),
            };
            self.gate.after_batch(batch, now);
            total.add_batch(intake.work.max(offered.work));
        }
        self.stats.queue.held.set(self.waiting.len());
        self.wait = Wait { tap: self.gate.is_dry(), ..Wait::default() };
        Ok(Turn::Yielded)
    }

    fn rest(&mut self, wait: Wait, total: Work) -> Turn {
        self.wait = wait;
        total.into()
    }

    /// What ends the sleep after a turn.
    pub fn wait(&self) -> Wait {
        self.wait
    }

    pub fn tap_became_readable(&mut self) {
        self.gate.tap_became_readable();
    }

    /// Takes the ring of a new plan, if that has one.
    pub fn attach<'a>(&mut self, ring: Option<Ring<'a>>, format: Format) -> Option<Guest<'a>>
    where
        's: 'a,
    {
        let now = Instant::now();
        let Some(ring) = ring else {
            self.gate.ring_stopped(now);
            return None;
        };
        self.gate.ring_started(ring.size().into(), now);
        let ledger = Ledger::new(ring.size(), ring.taken_index());
        Some(Guest::new(ring, format, ledger, self.stats))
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
        self.gate = Gate::new(self.rules, Instant::now());
        self.meter.record(&self.gate, 0, Instant::now());
        Ok(())
    }

    pub fn is_stalled(&self) -> bool {
        self.gate.health() == Health::Stalled
    }
}
