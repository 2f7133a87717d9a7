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
//! Intake then stops once the waiting frames have no more room, which leaves the rest in the TAP,
//! where the kernel's backpressure sees them. [`Gate::wake`] opens both again. The [watch](watch)
//! decides when frames have waited too long.
//!
//! The gate knows frames and time, and does no I/O. One thread drives it, so it has no barrier.
//! What races with its sleep is the guest, and the second look for that is `Signals::request_kick`.

mod limit;
mod terms;
mod watch;

use std::time::Instant;

use limit::Limit;
pub use limit::LimitMode;
pub use terms::{Batch, Grant, Kick, Progress, Rules, Shortage, Surplus, Wait};
pub use watch::Health;
use watch::Watch;

/// The valve between the TAP and the waiting frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Intake {
    /// The TAP was empty, and has not been reported readable since.
    Dry,
    Open,
    /// The TAP may have frames, and they would have no place to wait.
    Stopped,
}

/// The valve between the waiting frames and the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Delivery {
    /// The guest's ring has not been started, or is out of service.
    NoRing,
    Open,
    /// The guest has as many frames as it may, and has taken none since then.
    AtLimit {
        since: Instant,
    },
    /// The first waiting frame does not fit the guest's buffers.
    OutOfBuffers(Shortage),
}

/// The gate of one queue pair. It outlives the pair's rings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gate {
    rules: Rules,
    intake: Intake,
    delivery: Delivery,
    waiting: usize,
    bulk: bool,
    limit: Limit,
    watch: Watch,
}

impl Gate {
    pub fn new(rules: Rules, now: Instant) -> Self {
        Self {
            rules,
            intake: Intake::Dry,
            delivery: Delivery::NoRing,
            waiting: 0,
            bulk: false,
            limit: Limit::new(LimitMode::Off, 0, now),
            watch: Watch::new(rules.stall_timeout),
        }
    }

    /// What the next batch may do, or else what to wait for.
    pub fn grant(&mut self, now: Instant) -> Result<Grant, Wait> {
        self.watch.judge(now);
        self.stop(now);
        let (batch, surplus) = (self.rules.batch(), self.surplus());
        let intake = if self.intake == Intake::Open { self.intake_room().min(batch) } else { 0 };
        let delivery = match self.delivery {
            Delivery::Open if surplus != Surplus::Discard => self.limit.room().min(batch),
            _ => 0,
        };
        let moves_waiting = self.waiting > 0 && (delivery > 0 || surplus == Surplus::Discard);
        if intake > 0 || moves_waiting {
            Ok(Grant { intake, delivery, surplus })
        } else {
            Err(self.wait(now))
        }
    }

    /// Takes the outcome of a batch, and runs the queue-wake logic.
    pub fn after_batch(&mut self, batch: Batch, now: Instant) {
        (self.waiting, self.bulk) = (batch.waiting, batch.bulk);
        self.limit.delivered(batch.delivered);
        if batch.drained {
            self.intake = Intake::Dry;
        }
        if let Some(shortage) = batch.shortage {
            self.delivery = Delivery::OutOfBuffers(shortage);
        }
        self.watch.note(self.waiting > 0, batch.delivered, now);
        self.wake();
    }

    /// Takes what the guest has done since the last look, and runs the queue-wake logic.
    pub fn after_progress(&mut self, progress: Progress, now: Instant) {
        let queued = match self.delivery {
            Delivery::AtLimit { .. } => Some(0),
            Delivery::OutOfBuffers(_) => Some(self.waiting.min(self.limit.room())),
            Delivery::NoRing | Delivery::Open => None,
        };
        self.limit.taken(progress, queued, now);
        match &mut self.delivery {
            Delivery::AtLimit { since } if progress.taken > 0 => *since = now,
            Delivery::AtLimit { since } if now >= *since + self.limit.patience() => {
                self.limit.give_way(now);
                self.delivery = Delivery::Open;
            }
            Delivery::OutOfBuffers(_) if progress.refilled => self.delivery = Delivery::Open,
            _ => {}
        }
        // A guest that has posted all that it has only met a frame that is larger than all of it.
        let outsized =
            self.delivery == Delivery::OutOfBuffers(Shortage::TooFew) && progress.replenished;
        if self.health() == Health::Stalled && self.waiting == 0 && outsized {
            self.delivery = Delivery::Open;
            self.watch.saw_life();
        } else if progress.refilled {
            self.watch.saw_life();
        }
        self.wake();
    }

    /// Closes each valve that has frames in front of it and no room behind it.
    fn stop(&mut self, now: Instant) {
        let wanted = self.waiting > 0 || self.intake != Intake::Dry;
        if self.delivery == Delivery::Open && wanted && self.limit.room() == 0 {
            self.delivery = Delivery::AtLimit { since: now };
        }
        if self.intake == Intake::Open && self.intake_room() == 0 {
            self.intake = Intake::Stopped;
        } else if self.intake == Intake::Stopped && self.surplus() != Surplus::Hold {
            self.intake = Intake::Open;
        }
    }

    /// The queue-wake logic. As in the kernel, a valve does not open for the first free place, so
    /// that batches stay batches: intake waits for half of its places, and delivery for a quarter.
    fn wake(&mut self) {
        if matches!(self.delivery, Delivery::AtLimit { .. }) && self.limit.awaited() == 0 {
            self.delivery = Delivery::Open;
        }
        let half_free = self.waiting <= self.rules.batch() / 2;
        if self.intake == Intake::Stopped && half_free && self.intake_room() > 0 {
            self.intake = Intake::Open;
        }
    }

    /// How many more frames may wait. Those that are held count as in flight.
    fn intake_room(&self) -> usize {
        let places = match self.delivery {
            _ if self.surplus() != Surplus::Hold => return usize::MAX,
            // A large frame costs a second copy if it has to wait, and one is enough to go on with.
            _ if self.bulk && self.waiting > 0 => 0,
            Delivery::AtLimit { .. } => 0,
            Delivery::NoRing => self.rules.batch(),
            Delivery::Open | Delivery::OutOfBuffers(_) => self.rules.batch().min(self.limit.room()),
        };
        places.saturating_sub(self.waiting)
    }

    fn surplus(&self) -> Surplus {
        match self.watch.health() {
            Health::Stalled => Surplus::Discard,
            Health::Well if self.rules.fair_queue => Surplus::Queue,
            Health::Well => Surplus::Hold,
        }
    }

    fn wait(&self, now: Instant) -> Wait {
        let (kick, look) = match self.delivery {
            Delivery::NoRing => (None, None),
            _ if self.watch.health() == Health::Stalled => (Some(Kick::NextBuffer), None),
            Delivery::OutOfBuffers(_) => (Some(Kick::NextBuffer), None),
            Delivery::AtLimit { since } => {
                (Some(Kick::Taken(self.limit.awaited())), Some(self.limit.next_look(since, now)))
            }
            Delivery::Open => (None, None),
        };
        let deadline = look.into_iter().chain(self.watch.deadline()).min();
        Wait { tap: self.is_dry(), kick, deadline }
    }

    pub fn tap_became_readable(&mut self) {
        if self.intake == Intake::Dry {
            self.intake = Intake::Open;
        }
    }

    /// The guest has a new ring, with `size` entries.
    pub fn ring_started(&mut self, size: usize, now: Instant) {
        self.limit = Limit::new(self.rules.limit, size, now);
        self.delivery = Delivery::Open;
        self.wake();
    }

    pub fn ring_stopped(&mut self, now: Instant) {
        self.limit = Limit::new(LimitMode::Off, 0, now);
        self.delivery = Delivery::NoRing;
        self.wake();
    }

    /// Whether news from the TAP is of any use.
    pub fn is_dry(&self) -> bool {
        self.intake == Intake::Dry
    }

    pub fn is_stopped(&self) -> bool {
        self.intake == Intake::Stopped
    }

    pub fn health(&self) -> Health {
        self.watch.health()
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
