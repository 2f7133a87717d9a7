//! A driver that keeps to the rules: every order of steps for small sizes, and seeded ones for real
//! sizes.
//!
//! The [model](super::model) checks throughout, also across pauses and take-overs, that:
//! - a waiting frame and a willing guest never both stay asleep;
//! - no frame is dropped as oversize that the guest could have taken;
//! - time spent on our own reasons never counts against the guest.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use itertools::iproduct;

use super::driver::{Memory, Shape};
use super::model::{Frame, Model, Rig, Setting, State, Worker};
use super::*;
use crate::rx_policy::{Backlog, Health};

const SMALL: Frame = Frame::Plain(1);
const DOUBLE: Frame = Frame::Plain(2);
const TRIPLE: Frame = Frame::Plain(3);

/// What may happen once in a history, at any step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Event {
    /// The worker's timer fires although someone else could move.
    EarlyTimer,
    /// The driver does nothing for so long, and the worker's timers are so late.
    Busy(Duration, Duration),
    /// The front end stops the ring for so long.
    Pause(Duration),
    TakeOver,
}

impl Event {
    /// Returns false if it cannot happen now.
    fn happen(self, model: &mut Model<'_>) -> bool {
        if !model.can_pause() {
            return false;
        }
        match self {
            Self::EarlyTimer => return model.proceed(fire_timer),
            Self::Busy(time, late) => model.proceed(|worker| worker.pass(time, late)),
            Self::Pause(time) => {
                model.stop_ring();
                model.resume(|worker| worker.pass(time, Duration::ZERO));
                model.start_ring();
                model.resume(|_| ());
            }
            Self::TakeOver => {
                model.take_over();
                model.resume(|_| ());
            }
        }
        true
    }
}

fn fire_timer(worker: &mut Worker<'_, '_>) -> bool {
    let Some(time) = worker.timeout() else { return false };
    worker.sleep(time);
    true
}

/// The state after `step`, unless that returns false.
fn after(
    model: &mut Model<'_>,
    state: &State,
    step: impl FnOnce(&mut Model<'_>) -> bool,
) -> Option<State> {
    model.load(state);
    let moved = step(model);
    let next = model.store();
    moved.then_some(next)
}

/// Explores every order of the steps, in which the last frame and each event come at any step.
/// Returns how many states there are. Without `timers`, the worker's timer never fires.
fn explore(setting: Setting, frames: &[Frame], events: &[Event], timers: bool) -> usize {
    let (rig, (last, early)) = (Rig::new(setting), frames.split_last().unwrap());
    let model = &mut Model::new(&rig);
    model.resume(|worker| early.iter().for_each(|frame| worker.send(*frame)));
    let (mut seen, hasher) = (HashSet::new(), BuildHasherDefault::<DefaultHasher>::default());
    let mut open = vec![(model.store(), Some(*last), events)];
    while let Some((state, unsent, events)) = open.pop() {
        if !seen.insert(hasher.hash_one((&state, unsent, events.len()))) {
            continue;
        }
        assert!(seen.len() < 1_000_000, "the worker wakes for ever: {setting:?} {state:#?}");
        let before = open.len();
        if let Some(frame) = unsent {
            let next = after(model, &state, |model| {
                model.world.tap.push_back(frame);
                true
            });
            open.extend(next.map(|next| (next, None, events)));
        }
        let driver = after(model, &state, |model| model.proceed(|worker| worker.step_driver()));
        let worker = after(model, &state, |model| model.proceed(|worker| worker.step()));
        open.extend([driver, worker].into_iter().flatten().map(|next| (next, unsent, events)));
        if open.len() == before {
            let next = after(model, &state, |model| {
                model.proceed(|worker| {
                    let fired = timers && fire_timer(worker);
                    if !fired {
                        worker.check_rest();
                    }
                    fired
                })
            });
            open.extend(next.map(|next| (next, unsent, events)));
        } else if let Some((event, rest)) = events.split_first() {
            let next = after(model, &state, |model| event.happen(model));
            open.extend(next.map(|next| (next, unsent, rest)));
        }
    }
    seen.len()
}

/// A driver that refills at once has the most steps, and so the smallest ring.
fn small_settings(batch: usize, limit: LimitMode) -> impl Iterator<Item = Setting> + Clone {
    let backlogs = [Backlog::Qdisc, Backlog::FairQueue];
    let settings = iproduct!(backlogs, [(2, 1), (4, 3)], [false, true]);
    settings.map(move |(backlog, (size, refill_at), event_idx)| Setting {
        rules: Rules { backlog, ..rules(batch, limit) },
        shape: Shape {
            size,
            buffer_len: 128,
            refill_at: Some(refill_at),
            event_idx,
            memory: Memory::Direct,
        },
        rate: None,
    })
}

fn all_limits() -> impl Iterator<Item = Setting> + Clone {
    let limits = [(1, LimitMode::Off), (2, LimitMode::Auto), (3, fixed(1))];
    limits.into_iter().flat_map(|(batch, limit)| small_settings(batch, limit))
}

#[test]
fn every_order_of_a_sender_a_driver_and_the_worker() {
    let cases = iproduct!(all_limits(), [&[SMALL; 3][..], &[DOUBLE, DOUBLE]]);
    let explore =
        |(setting, frames): (_, &[_])| explore(setting, frames, &[Event::EarlyTimer], true);
    let states: usize = cases.map(explore).sum();
    assert!(states > 10_000, "only {states} states");
}

/// A timer would hide a lost kick, at the cost of a delay.
#[test]
fn a_driver_that_refills_at_once_needs_no_timer() {
    let prompt = all_limits().filter(|setting| setting.shape.refill_at == Some(1));
    let states: usize = prompt.map(|setting| explore(setting, &[SMALL; 4], &[], false)).sum();
    assert!(states > 10_000, "only {states} states");
}

/// Without a stall timeout, with one, and with a rate of one frame in two of them.
fn explore_events(events: &[Event]) {
    let traffic = [(&[TRIPLE, TRIPLE][..], LimitMode::Auto), (&[Frame::Gso(2), DOUBLE], fixed(1))];
    let times = [(None, None), (Some(2 * SECOND), None), (Some(SECOND / 2), Some(1))];
    let cases = iproduct!(small_settings(2, LimitMode::Off), traffic, times);
    let states = cases.map(|(setting, (frames, limit), (stall_timeout, rate))| {
        let queue_at_rate = setting.shape.event_idx;
        let rules = Rules { limit, stall_timeout, queue_at_rate, ..setting.rules };
        explore(Setting { rules, rate, ..setting }, frames, events, true)
    });
    let states: usize = states.sum();
    assert!(states > 10_000, "only {states} states");
}

#[test]
fn every_order_with_a_guest_that_stalls_and_late_timers() {
    explore_events(&[Event::Busy(3 * SECOND, 20 * MS)]);
}

#[test]
fn every_order_with_a_pause() {
    explore_events(&[Event::Pause(SECOND)]);
}

#[test]
fn every_order_with_a_take_over() {
    explore_events(&[Event::TakeOver]);
}

pub fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

fn any_setting(dice: &mut Rng) -> Setting {
    let (size, frames) = (pick(dice, &[4, 16, 64, 256]), dice.u16(1..100));
    let backlogs = [Backlog::Qdisc, Backlog::Qdisc, Backlog::TapRing, Backlog::FairQueue];
    let rules = Rules {
        reads_at_once: false,
        batch: pick(dice, &[1, 8, 64]),
        limit: pick(dice, &[LimitMode::Auto, LimitMode::Off, fixed(frames)]),
        backlog: pick(dice, &backlogs),
        queue_at_rate: dice.bool(),
        stall_timeout: pick(dice, &[None, Some(100 * MS), Some(2 * SECOND)]),
    };
    let shape = Shape {
        size,
        buffer_len: pick(dice, &[128, 1400]),
        refill_at: Some(pick(dice, &[1, size / 8 + 1, size / 2 + 1, size])),
        event_idx: dice.bool(),
        memory: Memory::Direct,
    };
    Setting { rules, shape, rate: pick(dice, &[None, None, Some(10_000), Some(50), Some(1)]) }
}

/// Returns the healths that the guest has had.
fn run_history(seed: u64) -> HashSet<Health> {
    let dice = &mut Rng::with_seed(seed);
    let rig = Rig::new(any_setting(dice));
    let (mut model, mut healths) = (Model::new(&rig), HashSet::new());
    let longest = pick(dice, &[MS / 10, 10 * MS, 300 * MS, 3 * SECOND]);
    let (buffers, segments) = (pick(dice, &[1, 5, 45]), pick(dice, &[2, 10]));
    for _ in 0..10 {
        model.resume(|worker| {
            for _ in 0..30 {
                let (time, count) = (longest.mul_f32(dice.f32()), pick(dice, &[1, 3, 10, 100]));
                match dice.u8(..20) {
                    0 => (0..count).for_each(|_| {
                        let plain = Frame::Plain(dice.u16(1..=buffers));
                        worker.send(pick(dice, &[SMALL, plain, plain, Frame::Gso(segments)]));
                    }),
                    1 => worker.sleep(time),
                    2..6 => worker.pass(time, pick(dice, &[Duration::ZERO, MS, 50 * MS])),
                    6..13 => (0..count).for_each(|_| _ = worker.step_driver()),
                    _ => (0..count).for_each(|_| _ = worker.step()),
                }
                healths.insert(worker.health());
            }
            while !worker.model.can_pause() {
                worker.step();
            }
        });
        let pause = Event::Pause(longest.mul_f32(dice.f32()));
        pick(dice, &[pause, Event::Pause(Duration::ZERO), Event::TakeOver]).happen(&mut model);
    }
    model.set_rate(rig.setting.rate.map(|rate| rate.max(1000)));
    model.resume(|worker| {
        let rests = (0..100_000).any(|_| {
            worker.settle();
            let steps = (0..).take_while(|_| worker.step_driver()).count();
            steps == 0 && !fire_timer(worker)
        });
        assert!(rests, "the worker wakes for ever: {}", worker.describe());
        worker.check_rest();
    });
    healths
}

#[test]
fn seeded_histories() {
    let healths = HashSet::<_>::from_iter((0..500).flat_map(run_history));
    assert_eq!(healths.len(), 3, "{healths:?}");
}
