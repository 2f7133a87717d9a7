//! A policy with a clock and a ring, to which a test says what happens.

use super::*;

/// What a batch has done. Each frame fills one buffer.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub read: usize,
    pub delivered: usize,
    pub len: usize,
    pub added: usize,
    pub tap_empty: bool,
    pub waiting: usize,
    pub shortage: Option<Shortage>,
}

/// A batch after which `waiting` frames lack buffers.
pub fn starved(delivered: usize, waiting: usize) -> Batch {
    Batch { delivered, waiting, shortage: Some(Shortage::NoBuffer), ..Batch::default() }
}

pub fn delivered(frames: usize) -> Batch {
    Batch { delivered: frames, ..Batch::default() }
}

/// A [`Wait`], counted from the present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sleep {
    pub tap: bool,
    pub kick_after: Option<u16>,
    pub timeout: Option<Duration>,
}

pub struct Script {
    pub policy: Policy,
    pub now: Time,
    pub view: RingView,
    pub quota: Quota,
}

impl Script {
    /// The TAP has frames, and the batches have grown to their full size.
    pub fn flooded(rules: Rules) -> Self {
        let view = RingView { avail_index: 0, caught_up: false };
        let (policy, quota) = (Policy::new(rules), Ok(Traffic::UNLIMITED));
        let mut script = Self { policy, now: Time::START, view, quota };
        script.start_ring(true, false);
        script.policy.on_tap_readable();
        (0..8).for_each(|_| script.batch(Batch { read: 1, ..Batch::default() }));
        script
    }

    pub fn start_ring(&mut self, event_idx: bool, unused: bool) {
        let next_avail = self.view.avail_index;
        self.policy.on_ring_started(NewRing { size: 1024, event_idx, next_avail, unused });
    }

    pub fn batch(&mut self, batch: Batch) {
        let waiting =
            WaitingReport { frames: batch.waiting, added: batch.added, ..WaitingReport::default() };
        let outcome = BatchOutcome {
            read: traffic(batch.read, batch.len),
            tap_empty: batch.tap_empty,
            delivered: traffic(batch.delivered, batch.len),
            buffers: &vec![1; batch.delivered],
            head_moved: batch.delivered > 0,
            shortage: batch.shortage,
            waiting,
        };
        self.policy.on_batch(self.now, &outcome);
    }

    /// The guest posts so many buffers, each in place of a frame if it has had one.
    pub fn post(&mut self, buffers: usize) -> &mut Self {
        self.view.avail_index = self.view.avail_index.wrapping_add(buffers.try_into().unwrap());
        self
    }

    /// The decision after some `time`.
    pub fn after(&mut self, time: Duration) -> Result<Budget, Sleep> {
        self.now = self.now + time;
        self.policy.on_ring_seen(self.now, self.view);
        self.policy.decide(self.now, self.quota).ok_or_else(|| {
            let Wait { tap, kick, deadline } = self.policy.wait();
            let timeout = deadline.map(|deadline| deadline - self.now);
            Sleep { tap, kick_after: kick.map(|kick| kick.buffers), timeout }
        })
    }

    /// The first budget within a minute, and the time slept until then.
    pub fn first_budget(&mut self) -> Option<(Budget, Duration)> {
        let (start, mut timeout) = (self.now, NOW);
        while self.now - start <= 60 * SECOND {
            match self.after(timeout) {
                Ok(budget) => return Some((budget, self.now - start)),
                Err(sleep) => timeout = sleep.timeout?,
            }
        }
        None
    }
}
