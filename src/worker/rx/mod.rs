//! From the TAP to the guest: decide, move a batch, and report it. `event_loop` calls [`Rx::poll`].
//!
//! ```text
//!          intake                                              delivery
//! the TAP --------> waiting (in order, or in the fair queue) ----------> guest (its ring)
//! ```
//!
//! Invariant: these modules only move frames, and count each one that is dropped. Every decision is
//! the [`Policy`]'s.

mod delay;
mod delivery;
mod guest;
mod intake;
mod metrics;
mod slots;
#[cfg(test)]
mod tests;
mod waiting;

use std::io;
use std::time::{Duration, Instant};

use delay::{DelayMeter, Look};
pub use guest::Guest;
use guest::RingStatus;
use intake::Reader;
use metrics::Metrics;
use waiting::Waiting;

use super::pair_config::{PairConfig, RingId};
use super::shared::Status;
use super::turn::{TURN, Turn};
use crate::packet::Offloads;
use crate::rate_limit::{TokenCache, Traffic};
use crate::ring::{Closed, Ring};
use crate::rx_policy::{BatchOutcome, Budget, Health, Kick, NewRing, Policy, Rules, Surplus, Time};
use crate::stats::{DropReason, RxStats};
use crate::take_over::SavedPolicy;
use crate::tap::EarlyDrop;
use crate::tap_io::QueueIo;

/// The longest that one flush or drain reads, in case frames keep coming. The longest ring of a TAP
/// takes a small part of that.
const MAX_FLUSH: Duration = Duration::from_millis(500);
/// A timer's slack and a turn of TX take less than this. A worker that is later has lost its CPU.
const PUNCTUAL: Duration = Duration::from_millis(5);

/// What ends the sleep after a turn: the first of these to come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sleep {
    pub tap: bool,
    pub kick: Option<Kick>,
    pub deadline: Option<Instant>,
}

impl Sleep {
    /// Whether RX waits for nothing but a new frame.
    pub fn is_idle(self) -> bool {
        self.tap && self.kick.is_none() && self.deadline.is_none()
    }
}

/// The receive path of one pair. It outlives the guest's rings.
pub struct Rx<'s> {
    policy: Policy,
    tokens: TokenCache,
    reader: Reader<'s>,
    waiting: Waiting<'s>,
    metrics: Metrics<'s>,
    delays: DelayMeter<'s>,
    stats: &'s RxStats,
    /// [`Time::START`] on the policy's clock.
    epoch: Instant,
    /// The end of the last pause. A front end can cause any number, so none makes the worker late.
    resumed_at: Time,
    /// The RX ring that the policy knows. After a take-over its id is not known.
    ring_id: Option<RingId>,
    status: Status,
    /// The control thread has yet to be told of `status`.
    status_changed: bool,
}

/// A frame's path.
impl<'s> Rx<'s> {
    pub fn new(pair: usize, rules: Rules, stats: &'s RxStats) -> Self {
        Self {
            policy: Policy::new(rules),
            tokens: TokenCache::default(),
            reader: Reader::new(pair, stats),
            waiting: Waiting::new(rules.batch, stats),
            metrics: Metrics::new(pair, stats),
            delays: DelayMeter::new(&stats.delay),
            stats,
            epoch: Instant::now(),
            resumed_at: Time::START,
            ring_id: None,
            status: Status::default(),
            status_changed: false,
        }
    }

    /// Moves batches until the policy gives no budget, or TX is due its turn.
    pub fn poll(
        &mut self,
        mut now: Instant,
        tap: &mut QueueIo,
        mut guest: Option<&mut Guest<'_>>,
    ) -> io::Result<Turn> {
        let _translations = guest.as_deref_mut().and_then(|guest| guest.ring_mut().begin_turn());
        let mut handled = Traffic::default();
        while let Some(budget) = self.decide(now, guest.as_deref_mut())
            && !handled.reaches(TURN)
        {
            handled += self.move_batch(now, budget, tap, guest.as_deref_mut())?;
            // With no frame left, no deadline begins.
            if self.policy.has_frames() {
                now = Instant::now();
            }
        }
        self.end_turn(guest);
        Ok(Turn::after(handled))
    }

    /// Tells the policy what has happened since the last batch, and asks it about the next.
    fn decide(&mut self, instant: Instant, guest: Option<&mut Guest<'_>>) -> Option<Budget> {
        let now = self.time(instant);
        if let Some(deadline) = self.policy.deadline() {
            let due = deadline.max(self.resumed_at) + PUNCTUAL;
            if now > due {
                self.policy.on_worker_late(now - due);
            }
        }
        match guest.as_deref().map(Guest::ring_status) {
            Some(RingStatus::Running(view)) => {
                let progress = self.policy.on_ring_seen(now, view);
                self.metrics.on_progress(progress);
                let look = Look {
                    in_flight: progress.in_flight,
                    was_awaited: self.policy.awaits_guest(),
                    is_telling: self.waiting.len() > 0
                        || guest.is_some_and(|guest| guest.ring().has_event_idx()),
                };
                self.delays.on_look(instant, look);
            }
            Some(RingStatus::Blocked) => self.policy.on_ring_blocked(),
            Some(RingStatus::OutOfService) => self.policy.on_ring_stopped(),
            None => {}
        }
        let quota = self.tokens.quota(instant).map_err(|due| self.time(due));
        let budget = self.policy.decide(now, quota);
        self.metrics.record(now, self.policy.gauges(), self.waiting.len());
        budget
    }

    /// Returns the frames that it has handled, and at least one, so that every turn ends.
    fn move_batch(
        &mut self,
        now: Instant,
        budget: Budget,
        tap: &mut QueueIo,
        mut guest: Option<&mut Guest<'_>>,
    ) -> io::Result<Traffic> {
        let read =
            self.reader.read(now, tap, budget, self.waiting.slots(), guest.as_deref_mut())?;
        let in_ring = &mut self.delays.in_ring;
        in_ring.push(now, guest.as_deref().map_or(0, |guest| guest.unpublished().frames));
        let offered =
            delivery::deliver(&mut self.waiting, guest.as_deref_mut(), in_ring, budget, now);
        let published = guest.map(Guest::publish);
        let delivered = published.as_ref().map(|batch| batch.traffic).unwrap_or_default();
        self.tokens.spend(delivered, now);
        let outcome = BatchOutcome {
            read: read.traffic,
            tap_empty: read.tap_empty,
            delivered,
            buffers: published.as_ref().map_or(&[], |batch| batch.buffers.as_slice()),
            head_moved: offered.head_moved,
            shortage: offered.shortage,
            waiting: self.waiting.report(self.policy.floods()),
        };
        self.policy.on_batch(self.time(now), &outcome);
        Ok(read.traffic.max(offered.handled).max(Traffic::frame(0, 1)))
    }

    /// Applies the part of the last decision that concerns no batch.
    fn end_turn(&mut self, guest: Option<&mut Guest<'_>>) {
        if !self.policy.keeps_fair_queue() {
            self.waiting.free_fair_queue();
        }
        let health = self.policy.health();
        let early_drop = if health == Health::Stalled {
            Some(EarlyDrop::LongerThan(guest.map_or(0, Guest::room)))
        } else {
            self.status.early_drop_for(self.policy.floods())
        };
        let gso = self.policy.gso(self.tokens.bits_per_second());
        let status = Status { health, early_drop, gso };
        if status != self.status {
            self.status = status;
            self.status_changed = true;
        }
    }

    pub fn sleep(&self) -> Sleep {
        let wait = self.policy.wait();
        let deadline = wait.deadline.map(|deadline| self.epoch + (deadline - Time::START));
        Sleep { tap: wait.tap, kick: wait.kick, deadline }
    }

    pub fn tap_became_readable(&mut self) {
        self.policy.on_tap_readable();
    }

    /// The guest's health and the settings for the TAP, if they have changed since the last call.
    pub fn take_status(&mut self) -> Option<Status> {
        std::mem::take(&mut self.status_changed).then(|| self.status.clone())
    }

    fn time(&self, instant: Instant) -> Time {
        Time::START + (instant - self.epoch)
    }
}

/// What happens while the worker is paused, and as it resumes.
impl<'s> Rx<'s> {
    /// Where batches of frames are read to.
    pub fn slot_memory(&mut self) -> &mut [u8] {
        self.waiting.slots().memory()
    }

    pub fn set_rules(&mut self, rules: Rules) {
        if rules != self.policy.rules() {
            self.policy.on_rules_changed(rules);
        }
    }

    /// Takes a new configuration, and its RX ring if that has opened. What the policy has learnt
    /// about a ring outlives a change of memory or of descriptors.
    pub fn attach<'a>(
        &mut self,
        now: Instant,
        config: &PairConfig,
        ring: Result<(RingId, Ring<'a>), Closed>,
    ) -> Option<Guest<'a>>
    where
        's: 'a,
    {
        self.resumed_at = self.time(now);
        self.policy.on_resumed();
        self.tokens = TokenCache::new(&config.limits.to_guest, now);
        self.reader.set_tenant(config.tenant.clone());
        match ring {
            Ok((id, ring)) => {
                let is_other = self.ring_id.replace(id).is_some_and(|known| known != id);
                if is_other || !self.policy.gauges().has_ring {
                    self.delays.on_new_ring();
                    self.policy.on_ring_started(NewRing {
                        size: ring.size(),
                        event_idx: ring.has_event_idx(),
                        next_avail: ring.next_avail(),
                        unused: ring.is_unused(),
                    });
                }
                return Some(Guest::new(ring, config.format, self.stats));
            }
            Err(Closed::Pending) => self.policy.on_ring_blocked(),
            Err(Closed::Stopped) if config.discard_rx => self.policy.on_ring_disabled(),
            Err(Closed::Stopped) => self.policy.on_ring_stopped(),
        }
        None
    }

    /// Reads the TAP until it is empty, or until a further frame might be dropped.
    pub fn drain(&mut self, tap: &mut QueueIo) -> io::Result<()> {
        let (start, batch) = (Instant::now(), self.policy.rules().batch);
        while self.waiting.has_room(batch) {
            self.waiting.enqueue(Offloads::all(), start);
            let read = self.reader.read_into_slots(start, tap, batch, self.waiting.slots())?;
            if read.tap_empty || start.elapsed() >= MAX_FLUSH {
                break;
            }
        }
        self.report_waiting(start);
        Ok(())
    }

    /// Discards all frames, those in the TAP too, and starts afresh.
    pub fn flush(&mut self, tap: &mut QueueIo, reason: DropReason) -> io::Result<()> {
        let (start, rules) = (Instant::now(), self.policy.rules());
        self.waiting.discard(reason);
        loop {
            let read =
                self.reader.read_into_slots(start, tap, rules.batch, self.waiting.slots())?;
            self.waiting.discard(reason);
            if read.tap_empty || start.elapsed() >= MAX_FLUSH {
                break;
            }
        }
        self.policy = Policy::new(rules);
        self.report_waiting(start);
        self.end_turn(None);
        Ok(())
    }

    /// Gives up the waiting frames, oldest first. They still count as held.
    pub fn take_snapshot(&mut self, now: Instant) -> (Vec<Vec<u8>>, SavedPolicy) {
        (self.waiting.take_all(now), self.policy.save(self.time(now)))
    }

    /// Takes such frames, when none waits. For the policy, no time has passed since `take_snapshot`.
    pub fn restore_snapshot(
        &mut self,
        now: Instant,
        frames: impl Iterator<Item = impl AsRef<[u8]>>,
        saved: &SavedPolicy,
    ) {
        self.policy = Policy::restore(saved, self.policy.rules(), self.time(now));
        self.ring_id = None;
        self.metrics.resume(self.time(now), self.policy.gauges());
        self.put_back(now, frames);
        self.report_waiting(now);
    }

    fn put_back(&mut self, now: Instant, frames: impl Iterator<Item = impl AsRef<[u8]>>) {
        for frame in frames {
            self.waiting.push(frame.as_ref(), now);
        }
        if self.policy.surplus() == Surplus::Queue {
            self.waiting.enqueue(Offloads::all(), now);
        }
    }

    fn report_waiting(&mut self, instant: Instant) {
        let now = self.time(instant);
        self.policy.on_waiting_changed(now, &self.waiting.report(self.policy.floods()));
        self.metrics.record(now, self.policy.gauges(), self.waiting.len());
    }
}
