//! Every interleaving of the real gate and ledger with a model of the TAP and of a driver.
//!
//! The claim is that a waiting frame and a willing guest never both stay asleep: wherever no one
//! can move, every frame has reached the guest. Each step is one access to what the three share.
//! Their order is that of the program here; `ring::notify` tests the barriers that make it so.

use std::collections::HashSet;

use super::tests::{fixed, rules};
use super::*;
use crate::flow::Ledger;

const FRAMES: u16 = 5;
const RING: u16 = 4;
/// How often the worker's timer may fire while someone else could still move.
const EARLY_TIMERS: u8 = 2;
/// A worker that needs its timer more often than this makes no progress.
const MAX_TIMERS: u8 = 100;

#[derive(Clone, Copy, Debug)]
struct Setting {
    rules: Rules,
    /// The driver refills once this many buffers are free.
    refill_at: u16,
    buffers_per_frame: u16,
    /// Whether the driver shows that it has caught up.
    event_idx: bool,
    /// Whether the worker's deadlines are honoured.
    timers: bool,
}

/// The worker's next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Worker {
    Ask,
    Read(Grant),
    Deliver(Grant, Batch),
    RequestKick(Wait),
    SecondLook(Wait),
    Asleep(Wait),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    now: Instant,
    timers: u8,
    unsent: u16,
    in_tap: u16,

    gate: Gate,
    ledger: Ledger,
    worker: Worker,
    waiting: u16,

    /// The buffers posted so far, and the frames delivered and taken.
    avail: u16,
    delivered: u16,
    taken: u16,
    /// The index beyond which the worker wants a kick, and whether one is pending.
    kick_event: Option<u16>,
    kicked: bool,
    /// The driver has moved its index from here, and not yet decided whether to kick.
    deciding: Option<u16>,
}

impl World {
    fn new(setting: Setting) -> Self {
        let now = Instant::now();
        let mut gate = Gate::new(setting.rules, now);
        gate.ring_started(RING.into(), now);
        Self {
            now,
            timers: 0,
            unsent: FRAMES,
            in_tap: 0,
            gate,
            ledger: Ledger::new(RING, 0),
            worker: Worker::Ask,
            waiting: 0,
            avail: 0,
            delivered: 0,
            taken: 0,
            kick_event: None,
            kicked: false,
            deciding: None,
        }
    }

    fn sender(mut self) -> Option<Self> {
        self.unsent = self.unsent.checked_sub(1)?;
        self.in_tap += 1;
        Some(self)
    }

    fn driver(mut self, setting: Setting) -> Option<Self> {
        let free = RING + self.taken * setting.buffers_per_frame - self.avail;
        if let Some(old) = self.deciding.take() {
            self.kicked |= self.kick_event.is_some_and(|event| (old..self.avail).contains(&event));
        } else if free >= setting.refill_at {
            self.deciding = Some(self.avail);
            self.avail += free;
        } else if self.taken < self.delivered {
            self.taken += 1;
        } else {
            return None;
        }
        Some(self)
    }

    /// The steps of `Rx::poll` and of the event loop.
    fn worker(mut self, setting: Setting) -> Option<Self> {
        self.worker = match self.worker {
            Worker::Ask => {
                let caught_up = setting.event_idx && self.clone().driver(setting).is_none();
                self.gate.after_progress(self.ledger.look(self.avail, caught_up), self.now);
                self.gate.grant(self.now).map_or_else(Worker::RequestKick, Worker::Read)
            }
            Worker::Read(grant) => {
                let wanted = u16::try_from(grant.intake).unwrap();
                let (read, drained) = (wanted.min(self.in_tap), wanted > self.in_tap);
                (self.in_tap, self.waiting) = (self.in_tap - read, self.waiting + read);
                assert!(
                    grant.surplus != Surplus::Hold
                        || self.waiting <= setting.rules.batch.get().into()
                );
                Worker::Deliver(grant, Batch { read: read.into(), drained, ..Batch::default() })
            }
            Worker::Deliver(grant, mut batch) => {
                while batch.delivered < grant.delivery
                    && self.waiting > 0
                    && batch.shortage.is_none()
                {
                    if self.avail < (self.delivered + 1) * setting.buffers_per_frame {
                        batch.shortage = Some(Shortage::NoBuffer);
                    } else {
                        self.ledger.delivered(setting.buffers_per_frame);
                        (self.waiting, self.delivered) = (self.waiting - 1, self.delivered + 1);
                        batch.delivered += 1;
                    }
                }
                self.gate.after_batch(Batch { waiting: self.waiting.into(), ..batch }, self.now);
                Worker::Ask
            }
            Worker::RequestKick(wait) => {
                let point = wait.kick.map(|kick| self.ledger.kick_point(kick));
                self.kick_event = point.map(|(seen, count)| seen + count - 1);
                Worker::SecondLook(wait)
            }
            Worker::SecondLook(_) if self.kick_event.is_some_and(|event| self.avail > event) => {
                Worker::Ask
            }
            Worker::SecondLook(wait) => Worker::Asleep(wait),
            Worker::Asleep(wait) => {
                let readable = wait.tap && self.in_tap > 0;
                if readable {
                    self.gate.tap_became_readable();
                }
                (std::mem::take(&mut self.kicked) || readable).then_some(Worker::Ask)?
            }
        };
        Some(self)
    }

    fn timer(mut self) -> Option<Self> {
        let Worker::Asleep(wait) = self.worker else { return None };
        assert!(self.timers < MAX_TIMERS, "the worker wakes for ever: {self:#?}");
        (self.now, self.timers, self.worker) = (wait.deadline?, self.timers + 1, Worker::Ask);
        Some(self)
    }
}

/// Returns how many states there are.
fn explore(setting: Setting) -> usize {
    let (mut seen, mut open) = (HashSet::new(), vec![World::new(setting)]);
    while let Some(world) = open.pop() {
        if !seen.insert(world.clone()) {
            continue;
        }
        let before = open.len();
        open.extend(world.clone().sender());
        open.extend(world.clone().driver(setting));
        open.extend(world.clone().worker(setting));
        if setting.timers && (open.len() == before || world.timers < EARLY_TIMERS) {
            open.extend(world.clone().timer());
        }
        let asleep = open.len() == before;
        assert!(!asleep || world.taken == FRAMES, "all sleep, with {setting:?}: {world:#?}");
    }
    seen.len()
}

fn settings() -> impl Iterator<Item = Setting> {
    let limits = [LimitMode::Off, LimitMode::Auto, fixed(1), fixed(2), fixed(3)];
    let backlogs = [Backlog::Qdisc, Backlog::FairQueue];
    let drivers = [(1, 1), (2, 1), (4, 1), (2, 2), (4, 2)];
    itertools::iproduct!([1, 2, 3], limits, backlogs, drivers, [false, true]).map(
        |(batch, limit, backlog, (refill_at, buffers_per_frame), event_idx)| Setting {
            rules: Rules { backlog, ..rules(batch, limit) },
            refill_at,
            buffers_per_frame,
            event_idx,
            timers: true,
        },
    )
}

#[test]
fn a_waiting_frame_and_a_willing_guest_never_both_sleep() {
    let states: usize = settings().map(explore).sum();
    assert!(states > 100_000, "only {states} states");
}

/// A timer would hide a lost kick, at the cost of a delay.
#[test]
fn a_driver_that_refills_at_once_needs_no_timer() {
    let prompt = settings().filter(|setting| setting.refill_at == setting.buffers_per_frame);
    let states: usize = prompt.map(|setting| explore(Setting { timers: false, ..setting })).sum();
    assert!(states > 10_000, "only {states} states");
}
