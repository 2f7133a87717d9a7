//! The real policy and in-flight tracker, in a model of the TAP, the worker and a driver.
//!
//! Each step is one access to what these share. Their order is that of the program here;
//! `ring::notify` tests the barriers that make it so. The steps assert what must hold throughout.

use std::collections::VecDeque;

use super::*;
use crate::aqm::{FlowLoad, FlowLoads};
use crate::packet::Signature;
use crate::rx_policy::oversize::BLIND_GRACE;

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub rules: Rules,
    /// The size of the ring, and the driver's buffers: how many, and how long.
    pub ring: u16,
    pub buffer_len: usize,
    /// The driver refills once this many buffers are free.
    pub refill_at: u16,
    pub event_idx: bool,
    /// The time that the limit on the rate gives a frame.
    pub frame_time: Option<Duration>,
}

/// A frame in the TAP becomes `segments` frames for the guest, of so many `buffers` each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub segments: usize,
    pub buffers: u16,
}

/// The worker's next step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Worker {
    Decide { tap_readable: bool },
    Read(Budget),
    Deliver(Budget, Box<BatchOutcome>),
    RequestKick(Wait),
    Recheck(Wait),
    Asleep(Wait),
}

const DECIDE: Worker = Worker::Decide { tap_readable: false };

/// The guest's side of the ring. The counts are of buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Driver {
    posted: u16,
    used: u16,
    taken: u16,
    /// The index beyond which the worker wants a kick, and whether one is pending.
    kick_event: Option<u16>,
    kicked: bool,
    /// The driver has moved its index from here, and not yet decided whether to kick.
    deciding: Option<u16>,
}

impl Driver {
    fn step(mut self, setting: Setting) -> Option<Self> {
        let free = setting.ring + self.taken - self.posted;
        if let Some(old) = self.deciding.take() {
            self.kicked |= self.kick_event.is_some_and(|event| (old..self.posted).contains(&event));
        } else if free >= setting.refill_at {
            (self.deciding, self.posted) = (Some(self.posted), self.posted + free);
        } else if self.taken < self.used {
            self.taken += 1;
        } else {
            return None;
        }
        Some(self)
    }

    fn room(self) -> u16 {
        self.posted - self.used
    }

    /// The room that it will have if it gets all the time it wants, and no frame.
    fn eventual_room(self, setting: Setting) -> u16 {
        self.step(setting).map_or(self.room(), |next| next.eventual_room(setting))
    }
}

/// What the time has really gone on, as far as it matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Truth {
    /// All time in which frames waited although the ring ran and the rate allowed one.
    guests: Duration,
    /// How long the driver has shown no new buffer, and the ring has been stopped.
    busy: Duration,
    paused: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub policy: Policy,
    /// There is none while the ring is stopped.
    pub in_flight: Option<InFlight>,
    worker: Worker,
    /// The time since the last decision, and until the limit on the rate allows a frame.
    elapsed: Duration,
    owed: Duration,
    tap: VecDeque<Frame>,
    waiting: VecDeque<u16>,
    driver: Driver,
    truth: Truth,
}

impl World {
    pub fn new(setting: Setting) -> Self {
        let mut world = Self {
            policy: Policy::new(setting.rules),
            in_flight: None,
            worker: DECIDE,
            elapsed: Duration::ZERO,
            owed: Duration::ZERO,
            tap: VecDeque::new(),
            waiting: VecDeque::new(),
            driver: Driver::default(),
            truth: Truth::default(),
        };
        world.start_ring(setting);
        world
    }

    pub fn send(&mut self, frame: Frame) {
        self.tap.push_back(frame);
    }

    /// Returns false if the driver has nothing to do.
    pub fn step_driver(&mut self, setting: Setting) -> bool {
        self.driver.step(setting).map(|driver| self.driver = driver).is_some()
    }

    /// The steps of `Rx::poll` and of the event loop. Returns false if the worker sleeps on.
    pub fn step_worker(&mut self, setting: Setting) -> bool {
        self.worker = match self.worker.clone() {
            Worker::Decide { tap_readable } => self.decide(tap_readable, setting),
            Worker::Read(budget) => Worker::Deliver(budget, self.read(budget, setting).into()),
            Worker::Deliver(budget, batch) => {
                let batch = self.deliver(budget, *batch, setting);
                self.policy.complete(batch);
                DECIDE
            }
            Worker::RequestKick(wait) => {
                let request = self.in_flight.as_ref().zip(wait.kick);
                let point = request.map(|(in_flight, kick)| in_flight.kick_point(kick));
                self.driver.kick_event = point.map(|(seen, count)| seen + count - 1);
                Worker::Recheck(wait)
            }
            Worker::Recheck(wait) => match self.driver.kick_event {
                Some(event) if self.driver.posted > event => DECIDE,
                _ => Worker::Asleep(wait),
            },
            Worker::Asleep(wait) => {
                let tap_readable = wait.tap && !self.tap.is_empty();
                if !std::mem::take(&mut self.driver.kicked) && !tap_readable {
                    return false;
                }
                Worker::Decide { tap_readable }
            }
        };
        true
    }

    fn decide(&mut self, tap_readable: bool, setting: Setting) -> Worker {
        let caught_up = setting.event_idx && self.driver.step(setting).is_none();
        let look = |in_flight: &mut InFlight| in_flight.observe(self.driver.posted, caught_up);
        let progress = self.in_flight.as_mut().map(look).unwrap_or_default();
        if progress.refilled {
            self.truth.busy = Duration::ZERO;
        }
        let decision = self.policy.decide(Observation {
            elapsed: std::mem::take(&mut self.elapsed),
            tap_readable,
            progress,
            rate: setting.frame_time.map(|_| 1),
            quota: match setting.frame_time {
                None => Ok(Traffic::UNLIMITED),
                Some(_) if self.owed.is_zero() => Ok(Traffic { frames: 2, ..Traffic::UNLIMITED }),
                Some(_) => Err(self.owed),
            },
        });
        let reached = |time| setting.rules.stall_timeout.is_some_and(|timeout| time >= timeout);
        let deserved = match decision.gauges.health {
            Health::Normal => true,
            Health::Slow => reached(self.truth.guests),
            Health::Stalled => reached(self.truth.guests) || reached(self.truth.paused),
        };
        assert!(deserved, "our own time has counted against the guest: {setting:?} {self:#?}");
        if decision.gauges.health != Health::Stalled && self.in_flight.is_some() {
            self.truth.paused = Duration::ZERO;
        }
        decision.budget.map_or(Worker::RequestKick(decision.wait), Worker::Read)
    }

    fn read(&mut self, budget: Budget, setting: Setting) -> BatchOutcome {
        let holds = budget.surplus == Surplus::Hold;
        assert!(!holds || budget.reads == 0 || self.waiting.len() < setting.rules.batch);
        let read = budget.reads.min(self.tap.len());
        let mut batch =
            BatchOutcome { read, tap_empty: read < budget.reads, ..BatchOutcome::default() };
        for Frame { segments, buffers } in self.tap.drain(..read) {
            batch.read_bytes += segments * usize::from(buffers) * setting.buffer_len;
            batch.added += segments - 1;
            self.waiting.extend(std::iter::repeat_n(buffers, segments));
        }
        batch
    }

    /// What `Waiting::deliver` does, with a fair queue that keeps the order and drops nothing.
    fn deliver(
        &mut self,
        budget: Budget,
        mut batch: BatchOutcome,
        setting: Setting,
    ) -> BatchOutcome {
        let discards = matches!(budget.surplus, Surplus::Discard(_));
        for _ in 0..budget.frames.min(self.waiting.len()) {
            let (buffers, room) = (self.waiting[0], self.driver.room());
            let rule = if batch.delivered == 0 { budget.oversize } else { OversizeRule::Keep };
            if buffers <= room {
                self.in_flight.as_mut().expect("a stopped ring is left alone").delivered(buffers);
                self.driver.used += buffers;
                self.owed += setting.frame_time.unwrap_or_default();
                batch.delivered += 1;
            } else if !discards {
                batch.shortage = match (room, rule) {
                    (0, _) => Some(Shortage::NoBuffer),
                    (_, OversizeRule::Drop) => None,
                    (_, OversizeRule::DropIfInTheWay) if self.one_fits(room) => None,
                    _ => Some(Shortage::TooFew(rule)),
                };
                if batch.shortage.is_some() {
                    break;
                }
                let looks_idle = !setting.event_idx && self.truth.busy >= BLIND_GRACE;
                let hopeless = buffers > self.driver.eventual_room(setting);
                assert!(
                    hopeless || looks_idle,
                    "the guest could have taken it: {setting:?} {self:#?}"
                );
            }
            self.waiting.pop_front();
            batch.head_moved = true;
        }
        if discards {
            self.waiting.clear();
        }
        (batch.waiting, batch.queued) = (self.waiting.len(), budget.surplus == Surplus::Queue);
        if batch.queued {
            let [arrived, served, backlog] =
                [batch.read, batch.delivered, batch.waiting].map(|frames| frames as u64);
            batch.floods = FlowLoads::default().map(|_| FlowLoad { arrived, served, backlog });
            batch.overflowed = (backlog > 100).then(|| Signature::of(&[0; 60]));
        }
        batch
    }

    fn one_fits(&self, room: u16) -> bool {
        self.waiting.iter().any(|buffers| *buffers <= room)
    }

    /// For how long the worker will sleep if nothing wakes it.
    pub fn timeout(&self) -> Option<Duration> {
        let Worker::Asleep(wait) = self.worker else { return None };
        Some(wait.timeout?.saturating_sub(self.elapsed))
    }

    /// Time passes in which the driver does nothing, and the worker all that it can.
    pub fn pass(&mut self, mut time: Duration, setting: Setting) {
        while !time.is_zero() {
            self.settle_worker(setting);
            let step = self.timeout().map_or(time, |timeout| timeout.min(time));
            self.sleep(step);
            time -= step;
        }
    }

    pub fn settle_worker(&mut self, setting: Setting) {
        let slept = (0..100_000).any(|_| !self.step_worker(setting));
        assert!(slept && self.timeout() != Some(Duration::ZERO), "it spins: {setting:?} {self:#?}");
    }

    pub fn sleep(&mut self, time: Duration) {
        if self.in_flight.is_none() {
            self.truth.paused += time;
        } else if !self.waiting.is_empty() || !self.tap.is_empty() {
            self.truth.guests += time.saturating_sub(self.owed);
        }
        self.truth.busy = (self.truth.busy + time).min(BLIND_GRACE);
        (self.elapsed, self.owed) = (self.elapsed + time, self.owed.saturating_sub(time));
        if self.timeout() == Some(Duration::ZERO) {
            self.worker = DECIDE;
        }
    }

    /// Whether the worker is between two batches, where the control thread may pause it.
    pub fn can_pause(&self) -> bool {
        matches!(self.worker, Worker::Asleep(_) | DECIDE)
    }

    /// The front end stops the ring for a time, or for none.
    pub fn restart_ring(&mut self, pause: Duration, setting: Setting) {
        if !pause.is_zero() {
            self.policy.set_ring(RingState::Stopped);
            (self.in_flight, self.worker) = (None, DECIDE);
            self.pass(pause, setting);
        }
        self.start_ring(setting);
    }

    fn start_ring(&mut self, setting: Setting) {
        let Setting { ring, event_idx, .. } = setting;
        self.policy.set_ring(RingState::Running { size: ring, event_idx });
        self.in_flight = Some(InFlight::new(ring, self.driver.used, self.driver.used == 0));
        self.worker = DECIDE;
    }

    /// The policy is pure, so a successor with the same state makes the same decisions.
    pub fn check_take_over(&self, setting: Setting) {
        let mut bytes = Vec::new();
        ciborium::into_writer(&(&self.policy, &self.in_flight), &mut bytes).unwrap();
        let (policy, in_flight): (Policy, _) = ciborium::from_reader(&bytes[..]).unwrap();
        assert!(policy.is_plausible() && self.in_flight.iter().all(InFlight::is_plausible));
        assert_eq!(
            (&policy.with_rules(setting.rules), &in_flight),
            (&self.policy, &self.in_flight)
        );
    }

    /// No one can move. Only frames that do not fit may be left, and those behind a batch of them,
    /// and only for a driver that does not show that it is idle.
    pub fn check_rest(&self, setting: Setting) {
        let blocked = !setting.event_idx
            && !self.one_fits(self.driver.room())
            && (self.tap.is_empty() || self.waiting.len() > setting.rules.batch / 2);
        let done = self.tap.is_empty() && self.waiting.is_empty();
        assert!(done || blocked, "all sleep: {setting:?} {self:#?}");
    }
}
