//! The events that the policy takes, and the decision that follows each.

use std::time::Duration;

use super::batch_size::BatchSize;
use super::delivery::Delivery;
use super::early_drop::{Flood, Floods};
use super::gso_fallback::{GsoFallback, Load};
use super::in_flight::Progress;
use super::intake::{Intake, Room};
use super::timers::{HOLD_DOWN, Time, Timer, TimerTable};
use super::types::*;
use super::watchdog::Watchdog;
use crate::rate_limit::Traffic;
use crate::stats::{DropReason, StopReason};

/// What the states of `vhost::rings` come to here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum RxRing {
    /// Frames wait for it.
    #[default]
    Stopped,
    /// Frames for it are discarded.
    Disabled,
    Running(Delivery),
}

/// The policy of one queue pair. It outlives the pair's rings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    rules: Rules,
    pub(super) timers: TimerTable,
    pub(super) intake: Intake,
    /// The frames that have been read, and not yet delivered.
    waiting: usize,
    pub(super) ring: RxRing,
    /// The ring waits for a translation or a page.
    blocked: bool,
    /// Why frames could not be delivered at the last decision.
    stop: Option<StopReason>,
    pub(super) batch_size: BatchSize,
    pub(super) watchdog: Watchdog,
    pub(super) gso_fallback: GsoFallback,
    pub(super) floods: Floods,
}

/// Events.
impl Policy {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// The TAP's qdisc has changed, and with it the place for a backlog.
    pub fn on_rules_changed(&mut self, rules: Rules) {
        self.rules = rules;
        self.watchdog.follow(&rules, &mut self.timers);
    }

    pub fn on_ring_started(&mut self, ring: NewRing) {
        self.replace_ring(RxRing::Running(Delivery::new(ring, self.rules.limit)));
    }

    pub fn on_ring_stopped(&mut self) {
        self.replace_ring(RxRing::Stopped);
    }

    pub fn on_ring_disabled(&mut self) {
        self.replace_ring(RxRing::Disabled);
    }

    fn replace_ring(&mut self, ring: RxRing) {
        self.ring = ring;
        self.blocked = false;
        for timer in Delivery::TIMERS {
            self.timers.stop(timer);
        }
    }

    /// The ring cannot reach its memory. That lasts until the next `on_ring_seen`.
    pub fn on_ring_blocked(&mut self) {
        self.blocked = true;
        if self.ring == RxRing::Disabled {
            self.ring = RxRing::Stopped;
        }
    }

    /// The worker has looked at a ring that is in service, and not blocked.
    pub fn on_ring_seen(&mut self, now: Time, view: RingView) -> Progress {
        let RxRing::Running(delivery) = &mut self.ring else { return Progress::default() };
        if std::mem::take(&mut self.blocked) {
            delivery.on_new_buffers(&mut self.timers);
        }
        let progress = delivery.on_ring_seen(now, view, self.waiting, &mut self.timers);
        if progress.refilled || progress.consumed > 0 {
            self.watchdog.on_progress(now, &mut self.timers);
        }
        progress
    }

    pub fn on_tap_readable(&mut self) {
        self.intake.on_tap_readable();
    }

    /// The control thread has paused the worker, for any time.
    pub fn on_resumed(&mut self) {
        self.batch_size.on_delay();
    }

    /// The worker was due, and for this `time` did not run.
    pub fn on_worker_late(&mut self, time: Duration) {
        self.watchdog.on_worker_late(time, &mut self.timers);
    }

    pub fn on_batch(&mut self, now: Time, batch: &BatchOutcome<'_>) {
        self.on_waiting_changed(now, &batch.waiting);
        let tap_empty = self.batch_size.on_batch(batch, self.rules.batch);
        if let RxRing::Running(delivery) = &mut self.ring {
            delivery.on_batch(now, batch, &mut self.timers);
        }
        if let Some(timeout) = self.rules.stall_timeout {
            self.watchdog.on_delivered(now, batch.delivered, timeout, &mut self.timers);
        }
        if tap_empty {
            let backlog_grows = batch.read.frames > 0
                && self.waiting > self.rules.batch
                && self.surplus() == Surplus::Queue;
            let defer = backlog_grows && !self.rules.reads_at_once;
            self.intake.on_tap_empty(now, defer, &mut self.timers);
        }
    }

    /// A batch includes this. Frames are also read outside one, and restored in a take-over.
    pub fn on_waiting_changed(&mut self, now: Time, report: &WaitingReport) {
        self.waiting = report.frames;
        self.floods.on_report(now, report, &mut self.timers);
        if report.queued || !self.floods.list().is_empty() {
            self.timers.set(Timer::FreeFairQueue, now + HOLD_DOWN);
        }
    }

    fn on_timer(&mut self, now: Time, timer: Timer) {
        let timers = &mut self.timers;
        match (timer, &mut self.ring) {
            (Timer::Poll, RxRing::Running(delivery)) => delivery.polling.on_timer(now, timers),
            (Timer::GrowLimit, RxRing::Running(delivery)) => delivery.grow_limit(),
            (Timer::Oversize, RxRing::Running(delivery)) => delivery.oversize.on_timer(now, timers),
            (Timer::FloodReview, _) => self.floods.review(now, timers),
            (Timer::Stall, _) => {
                self.watchdog.on_stall(now, self.rules.stall_timeout.unwrap_or_default(), timers);
            }
            // The rules of the others ask whether they still run.
            _ => {}
        }
    }
}

/// The decision.
impl Policy {
    /// Runs the queue-wake logic. It follows every batch and every sleep, and returns what the next
    /// batch may do, if that is anything.
    pub fn decide(&mut self, now: Time, quota: Quota) -> Option<Budget> {
        while let Some(timer) = self.timers.pop_expired(now) {
            self.on_timer(now, timer);
        }
        self.stop_or_wake_delivery(now, quota);
        if !self.has_frames() {
            self.watch_guest(now);
            self.update_gso_fallback(now);
            return None;
        }
        let quota = quota.unwrap_or_default();
        let mut room = self.stop_or_wake_intake(quota);
        let health = self.health();
        self.watch_guest(now);
        // The watchdog judges by whether intake has stopped, and its verdict may wake that.
        if self.health() != health {
            room = self.stop_or_wake_intake(quota);
        }
        self.update_gso_fallback(now);
        self.budget(room, quota)
    }

    fn stop_or_wake_delivery(&mut self, now: Time, quota: Quota) {
        let has_frames = self.has_frames();
        let reason = match &mut self.ring {
            RxRing::Disabled => None,
            RxRing::Stopped | RxRing::Running(_) if self.blocked => Some(StopReason::Blocked),
            RxRing::Stopped => Some(StopReason::NoRing),
            RxRing::Running(delivery) => {
                let guests_reason = delivery.stop_or_wake(has_frames);
                if quota.is_ok() { guests_reason } else { Some(StopReason::RateLimit) }
            }
        };
        self.stop = if has_frames { reason } else { None };
        if self.stop.is_some() {
            self.batch_size.on_delay();
        }

        if let RxRing::Running(delivery) = &mut self.ring {
            delivery.on_decision(now, self.stop, has_frames, &mut self.timers);
        }
        if let (Some(StopReason::RateLimit), Err(due)) = (self.stop, quota) {
            self.timers.set(Timer::Rate, due);
            self.timers.set(Timer::EndShaping, now + HOLD_DOWN);
        }
    }

    /// Returns how many frames may be read.
    fn stop_or_wake_intake(&mut self, quota: Traffic) -> usize {
        let room = self.room_to_wait(quota);
        self.intake.stop_or_wake(room, self.stop.is_none(), &mut self.timers)
    }

    /// `docs/architecture.md` has the same as a table.
    fn room_to_wait(&self, quota: Traffic) -> Room {
        let batch = self.rules.batch;
        // The fair queue or a discard makes room for any number of frames.
        if self.surplus() != Surplus::Hold {
            return Room { frames: batch, is_worth_waking: true };
        }
        if self.delivery().is_some_and(Delivery::looks_past_oversize) {
            return Room { frames: batch.saturating_sub(self.waiting), is_worth_waking: true };
        }
        let may_wait = if self.batch_size.is_bulk() && self.waiting > 0 {
            // A large frame costs a second copy if it has to wait, and one is enough to go on with.
            0
        } else if let Some(delivery) = self.delivery() {
            batch.min(delivery.room_in_flight()).min(quota.frames)
        } else {
            batch
        };
        Room {
            frames: may_wait.saturating_sub(self.waiting),
            is_worth_waking: self.waiting <= batch / 2,
        }
    }

    /// Tells the watchdog who is waiting for whom.
    fn watch_guest(&mut self, now: Time) {
        let Some(timeout) = self.rules.stall_timeout else { return };
        let guest_is_clear = !self.has_frames()
            || self.stop == Some(StopReason::RateLimit)
            || matches!(self.ring, RxRing::Disabled);
        let holds_senders = self.rules.backlog == Backlog::Qdisc
            && match self.health() {
                Health::Normal => self.intake == Intake::Stopped,
                Health::Slow => self.waiting > 0,
                Health::Stalled => false,
            };
        if guest_is_clear {
            self.watchdog.on_guest_clear(now, timeout, &mut self.timers);
        } else {
            if self.stop.is_some() {
                self.watchdog.on_waiting(now, timeout, &mut self.timers);
            }
            if holds_senders {
                self.watchdog.on_holding(now, timeout, &mut self.timers);
            }
        }
        self.watchdog.judge(now, timeout, &mut self.timers);
    }

    fn update_gso_fallback(&mut self, now: Time) {
        let load = Load {
            stop: self.stop,
            intake_stopped: self.intake == Intake::Stopped,
            batch_size: &self.batch_size,
            drain_rate: self.delivery().map(|delivery| delivery.drain_rate).unwrap_or_default(),
        };
        self.gso_fallback.update(now, load, &mut self.timers);
    }

    /// The next batch, if there is `room` to read frames or a waiting frame can move.
    fn budget(&self, room: usize, quota: Traffic) -> Option<Budget> {
        let surplus = self.surplus();
        let can_move = self.stop.is_none() || matches!(surplus, Surplus::Discard(_));
        if room == 0 && (self.waiting == 0 || !can_move) {
            return None;
        }
        let frames = self.frames_to_offer().min(self.rules.batch).min(quota.frames);
        // A frame that is read only to wait for the rate would be out of the qdisc's reach.
        let bytes = if surplus == Surplus::Hold { quota.bytes } else { usize::MAX };
        let reads = room.min(self.batch_size.reads(bytes));
        let is_direct = self.waiting == 0 && self.batch_size.is_direct();
        let direct = if is_direct { room.min(frames) } else { 0 };
        let oversize = self.delivery().map_or(OversizeRule::Keep, |ring| ring.oversize.rule());
        Some(Budget { reads, direct, frames, quota, oversize, surplus })
    }

    fn frames_to_offer(&self) -> usize {
        let Some(delivery) = self.delivery() else { return 0 };
        if self.blocked {
            0
        } else if self.health() == Health::Stalled {
            // It may be waiting for more frames before it refills, so it gets any that fits.
            usize::MAX
        } else {
            delivery.frames_to_offer()
        }
    }

    fn delivery(&self) -> Option<&Delivery> {
        if let RxRing::Running(delivery) = &self.ring { Some(delivery) } else { None }
    }

    /// Whether frames wait in the backend, or may do so in the TAP.
    pub fn has_frames(&self) -> bool {
        self.waiting > 0 || self.intake != Intake::Empty
    }
}

/// What holds after a decision.
impl Policy {
    pub fn wait(&self) -> Wait {
        let kick = self.delivery().and_then(|delivery| {
            if self.health() == Health::Stalled {
                return Some(delivery.in_flight.kick_after(1));
            }
            match self.stop? {
                StopReason::InFlightLimit | StopReason::NoBuffers => delivery.awaited_kick(),
                StopReason::RateLimit | StopReason::NoRing | StopReason::Blocked => None,
            }
        });
        Wait { tap: self.intake == Intake::Empty, kick, deadline: self.deadline() }
    }

    /// The next decision is due by then.
    pub fn deadline(&self) -> Option<Time> {
        self.timers.next_wake_up()
    }

    /// Whether delivery waits for the guest to take frames.
    pub fn awaits_guest(&self) -> bool {
        matches!(self.stop, Some(StopReason::InFlightLimit | StopReason::NoBuffers))
    }

    pub fn rules(&self) -> Rules {
        self.rules
    }

    pub fn health(&self) -> Health {
        self.watchdog.health
    }

    pub fn surplus(&self) -> Surplus {
        if let RxRing::Disabled = self.ring {
            return Surplus::Discard(DropReason::QueueDisabled);
        }
        let queues = self.rules.queues(self.timers.is_running(Timer::EndShaping));
        match self.health() {
            Health::Normal if !queues => Surplus::Hold,
            Health::Normal | Health::Slow => Surplus::Queue,
            Health::Stalled => Surplus::Discard(DropReason::Stalled),
        }
    }

    /// `rate` is the limit in bits a second, if one looks at the size of frames.
    pub fn gso(&self, rate: Option<u64>) -> Gso {
        self.gso_fallback.gso(rate, &self.timers)
    }

    pub fn keeps_fair_queue(&self) -> bool {
        self.timers.is_running(Timer::FreeFairQueue)
    }

    /// The flows that are watched. Each [`WaitingReport`] has their loads in this order.
    pub fn floods(&self) -> &[Flood] {
        self.floods.list()
    }

    pub fn gauges(&self) -> Gauges {
        Gauges {
            health: self.health(),
            limit: self.delivery().and_then(|delivery| delivery.dql.limit()),
            stop: self.stop,
            intake_stopped: self.intake == Intake::Stopped,
            has_ring: self.delivery().is_some(),
        }
    }
}
