//! When the guest's ring takes frames: the stop and the wake of delivery.
//!
//! Delivery stops at the limit on frames in flight, and wakes once a quarter of that limit is free.
//! It also stops when a frame does not fit the guest's buffers, and wakes once the guest posts one.

use std::time::Duration;

use super::dql::Dql;
use super::drain_rate::{DrainRate, LONGEST_GAP};
use super::in_flight::{InFlight, Progress};
use super::oversize::Oversize;
use super::polling::Polling;
use super::timers::{Time, Timer, TimerTable};
use super::types::{BatchOutcome, Kick, LimitMode, NewRing, OversizeRule, RingView, Shortage};
use crate::stats::StopReason;

/// The least wait before the limit grows for a refill: above the jitter of a guest's scheduler.
const LEAST_WAIT_FOR_REFILL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum State {
    Open,
    AtLimit,
    /// The first waiting frame did not fit, and no buffer has come since.
    NoBuffers(Shortage),
}

/// All that is known about one RX ring, from its start to its next stop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Delivery {
    state: State,
    pub(super) in_flight: InFlight,
    pub(super) dql: Dql,
    pub(super) drain_rate: DrainRate,
    pub(super) polling: Polling,
    pub(super) oversize: Oversize,
}

impl Delivery {
    /// The timers that end with the ring.
    pub const TIMERS: [Timer; 4] = [Timer::Poll, Timer::GrowLimit, Timer::Slack, Timer::Oversize];

    pub fn new(ring: NewRing, limit: LimitMode) -> Self {
        Self {
            state: State::Open,
            in_flight: InFlight::new(ring),
            dql: Dql::new(limit, ring.size.into()),
            drain_rate: DrainRate::default(),
            polling: Polling::default(),
            oversize: Oversize::new(ring.event_idx),
        }
    }

    /// Takes a look at the ring, while so many frames are `waiting` for it.
    pub fn on_ring_seen(
        &mut self,
        now: Time,
        view: RingView,
        waiting: usize,
        timers: &mut TimerTable,
    ) -> Progress {
        let progress = self.in_flight.observe(view);
        if progress.consumed > 0 {
            self.drain_rate.on_consumed(now, progress.consumed);
            self.adapt_limit(now, progress, waiting, timers);
            if view.caught_up {
                self.dql.on_caught_up();
            }
        }
        if progress.refilled {
            self.on_new_buffers(timers);
        }
        self.oversize.set_idle(view.caught_up || self.in_flight.is_replenished());
        progress
    }

    /// The guest has taken frames. That says something about the limit only if others were held back.
    fn adapt_limit(
        &mut self,
        now: Time,
        progress: Progress,
        waiting: usize,
        timers: &mut TimerTable,
    ) {
        let in_ring = self.in_flight.len();
        let slack = match self.state {
            State::Open => return,
            State::AtLimit => {
                self.polling.on_consumed(now, in_ring == 0);
                // The wait for the guest begins anew.
                timers.stop(Timer::GrowLimit);
                in_ring
            }
            // The frames that lack only buffers count too.
            State::NoBuffers(_) => in_ring + waiting.min(self.dql.room(in_ring)),
        };
        if slack == 0 {
            self.dql.on_starved(now, progress.refilled, self.drain_rate, timers);
        } else {
            self.dql.on_slack(now, slack, self.drain_rate, timers);
        }
    }

    /// The guest has posted buffers, or some that it has posted can now be reached.
    pub fn on_new_buffers(&mut self, timers: &mut TimerTable) {
        self.oversize.restart(timers);
        if let State::NoBuffers(_) = self.state {
            self.state = State::Open;
        }
    }

    pub fn on_batch(&mut self, now: Time, batch: &BatchOutcome<'_>, timers: &mut TimerTable) {
        if !batch.buffers.is_empty() {
            self.in_flight.on_delivered(batch.buffers);
            self.oversize.restart(timers);
        }
        if let Some(shortage) = batch.shortage {
            self.state = State::NoBuffers(shortage);
            if let Shortage::TooFew(_) = shortage {
                self.oversize.on_too_few(now, timers);
            }
        } else if let State::NoBuffers(_) = self.state
            && (batch.head_moved || batch.waiting.frames == 0)
        {
            self.state = State::Open;
        }
    }

    /// [`Timer::GrowLimit`] has expired.
    pub fn grow_limit(&mut self) {
        self.dql.grow_for_refill(self.in_flight.len());
        self.state = State::Open;
    }

    /// Returns why the ring takes no frame now. As in the kernel, delivery does not wake for the
    /// first free place, so that batches stay batches.
    pub fn stop_or_wake(&mut self, has_frames: bool) -> Option<StopReason> {
        let in_ring = self.in_flight.len();
        let wakes = match self.state {
            State::AtLimit => self.dql.awaited(in_ring) == 0,
            State::NoBuffers(Shortage::TooFew(kept_by)) => self.oversize.rule() > kept_by,
            State::NoBuffers(Shortage::NoBuffer) | State::Open => false,
        };
        if wakes {
            self.state = State::Open;
        }
        if self.state == State::Open && has_frames && self.dql.room(in_ring) == 0 {
            self.state = State::AtLimit;
        }
        match self.state {
            State::Open => None,
            State::AtLimit => Some(StopReason::InFlightLimit),
            State::NoBuffers(_) => Some(StopReason::NoBuffers),
        }
    }

    /// Runs the timers and the measure that belong to the pair's present reason for a `stop`.
    pub fn on_decision(
        &mut self,
        now: Time,
        stop: Option<StopReason>,
        has_frames: bool,
        timers: &mut TimerTable,
    ) {
        match stop {
            Some(StopReason::InFlightLimit) => {
                self.drain_rate.on_offer(now, true);
                if !timers.is_running(Timer::GrowLimit) {
                    self.begin_wait_at_limit(now, timers);
                }
                return;
            }
            Some(StopReason::NoBuffers) => self.drain_rate.on_offer(now, true),
            None if has_frames => self.drain_rate.on_offer(now, false),
            Some(StopReason::RateLimit | StopReason::NoRing | StopReason::Blocked) | None => {
                self.drain_rate.on_lull()
            }
        }
        timers.stop(Timer::GrowLimit);
        let awaits_idle_driver = stop == Some(StopReason::NoBuffers)
            && self.state != State::NoBuffers(Shortage::NoBuffer)
            && self.oversize.needs_polling();
        if !awaits_idle_driver {
            timers.stop(Timer::Poll);
        } else if !timers.is_running(Timer::Poll) {
            self.polling.start(now, Duration::ZERO, timers);
        }
    }

    fn begin_wait_at_limit(&mut self, now: Time, timers: &mut TimerTable) {
        let patience = (4 * self.drain_rate.interval()).clamp(LEAST_WAIT_FOR_REFILL, LONGEST_GAP);
        timers.set(Timer::GrowLimit, now + patience);
        if self.polling.relies_on_kicks() {
            timers.stop(Timer::Poll);
        } else {
            let expected = self.drain_rate.time_for(self.dql.awaited(self.in_flight.len()));
            self.polling.start(now, expected, timers);
        }
    }

    /// How many more frames may be in flight, whether in the ring or waiting for buffers.
    pub fn room_in_flight(&self) -> usize {
        if self.state == State::AtLimit { 0 } else { self.dql.room(self.in_flight.len()) }
    }

    /// How many frames the next batch may offer the guest.
    pub fn frames_to_offer(&self) -> usize {
        if self.state == State::Open {
            self.room_in_flight()
        } else {
            self.looks_past_oversize().into()
        }
    }

    /// Whether an oversize frame is given up as soon as one that fits is found behind it.
    pub fn looks_past_oversize(&self) -> bool {
        self.state == State::NoBuffers(Shortage::TooFew(OversizeRule::DropIfInTheWay))
    }

    /// The kick that would wake delivery.
    pub fn awaited_kick(&self) -> Option<Kick> {
        match self.state {
            State::Open => None,
            State::AtLimit => {
                Some(self.in_flight.kick_after(self.dql.awaited(self.in_flight.len())))
            }
            State::NoBuffers(_) => Some(self.in_flight.kick_after(1)),
        }
    }
}
