//! From the TAP to the guest: decide, move a batch, complete. `event_loop` calls [`Rx::poll`].
//!
//! ```text
//! source (the TAP) --> waiting (in order, or in the fair queue) --> guest (its ring)
//! ```
//!
//! Invariant: the three only move frames, and count each one that is dropped. Every decision is the
//! [`Policy`]'s.

mod guest;
mod metrics;
mod slots;
mod source;
mod waiting;

use std::io;
use std::time::{Duration, Instant};

pub use guest::Guest;
use metrics::Metrics;
use source::Source;
use waiting::Waiting;

use super::pair_config::{PairConfig, RingId};
use super::shared::Status;
use super::turn::{Turn, Work};
use crate::offload::Coalescing;
use crate::rate_limit::TokenCache;
use crate::ring::Ring;
use crate::rx_policy::{
    BatchOutcome, Budget, InFlight, Kick, Observation, Policy, RingState, Rules,
};
use crate::stats::{DropReason, RxStats};
use crate::take_over::PolicyState;
use crate::tap_io::QueueIo;

/// The longest that one flush or drain reads, in case frames keep coming. The longest ring of a TAP
/// takes a small part of that.
const MAX_FLUSH: Duration = Duration::from_millis(500);

/// What ends the sleep after a turn: the first of these to come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sleep {
    pub tap: bool,
    pub kick: Option<Kick>,
    pub deadline: Option<Instant>,
}

/// The receive path of one pair. It outlives the guest's rings.
pub struct Rx<'s> {
    rules: Rules,
    policy: Policy,
    tokens: TokenCache,
    source: Source<'s>,
    waiting: Waiting<'s>,
    metrics: Metrics<'s>,
    stats: &'s RxStats,
    /// When the policy last decided, and whether the TAP has been reported readable since.
    decided: Instant,
    tap_readable: bool,
    /// What the last turn ended on, and a change that the control thread has yet to be told.
    sleep: Sleep,
    status: Status,
    status_changed: bool,
    /// The RX ring that the policy's state is about. After a take-over its id is not known.
    ring: Option<RingId>,
    /// The frames in that ring, kept here while the worker is paused.
    in_flight: Option<InFlight>,
}

impl<'s> Rx<'s> {
    pub fn new(pair: usize, rules: Rules, coalescing: Coalescing, stats: &'s RxStats) -> Self {
        Self {
            rules,
            policy: Policy::new(rules),
            tokens: TokenCache::default(),
            source: Source::new(pair, coalescing, stats),
            waiting: Waiting::new(rules.batch, stats),
            metrics: Metrics::new(pair, stats),
            stats,
            decided: Instant::now(),
            tap_readable: false,
            sleep: Sleep::default(),
            status: Status::default(),
            status_changed: false,
            ring: None,
            in_flight: None,
        }
    }

    pub fn set_rules(&mut self, rules: Rules) {
        if rules != self.rules {
            self.rules = rules;
            self.policy = std::mem::take(&mut self.policy).with_rules(rules);
        }
    }

    /// Where batches of frames are read to.
    pub fn slot_memory(&mut self) -> &mut [u8] {
        self.waiting.slots().memory()
    }

    /// Moves batches until the policy gives no budget, or TX is due its turn.
    pub fn poll(
        &mut self,
        tap: &mut QueueIo,
        mut guest: Option<&mut Guest<'_>>,
    ) -> io::Result<Turn> {
        let mut total = Work::default();
        while let Some(budget) = self.decide(guest.as_deref_mut(), total.ends_turn()) {
            let (batch, work) = self.move_frames(budget, tap, guest.as_deref_mut())?;
            self.policy.complete(batch);
            total.add_batch(work);
        }
        Ok(total.into())
    }

    /// Returns no budget at the end of a turn, and notes the rest of the decision then.
    fn decide(&mut self, mut guest: Option<&mut Guest<'_>>, yields: bool) -> Option<Budget> {
        let now = Instant::now();
        let seen = Observation {
            elapsed: now - std::mem::replace(&mut self.decided, now),
            tap_readable: std::mem::take(&mut self.tap_readable),
            progress: guest.as_deref_mut().map(Guest::progress).unwrap_or_default(),
            rate: self.tokens.bits_per_second(),
            quota: self.tokens.quota(now).map_err(|due| due - now),
        };
        let decision = self.policy.decide(seen);
        self.metrics.observe(seen);
        self.metrics.record(decision.gauges, self.waiting.len());
        decision.budget.filter(|_| !yields).or_else(|| {
            let deadline = decision.wait.timeout.and_then(|timeout| now.checked_add(timeout));
            self.sleep = Sleep { tap: decision.wait.tap, kick: decision.wait.kick, deadline };
            self.status_changed |= self.status.update(&decision, || guest.map_or(0, Guest::room));
            if !decision.keeps_fair_queue {
                self.waiting.free_fair_queue();
            }
            None
        })
    }

    fn move_frames(
        &mut self,
        budget: Budget,
        tap: &mut QueueIo,
        mut guest: Option<&mut Guest<'_>>,
    ) -> io::Result<(BatchOutcome, Work)> {
        let intake = self.source.read(tap, budget, self.waiting.slots(), guest.as_deref_mut())?;
        let offered = self.waiting.deliver(budget, guest.as_deref_mut(), self.decided);
        let delivered = guest.map(Guest::publish).unwrap_or_default();
        self.tokens.spend(delivered, self.decided);
        let batch = BatchOutcome {
            read: intake.work.frames,
            read_bytes: intake.work.bytes,
            tap_empty: intake.tap_empty,
            delivered: delivered.frames,
            head_moved: offered.head_moved,
            shortage: offered.shortage,
            ..self.waiting.report(self.policy.floods())
        };
        Ok((batch, intake.work.max(offered.work)))
    }

    pub fn sleep(&self) -> Sleep {
        self.sleep
    }

    pub fn tap_became_readable(&mut self) {
        self.tap_readable = true;
    }

    /// The ring has just been blocked for `time`. For the policy that takes none.
    pub fn skip_blocked_time(&mut self, time: Duration) {
        self.decided += time.min(self.decided.elapsed());
        self.policy.retry_delivery();
    }

    /// The guest's health and the settings for the TAP, if they have changed since the last call.
    pub fn take_status(&mut self) -> Option<Status> {
        std::mem::take(&mut self.status_changed).then(|| self.status.clone())
    }

    /// Takes the RX ring of a new configuration, if that has one. What the policy has learnt about
    /// a ring outlives a change of memory or of descriptors.
    pub fn attach<'a>(
        &mut self,
        config: &PairConfig,
        ring: Option<(RingId, Ring<'a>)>,
    ) -> Option<Guest<'a>>
    where
        's: 'a,
    {
        self.tokens = TokenCache::new(&config.limits.to_guest, Instant::now());
        self.source.set_tenant(config.tenant.clone());
        let (known, in_flight) = (self.ring.take(), self.in_flight.take());
        let Some((id, ring)) = ring else {
            let state = if config.discard_rx { RingState::Disabled } else { RingState::Stopped };
            self.policy.set_ring(state);
            return None;
        };
        self.ring = Some(id);
        let in_flight = in_flight.filter(|_| known.is_none_or(|known| known == id));
        let in_flight = in_flight.unwrap_or_else(|| {
            let (size, event_idx) = (ring.size(), ring.has_event_idx());
            self.policy.set_ring(RingState::Running { size, event_idx });
            InFlight::new(size, ring.next_avail(), ring.is_unused())
        });
        Some(Guest::new(ring, config.format, in_flight, self.stats))
    }

    /// Lets go of the ring when the worker pauses.
    pub fn detach(&mut self, guest: Option<Guest<'_>>) {
        self.in_flight = guest.map(Guest::into_in_flight);
    }

    /// Reads the TAP until it is empty, or until a further frame might be dropped.
    pub fn drain(&mut self, tap: &mut QueueIo) -> io::Result<()> {
        let start = Instant::now();
        while self.waiting.has_room(self.rules.batch) {
            self.waiting.enqueue(None, start);
            let intake = self.source.stage(tap, self.rules.batch, self.waiting.slots())?;
            if intake.tap_empty || start.elapsed() >= MAX_FLUSH {
                break;
            }
        }
        self.recount();
        Ok(())
    }

    /// Gives up the waiting frames, oldest first. They still count as held.
    pub fn take_snapshot(&mut self) -> (Vec<Vec<u8>>, PolicyState) {
        let (policy, in_flight) = (self.policy.clone(), self.in_flight.clone());
        let policy_state = PolicyState { policy, in_flight, elapsed: self.decided.elapsed() };
        (self.waiting.take_all(Instant::now()), policy_state)
    }

    /// Takes such frames, when none waits. For the policy, no time has passed since
    /// `take_snapshot`. A state that it cannot have had costs only what it has learnt.
    pub fn restore_snapshot(
        &mut self,
        frames: impl Iterator<Item = impl AsRef<[u8]>>,
        policy_state: Option<PolicyState>,
    ) {
        let now = Instant::now();
        frames.for_each(|frame| self.waiting.push(frame.as_ref(), now));
        if let Some(PolicyState { policy, elapsed, in_flight }) =
            policy_state.filter(PolicyState::is_plausible)
        {
            (self.policy, self.ring) = (policy.with_rules(self.rules), None);
            (self.in_flight, self.metrics.gauges) = (in_flight, self.policy.gauges());
            self.decided = now.checked_sub(elapsed).unwrap_or(now);
        }
        self.recount();
    }

    fn recount(&mut self) {
        self.policy.complete(self.waiting.report(self.policy.floods()));
        self.metrics.record(self.policy.gauges(), self.waiting.len());
    }

    /// Discards all frames, those in the TAP too, and starts afresh.
    pub fn flush(&mut self, tap: &mut QueueIo, reason: DropReason) -> io::Result<()> {
        let start = Instant::now();
        self.waiting.discard(reason);
        loop {
            let intake = self.source.stage(tap, self.rules.batch, self.waiting.slots())?;
            self.waiting.discard(reason);
            if intake.tap_empty || start.elapsed() >= MAX_FLUSH {
                break;
            }
        }
        (self.policy, self.in_flight) = (Policy::new(self.rules), None);
        self.decide(None, true);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
