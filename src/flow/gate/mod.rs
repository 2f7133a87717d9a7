//! The gate: the one place that decides when frames may move towards the guest.
//!
//! It is asked before each batch, and told the outcome afterwards. It has two valves:
//!
//! ```text
//!            Intake                        Delivery
//!   TAP -------|><|-----> waiting frames -----|><|-----> the guest's ring
//! ```
//!
//! Delivery closes at the [limit](limit) on frames in flight, or when the guest is out of buffers.
//! A limit on the rate closes it too. Intake then stops once the waiting frames have no more room,
//! which leaves the rest in the TAP, where the kernel's backpressure sees them. [`Gate::wake`] opens
//! both again.
//!
//! No wait is left to the guest's good will alone. [`pace`] ends one for a driver that does not
//! kick, [`misfit`] one for buffers that never come, and [`watch`] one that harms the senders.
//!
//! The gate knows frames and time, and does no I/O. One thread drives it, so it has no barrier.
//! What races with its sleep is the guest, and the second look for that is `Signals::request_kick`.

mod limit;
mod misfit;
mod pace;
mod terms;
mod watch;

use std::time::{Duration, Instant};

use limit::Limit;
pub use limit::LimitMode;
use misfit::Misfits;
use pace::{Lull, Pace};
pub use terms::{Backlog, Batch, Grant, Kick, Progress, Rules, Shortage, State, Surplus, Wait};
pub use watch::Health;
use watch::Watch;

use super::Quota;
use crate::stats::DropReason;

/// How long new frames may gather in the TAP. A ring of 1,000 holds 2 million a second for so long.
const GATHERING: Duration = Duration::from_micros(500);

/// The valve between the TAP and the waiting frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Intake {
    /// The TAP was empty, and has not been reported readable since.
    Dry,
    /// The TAP was empty, and its frames would only join a backlog. They are read at the next
    /// delivery, or else at this time, since a wake-up for each would cost more than the frame.
    Gathering(Instant),
    Open,
    /// The TAP may have frames, and they would have no place to wait.
    Stopped,
}

/// The valve between the waiting frames and the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Delivery {
    /// The guest's ring has not been started, or is out of service.
    NoRing,
    /// The front end wants no frames on this pair.
    Disabled,
    Open,
    /// The guest has as many frames as it may.
    AtLimit(Lull),
    /// The first waiting frame does not fit the guest's buffers, and none has come since then.
    OutOfBuffers(Shortage, Instant),
}

/// The gate of one queue pair. It outlives the pair's rings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gate {
    rules: Rules,
    intake: Intake,
    delivery: Delivery,
    waiting: usize,
    bulk: bool,
    /// What the limit on the rate allows, or when it will again.
    quota: Result<Quota, Instant>,
    limit: Limit,
    pace: Pace,
    misfits: Misfits,
    /// Without one, frames wait for ever.
    watch: Option<Watch>,
}

impl Gate {
    pub fn new(rules: Rules, now: Instant) -> Self {
        let holds_senders = rules.backlog == Backlog::Qdisc;
        Self {
            rules,
            intake: Intake::Dry,
            delivery: Delivery::NoRing,
            waiting: 0,
            bulk: false,
            quota: Ok(Quota::UNLIMITED),
            limit: Limit::new(LimitMode::Off, 0, now),
            pace: Pace::new(false, now),
            misfits: Misfits::default(),
            watch: rules.stall_timeout.map(|timeout| Watch::new(timeout, holds_senders, now)),
        }
    }

    pub fn set_quota(&mut self, quota: Result<Quota, Instant>, now: Instant) {
        if std::mem::replace(&mut self.quota, quota).is_err() {
            self.watch.iter_mut().for_each(|watch| watch.excuse(now));
            self.wake(now);
        }
    }

    /// What the next batch may do, or else what to wait for.
    pub fn grant(&mut self, now: Instant) -> Result<Grant, Wait> {
        let skip_misfits = self.give_up_misfit(now);
        self.stop_delivery(now);
        let held = self.holds_frames();
        self.watch.iter_mut().for_each(|watch| watch.judge(held, now));
        self.stop_intake(now);

        let (batch, surplus) = (self.rules.batch(), self.surplus());
        let intake = if self.intake == Intake::Open { self.intake_room(now).min(batch) } else { 0 };
        let Quota { frames, bytes } = self.quota.unwrap_or(Quota { frames: 0, bytes: 0 });
        let delivery = self.delivery_room().min(batch).min(frames);
        let flows = self.delivers() || matches!(surplus, Surplus::Discard(_));
        if intake > 0 || (self.waiting > 0 && flows) {
            Ok(Grant { intake, delivery, bytes, skip_misfits, surplus })
        } else {
            Err(self.wait(now))
        }
    }

    /// Takes the outcome of a batch, and runs the queue-wake logic.
    pub fn after_batch(&mut self, batch: Batch, now: Instant) {
        (self.waiting, self.bulk) = (batch.waiting, batch.bulk);
        self.limit.delivered(batch.delivered);
        if batch.drained {
            let backlog = self.surplus() == Surplus::Queue && self.waiting > self.rules.batch();
            let grows = backlog && batch.read > 0;
            self.intake = if grows { Intake::Gathering(now + GATHERING) } else { Intake::Dry };
        }
        self.delivery = match (self.delivery, batch.shortage) {
            (Delivery::OutOfBuffers(_, since), Some(shortage)) if batch.delivered == 0 => {
                Delivery::OutOfBuffers(shortage, since)
            }
            (_, Some(shortage)) => Delivery::OutOfBuffers(shortage, now),
            (Delivery::OutOfBuffers(..), None) if self.waiting == 0 => Delivery::Open,
            (unchanged, None) => unchanged,
        };
        if let Some(watch) = &mut self.watch {
            watch.note(self.waiting > 0, batch.delivered, batch.bytes, now);
        }
        self.wake(now);
    }

    /// Takes what the guest has done since the last look, and runs the queue-wake logic.
    pub fn after_progress(&mut self, progress: Progress, now: Instant) {
        self.misfits.observe(progress);
        if progress.refilled {
            self.watch.iter_mut().for_each(|watch| watch.saw_life(now));
        }
        if progress.taken > 0 {
            let queued = match self.delivery {
                Delivery::AtLimit(_) => Some(0),
                Delivery::OutOfBuffers(..) => Some(self.waiting.min(self.limit.room())),
                Delivery::NoRing | Delivery::Disabled | Delivery::Open => None,
            };
            self.limit.taken(progress, queued, self.pace.frame_time(), now);
            self.pace.taken(progress.taken, queued.is_some(), now);
        }
        self.delivery = match self.delivery {
            Delivery::AtLimit(lull) if progress.taken > 0 => {
                self.pace.end(lull, self.limit.ran_dry(), now);
                Delivery::AtLimit(self.pace.begin(self.limit.awaited(), now))
            }
            Delivery::AtLimit(lull) => match self.pace.prolong(lull, now) {
                Some(lull) => Delivery::AtLimit(lull),
                None => {
                    self.limit.give_way(now);
                    Delivery::Open
                }
            },
            Delivery::OutOfBuffers(..) if progress.refilled => Delivery::Open,
            unchanged => unchanged,
        };
        self.wake(now);
    }

    /// The queue-wake logic. As in the kernel, a valve does not open for the first free place, so
    /// that batches stay batches: intake waits for half of its places, and delivery for a quarter.
    fn wake(&mut self, now: Instant) {
        if matches!(self.delivery, Delivery::AtLimit(_)) && self.limit.awaited() == 0 {
            self.delivery = Delivery::Open;
        }
        let half_free = self.waiting <= self.rules.batch() / 2;
        if self.intake == Intake::Stopped && half_free && self.intake_room(now) > 0 {
            self.intake = Intake::Open;
        }
    }

    /// A valve closes when it has frames in front of it and no room behind it.
    fn stop_delivery(&mut self, now: Instant) {
        if self.delivery == Delivery::Open && self.has_frames() && self.limit.room() == 0 {
            self.delivery = Delivery::AtLimit(self.pace.begin(self.limit.awaited(), now));
        }
    }

    fn stop_intake(&mut self, now: Instant) {
        let urgent = self.surplus() != Surplus::Hold || self.suspects_misfit(now);
        self.intake = match (self.intake, self.intake_room(now)) {
            (Intake::Gathering(until), _) if now >= until || self.delivers() => Intake::Open,
            (Intake::Open, 0) => Intake::Stopped,
            (Intake::Stopped, 1..) if urgent => Intake::Open,
            (unchanged, _) => unchanged,
        };
    }

    /// Opens delivery if its first frame has waited in vain, and returns whether it did.
    fn give_up_misfit(&mut self, now: Instant) -> bool {
        let Delivery::OutOfBuffers(shortage, since) = self.delivery else { return false };
        let given_up = self.misfits.give_up(shortage, now - since);
        if given_up {
            self.delivery = Delivery::Open;
        }
        given_up
    }

    /// Whether to read on, in search of a frame that fits.
    fn suspects_misfit(&self, now: Instant) -> bool {
        matches!(self.delivery,
            Delivery::OutOfBuffers(Shortage::TooFew, since) if self.misfits.is_suspect(now - since))
    }

    fn holds_frames(&self) -> bool {
        !self.delivers() && self.delivery != Delivery::Disabled && self.has_frames()
    }

    fn delivers(&self) -> bool {
        self.delivery == Delivery::Open && self.quota.is_ok()
    }

    fn has_frames(&self) -> bool {
        self.waiting > 0 || self.intake != Intake::Dry
    }

    /// How many more frames may wait. Those that are held count as in flight.
    fn intake_room(&self, now: Instant) -> usize {
        let places = match self.delivery {
            _ if self.surplus() != Surplus::Hold => return usize::MAX,
            _ if self.suspects_misfit(now) => self.rules.batch(),
            // A large frame costs a second copy if it has to wait, and one is enough to go on with.
            _ if self.bulk && self.waiting > 0 => 0,
            Delivery::AtLimit(_) => 0,
            Delivery::NoRing | Delivery::Disabled => self.rules.batch(),
            Delivery::Open | Delivery::OutOfBuffers(..) => self
                .rules
                .batch()
                .min(self.limit.room())
                .min(self.quota.map_or(0, |quota| quota.frames)),
        };
        places.saturating_sub(self.waiting)
    }

    fn delivery_room(&self) -> usize {
        match self.delivery {
            Delivery::NoRing | Delivery::Disabled => 0,
            // It may be waiting for more frames before it refills, so it gets any that fits.
            _ if self.health() == Health::Stalled => usize::MAX,
            Delivery::Open => self.limit.room(),
            // Trying it again shows whether it is in the way of the new frames.
            Delivery::OutOfBuffers(Shortage::TooFew, _) => 1,
            Delivery::AtLimit(_) | Delivery::OutOfBuffers(..) => 0,
        }
    }

    fn surplus(&self) -> Surplus {
        match self.health() {
            _ if self.delivery == Delivery::Disabled => Surplus::Discard(DropReason::QueueDisabled),
            Health::Stalled => Surplus::Discard(DropReason::Stalled),
            Health::Well if self.rules.backlog != Backlog::FairQueue => Surplus::Hold,
            Health::Well | Health::Slow => Surplus::Queue,
        }
    }

    fn wait(&self, now: Instant) -> Wait {
        let (kick, look) = match self.delivery {
            Delivery::NoRing | Delivery::Disabled => (None, None),
            _ if self.health() == Health::Stalled => (Some(Kick::NextBuffer), None),
            Delivery::Open => (None, None),
            Delivery::AtLimit(lull) => {
                (Some(Kick::Taken(self.limit.awaited())), Some(self.pace.next_look(lull)))
            }
            Delivery::OutOfBuffers(Shortage::NoBuffer, _) => (Some(Kick::NextBuffer), None),
            Delivery::OutOfBuffers(_, since) => {
                (Some(Kick::NextBuffer), self.misfits.next_look(since, now))
            }
        };
        let verdict = self.watch.as_ref().and_then(Watch::deadline);
        let gathered = if let Intake::Gathering(until) = self.intake { Some(until) } else { None };
        Wait {
            tap: self.is_dry(),
            kick,
            deadline: [look, verdict, gathered, self.quota.err().filter(|_| self.has_frames())]
                .into_iter()
                .flatten()
                .min(),
        }
    }

    pub fn tap_became_readable(&mut self) {
        if self.intake == Intake::Dry {
            self.intake = Intake::Open;
        }
    }

    /// The guest has a new ring, with `size` entries.
    pub fn ring_started(&mut self, size: usize, now: Instant) {
        self.change_ring(Delivery::Open, Limit::new(self.rules.limit, size, now), now);
    }

    /// Frames wait for the next ring.
    pub fn ring_stopped(&mut self, now: Instant) {
        self.change_ring(Delivery::NoRing, Limit::new(LimitMode::Off, 0, now), now);
    }

    /// Frames are discarded until the next ring.
    pub fn ring_disabled(&mut self, now: Instant) {
        self.change_ring(Delivery::Disabled, Limit::new(LimitMode::Off, 0, now), now);
    }

    fn change_ring(&mut self, delivery: Delivery, limit: Limit, now: Instant) {
        (self.delivery, self.limit, self.misfits) = (delivery, limit, Misfits::default());
        self.pace = Pace::new(matches!(self.rules.limit, LimitMode::Fixed(_)), now);
        self.wake(now);
    }

    /// Whether news from the TAP is of any use.
    pub fn is_dry(&self) -> bool {
        self.intake == Intake::Dry
    }

    pub fn is_stopped(&self) -> bool {
        self.intake == Intake::Stopped
    }

    pub fn health(&self) -> Health {
        self.watch.as_ref().map_or(Health::Well, Watch::health)
    }

    pub fn state(&self) -> State {
        match (self.health(), self.delivery) {
            (Health::Stalled, _) => State::Stalled,
            (Health::Slow, _) => State::Slow,
            (_, Delivery::NoRing | Delivery::Disabled) => State::NoRing,
            (_, Delivery::AtLimit(_)) => State::AtLimit,
            (_, Delivery::OutOfBuffers(..)) => State::OutOfBuffers,
            (_, Delivery::Open) if self.quota.is_err() => State::AtRate,
            (_, Delivery::Open) => State::Open,
        }
    }

    /// The limit on frames in flight, if there is one.
    pub fn limit(&self) -> Option<usize> {
        self.limit.frames()
    }
}

#[cfg(test)]
mod drivers;
#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod tests;
