//! The receive policy: the one place that decides when frames move towards the guest.
//!
//! ```text
//!          intake                      delivery
//!   TAP ------------> waiting frames ------------> the guest's ring
//! ```
//!
//! Delivery stops for a [`StopReason`]. Intake then stops once the waiting frames have no more
//! room, which leaves the rest in the TAP, where the kernel's backpressure sees them.
//!
//! `worker::rx` calls [`Policy::decide`] before each batch and [`Policy::complete`] after it.
//!
//! Invariant: the policy does no I/O and reads no clock. It is told how much time has passed, and
//! charges that to the reason for which it last stopped. So its state means the same in another
//! process, and is a stored format.
//!
//! A guest may post a buffer just as the worker goes to sleep on a decision. That race is not the
//! policy's: `Notifications::request_kick` settles it.

mod batch_size;
mod bounds;
mod dql;
mod drain_rate;
mod early_drop;
mod gso_fallback;
mod hold_down;
mod in_flight;
mod oversize;
mod poll_timer;
mod types;
mod watchdog;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::hold_down::HOLD_DOWN;
use self::{batch_size::BatchSize, dql::Dql, drain_rate::DrainRate, early_drop::Floods};
pub use self::{early_drop::Flood, in_flight::InFlight, types::*};
use self::{gso_fallback::GsoFallback, oversize::Oversize, poll_timer::PollTimer};
use self::{watchdog::Inputs, watchdog::Watchdog};
use crate::rate_limit::Traffic;
use crate::stats::{DropReason, StopReason};

/// How long new frames may gather in the TAP. A ring of 1,000 holds 2 million a second for so long.
const READ_DELAY: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Intake {
    /// The TAP was empty, and has not been reported readable since.
    #[default]
    Empty,
    /// The TAP was empty, and its frames would only join a backlog. They are read at the next
    /// delivery, or else after this time, since a wake-up for each would cost more than the frame.
    Deferred(Duration),
    Open,
    /// The TAP may have frames, and they would have no place to wait.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Delivery {
    #[default]
    NoRing,
    Disabled,
    Open,
    AtLimit,
    /// The first waiting frame did not fit, and no buffer has come since.
    NoBuffers(Shortage),
}

/// The policy of one queue pair. It outlives the pair's rings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Policy {
    rules: Rules,
    intake: Intake,
    delivery: Delivery,
    waiting: usize,
    stop: Option<StopReason>,
    /// For how much longer the limit on the rate counts as the bottleneck.
    shaping: Duration,
    /// For how much longer the fair queue keeps its memory.
    fair_queue: Duration,
    drain_rate: DrainRate,
    batch_size: BatchSize,
    dql: Dql,
    poll_timer: PollTimer,
    oversize: Oversize,
    watchdog: Watchdog,
    gso_fallback: GsoFallback,
    floods: Floods,
}

impl Policy {
    pub fn new(rules: Rules) -> Self {
        Self::default().with_rules(rules)
    }

    /// Goes on under `rules`, and forgets what held only under other ones.
    pub fn with_rules(mut self, rules: Rules) -> Self {
        let old = std::mem::replace(&mut self.rules, rules);
        if old.limit != rules.limit {
            self.dql.set_mode(rules.limit);
        }
        if (old.backlog, old.stall_timeout) != (rules.backlog, rules.stall_timeout) {
            self.watchdog = Watchdog::default();
        }
        self
    }

    /// Whether it can be a state that a predecessor has reached by these rules.
    pub fn is_plausible(&self) -> bool {
        self.drain_rate.is_plausible()
            && self.batch_size.is_plausible()
            && self.dql.is_plausible()
            && self.poll_timer.is_plausible()
            && self.oversize.is_plausible()
            && self.watchdog.is_plausible()
            && self.gso_fallback.is_plausible()
            && self.floods.is_plausible()
    }

    /// The guest has a new ring, or none.
    pub fn set_ring(&mut self, ring: RingState) {
        let (delivery, size, event_idx) = match ring {
            RingState::Running { size, event_idx } => (Delivery::Open, size.into(), event_idx),
            RingState::Stopped => (Delivery::NoRing, 0, false),
            RingState::Disabled => (Delivery::Disabled, 0, false),
        };
        (self.delivery, self.dql) = (delivery, Dql::new(self.rules.limit, size));
        (self.drain_rate, self.poll_timer) = Default::default();
        self.oversize = Oversize::new(event_idx);
    }

    /// The guest's buffers may have become usable, although it has posted none.
    pub fn retry_delivery(&mut self) {
        if let Delivery::NoBuffers(_) = self.delivery {
            self.delivery = Delivery::Open;
        }
    }

    /// Runs the queue-wake logic. It follows every batch and every sleep.
    pub fn decide(&mut self, seen: Observation) -> Decision<'_> {
        self.charge(seen);
        self.note_progress(seen.progress);
        self.stop_or_wake_delivery(seen.quota.is_ok());
        self.watchdog.judge(self.watchdog_inputs());
        let quota = seen.quota.unwrap_or_default();
        let room = self.stop_or_wake_intake(quota);

        let (health, surplus) = (self.watchdog.health(), self.surplus());
        let frames = self.delivery_room().min(self.rules.batch).min(quota.frames);
        // A frame that is read only to wait for the rate would be out of the qdisc's reach.
        let bytes = if surplus == Surplus::Hold { quota.bytes } else { usize::MAX };
        let reads = room.min(self.batch_size.reads(bytes));
        let direct =
            if self.waiting == 0 && self.batch_size.is_direct() { room.min(frames) } else { 0 };
        let oversize = self.oversize.rule();
        let budget = Budget { reads, direct, frames, quota, oversize, surplus };
        let can_move = self.stop.is_none() || matches!(surplus, Surplus::Discard(_));
        Decision {
            budget: (reads > 0 || (self.waiting > 0 && can_move)).then_some(budget),
            gauges: self.gauges(),
            wait: self.wait(seen.quota.err()),
            gso: self.gso_fallback.gso(seen.rate),
            filter: match health {
                Health::Stalled => Filter::Oversize,
                Health::Normal | Health::Slow => Filter::Floods(self.floods.list()),
            },
            keeps_fair_queue: !self.fair_queue.is_zero(),
        }
    }

    /// Takes the outcome of a batch.
    pub fn complete(&mut self, batch: BatchOutcome) {
        self.waiting = batch.waiting;
        self.batch_size.complete(&batch, self.rules.batch);
        self.dql.delivered(batch.delivered);
        if batch.delivered > 0 {
            self.watchdog.served(self.watchdog_inputs());
            self.oversize.restart();
        }
        if batch.tap_empty {
            let backlog = self.surplus() == Surplus::Queue && self.waiting > self.rules.batch;
            let grows = backlog && batch.read > 0 && !self.rules.reads_at_once;
            self.intake = if grows { Intake::Deferred(READ_DELAY) } else { Intake::Empty };
        }
        self.delivery = match (self.delivery, batch.shortage) {
            (_, Some(shortage)) => Delivery::NoBuffers(shortage),
            (Delivery::NoBuffers(_), None) if batch.head_moved || self.waiting == 0 => {
                Delivery::Open
            }
            (unchanged, None) => unchanged,
        };
        self.floods.complete(&batch.floods, batch.overflowed);
        if batch.queued || !self.floods.list().is_empty() {
            self.fair_queue = HOLD_DOWN;
        }
    }

    /// Advances each rule by the part of the time that concerns it.
    fn charge(&mut self, Observation { elapsed, progress, tap_readable, .. }: Observation) {
        let by_guest = self.stop.is_some_and(StopReason::is_the_guests);
        if by_guest || (self.stop.is_none() && self.has_frames()) {
            self.drain_rate.advance(elapsed, by_guest);
        }
        match self.delivery {
            Delivery::AtLimit if by_guest => self.poll_timer.advance(elapsed),
            Delivery::NoBuffers(Shortage::TooFew(_)) if by_guest => self.oversize.advance(elapsed),
            _ => {}
        }
        let moved = progress.consumed > 0 || progress.refilled;
        self.watchdog.advance(elapsed, self.watchdog_inputs(), moved);
        let backlog = self.stop.filter(|_| self.intake == Intake::Stopped);
        self.gso_fallback.advance(elapsed, backlog, self.batch_size.segments(), self.drain_rate);
        self.dql.advance(elapsed);
        self.floods.advance(elapsed);
        self.shaping = self.shaping.saturating_sub(elapsed);
        self.fair_queue = self.fair_queue.saturating_sub(elapsed);
        self.intake = match self.intake {
            Intake::Deferred(left) if left > elapsed => Intake::Deferred(left - elapsed),
            Intake::Deferred(_) => Intake::Open,
            Intake::Empty if tap_readable => Intake::Open,
            unchanged => unchanged,
        };
    }

    fn note_progress(&mut self, progress: Progress) {
        self.oversize.observe(progress);
        if progress.refilled {
            self.watchdog.refilled(self.watchdog_inputs());
        }
        if progress.consumed > 0 {
            self.watchdog.served(self.watchdog_inputs());
            let queued = match self.delivery {
                Delivery::AtLimit => Some(0),
                Delivery::NoBuffers(_) => Some(self.waiting.min(self.dql.room())),
                Delivery::NoRing | Delivery::Disabled | Delivery::Open => None,
            };
            self.drain_rate.consumed(progress.consumed);
            self.dql.consumed(progress, queued, self.drain_rate);
        }
        match self.delivery {
            Delivery::AtLimit if progress.consumed > 0 => {
                self.poll_timer.found_progress(self.dql.is_starved());
                self.poll_timer.start(self.drain_rate.time_for(self.dql.awaited()));
            }
            Delivery::AtLimit if self.poll_timer.has_expired(self.drain_rate) => {
                self.dql.grow_for_refill();
                self.delivery = Delivery::Open;
            }
            Delivery::NoBuffers(shortage) if progress.refilled || self.oversize.ends(shortage) => {
                self.delivery = Delivery::Open;
            }
            _ => {}
        }
    }

    /// As in the kernel, it does not wake for the first free place, so that batches stay batches.
    fn stop_or_wake_delivery(&mut self, within_rate: bool) {
        if self.delivery == Delivery::AtLimit && self.dql.awaited() == 0 {
            self.delivery = Delivery::Open;
        } else if self.delivery == Delivery::Open && self.has_frames() && self.dql.room() == 0 {
            self.delivery = Delivery::AtLimit;
            self.poll_timer.start(self.drain_rate.time_for(self.dql.awaited()));
        }
        self.stop = match self.delivery {
            Delivery::Disabled => None,
            _ if !self.has_frames() => None,
            Delivery::NoRing => Some(StopReason::NoRing),
            _ if !within_rate => Some(StopReason::RateLimit),
            Delivery::AtLimit => Some(StopReason::InFlightLimit),
            Delivery::NoBuffers(_) => Some(StopReason::NoBuffers),
            Delivery::Open => None,
        };
        if self.stop == Some(StopReason::RateLimit) {
            self.shaping = HOLD_DOWN;
        } else if !self.has_frames() {
            self.watchdog.served(self.watchdog_inputs());
        }
    }

    /// Returns how many frames may be read: as many as may wait in the backend, less those that do.
    /// `docs/architecture.md` has the same as a table.
    fn stop_or_wake_intake(&mut self, quota: Traffic) -> usize {
        let batch = self.rules.batch;
        let (holds, reads_on) = (self.surplus() == Surplus::Hold, self.reads_past_oversize());
        let may_wait = match self.delivery {
            // The fair queue or a discard makes room for any number.
            _ if !holds => usize::MAX,
            _ if reads_on => batch,
            // A large frame costs a second copy if it has to wait, and one is enough to go on with.
            _ if self.batch_size.is_bulk() && self.waiting > 0 => 0,
            // A frame that waits counts as in flight, so the limit bounds these too.
            Delivery::AtLimit => 0,
            Delivery::NoRing | Delivery::Disabled => batch,
            Delivery::Open | Delivery::NoBuffers(_) => batch.min(self.dql.room()).min(quota.frames),
        };
        let room = may_wait.saturating_sub(self.waiting).min(batch);
        self.intake = match (self.intake, room) {
            (Intake::Deferred(_) | Intake::Open, 0) => Intake::Stopped,
            (Intake::Deferred(_), _) if self.stop.is_none() => Intake::Open,
            (Intake::Stopped, 1..) if !holds || reads_on || self.waiting <= batch / 2 => {
                Intake::Open
            }
            (unchanged, _) => unchanged,
        };
        if self.intake == Intake::Open { room } else { 0 }
    }

    fn delivery_room(&self) -> usize {
        match self.delivery {
            Delivery::NoRing | Delivery::Disabled => 0,
            // It may be waiting for more frames before it refills, so it gets any that fits.
            _ if self.watchdog.health() == Health::Stalled => usize::MAX,
            Delivery::Open => self.dql.room(),
            Delivery::AtLimit | Delivery::NoBuffers(_) => self.reads_past_oversize().into(),
        }
    }

    /// Whether to read on behind an oversize frame, in search of one that fits.
    fn reads_past_oversize(&self) -> bool {
        self.delivery == Delivery::NoBuffers(Shortage::TooFew(OversizeRule::DropIfInTheWay))
    }

    fn has_frames(&self) -> bool {
        self.waiting > 0 || self.intake != Intake::Empty
    }

    fn surplus(&self) -> Surplus {
        match self.watchdog.health() {
            _ if self.delivery == Delivery::Disabled => Surplus::Discard(DropReason::QueueDisabled),
            Health::Stalled => Surplus::Discard(DropReason::Stalled),
            Health::Normal if !self.rules.queues(!self.shaping.is_zero()) => Surplus::Hold,
            Health::Normal | Health::Slow => Surplus::Queue,
        }
    }

    fn watchdog_inputs(&self) -> Inputs {
        let (stop, waiting, frame_len) = (self.stop, self.waiting, self.batch_size.frame_len());
        Inputs { rules: self.rules, stop, waiting, frame_len, drain_rate: self.drain_rate }
    }

    fn wait(&self, quota_in: Option<Duration>) -> Wait {
        let (kick, timeout) = match (self.stop, self.delivery) {
            (Some(StopReason::RateLimit), _) => (None, quota_in),
            _ if self.watchdog.health() == Health::Stalled => (Some(Kick::NextBuffer), None),
            (Some(_), Delivery::AtLimit) => (
                Some(Kick::Consumed(self.dql.awaited())),
                Some(self.poll_timer.next(self.drain_rate)),
            ),
            (_, Delivery::NoBuffers(lack)) => (Some(Kick::NextBuffer), self.oversize.next(lack)),
            _ => (None, None),
        };
        let deferred = if let Intake::Deferred(left) = self.intake { Some(left) } else { None };
        let hold_downs = [self.fair_queue, self.gso_fallback.hold_down()];
        let timeout =
            [timeout, deferred, self.watchdog.next(self.watchdog_inputs()), self.floods.next()]
                .into_iter()
                .flatten()
                .chain(hold_downs.into_iter().filter(|left| !left.is_zero()))
                .min();
        Wait { tap: self.intake == Intake::Empty, kick, timeout }
    }

    pub fn gauges(&self) -> Gauges {
        let (health, limit, stop) = (self.watchdog.health(), self.dql.limit(), self.stop);
        let has_ring = !matches!(self.delivery, Delivery::NoRing | Delivery::Disabled);
        Gauges { health, limit, stop, intake_stopped: self.intake == Intake::Stopped, has_ring }
    }

    /// The flows whose load each [`BatchOutcome`] reports, in this order.
    pub fn floods(&self) -> &[Flood] {
        self.floods.list()
    }
}

#[cfg(test)]
mod tests;
