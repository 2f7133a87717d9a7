//! The whole policy, in every order of steps for small sizes, and in seeded ones for real sizes.
//!
//! The [model](super::model) checks throughout that:
//! - a waiting frame and a willing guest never both stay asleep;
//! - no frame is dropped as oversize that the guest could have taken;
//! - time spent on our own reasons never counts against the guest;
//! - a take-over changes no later decision.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use itertools::iproduct;

use super::model::{Frame, Setting, World};
use super::*;

const SMALL: Frame = Frame { segments: 1, buffers: 1 };
const DOUBLE: Frame = Frame { buffers: 2, ..SMALL };
const TRIPLE: Frame = Frame { buffers: 3, ..SMALL };
const GSO: Frame = Frame { segments: 2, ..SMALL };

/// What may happen once in a history, at any step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Event {
    /// The worker's timer fires although someone else could move.
    EarlyTimer,
    Busy(Duration),
    Pause(Duration),
}

/// Explores every order of the steps, in which the last frame and each event come at any step.
/// Returns how many states there are. Without `timers`, the worker's timer never fires.
fn explore(setting: Setting, frames: &[Frame], events: &[Event], timers: bool) -> usize {
    let (mut seen, mut policies) = (HashSet::new(), HashSet::new());
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let (mut start, (early, late)) = (World::new(setting), frames.split_at(frames.len() - 1));
    early.iter().for_each(|frame| start.send(*frame));
    let mut open = vec![(start, late, events)];
    while let Some((world, frames, events)) = open.pop() {
        if !seen.insert(hasher.hash_one((&world, frames.len(), events.len()))) {
            continue;
        }
        assert!(seen.len() < 1_000_000, "the worker wakes for ever: {setting:?} {world:#?}");
        if policies.insert(hasher.hash_one(&world.policy)) {
            world.check_take_over(setting);
        }
        let after = |step: &dyn Fn(&mut World) -> bool| {
            let mut next = world.clone();
            step(&mut next).then_some(next)
        };
        let timer = |world: &mut World| world.timeout().map(|time| world.sleep(time)).is_some();
        let before = open.len();
        if let Some((frame, rest)) = frames.split_first() {
            let mut next = world.clone();
            next.send(*frame);
            open.push((next, rest, events));
        }
        let steps = [World::step_driver, World::step_worker];
        let moves = steps.into_iter().filter_map(|step| after(&|world| step(world, setting)));
        open.extend(moves.map(|next| (next, frames, events)));
        if open.len() == before {
            match after(&timer).filter(|_| timers) {
                Some(next) => open.push((next, frames, events)),
                None => world.check_rest(setting),
            }
        } else if let Some((event, rest)) = events.split_first().filter(|_| world.can_pause()) {
            let next = after(&|world| {
                match *event {
                    Event::EarlyTimer => return timer(world),
                    Event::Busy(time) => world.pass(time, setting),
                    Event::Pause(time) => world.restart_ring(time, setting),
                }
                true
            });
            open.extend(next.map(|next| (next, frames, rest)));
        }
    }
    seen.len()
}

/// A ring of four.
fn small_settings(batches: &[usize], limits: &[LimitMode]) -> Vec<Setting> {
    let backlogs = [Backlog::Qdisc, Backlog::FairQueue];
    let settings = iproduct!(batches, limits, backlogs, [1, 2, 4], [false, true]);
    Vec::from_iter(settings.map(|(batch, limit, backlog, refill_at, event_idx)| Setting {
        rules: Rules { backlog, ..rules(*batch, *limit) },
        ring: 4,
        buffer_len: 0,
        refill_at,
        event_idx,
        frame_time: None,
    }))
}

fn all_limits() -> Vec<Setting> {
    small_settings(&[1, 3], &[LimitMode::Off, LimitMode::Auto, fixed(1), fixed(2)])
}

#[test]
fn every_order_of_a_sender_a_driver_and_the_worker() {
    let cases = iproduct!(all_limits(), [&[SMALL; 4][..], &[DOUBLE; 3]]);
    let explore =
        |(setting, frames): (_, &[_])| explore(setting, frames, &[Event::EarlyTimer], true);
    let states: usize = cases.map(explore).sum();
    assert!(states > 100_000, "only {states} states");
}

/// A timer would hide a lost kick, at the cost of a delay.
#[test]
fn a_driver_that_refills_at_once_needs_no_timer() {
    let prompt = all_limits().into_iter().filter(|setting| setting.refill_at == 1);
    let states: usize = prompt.map(|setting| explore(setting, &[SMALL; 4], &[], false)).sum();
    assert!(states > 10_000, "only {states} states");
}

/// Without a stall timeout, with one, and with a rate of one frame in two of them.
fn explore_events(events: &[Event]) {
    let traffic =
        [(&[TRIPLE, TRIPLE, SMALL][..], 0, LimitMode::Auto), (&[GSO, DOUBLE], 100_000, fixed(1))];
    let times = [(None, None), (Some(2 * SECOND), None), (Some(2 * SECOND), Some(4 * SECOND))];
    let cases = iproduct!(small_settings(&[2], &[LimitMode::Off]), traffic, times);
    let states =
        cases.map(|(setting, (frames, buffer_len, limit), (stall_timeout, frame_time))| {
            let rules =
                Rules { limit, stall_timeout, queue_at_rate: setting.event_idx, ..setting.rules };
            explore(Setting { rules, buffer_len, frame_time, ..setting }, frames, events, true)
        });
    let states: usize = states.sum();
    assert!(states > 100_000, "only {states} states");
}

#[test]
fn every_order_with_a_guest_that_stalls() {
    explore_events(&[Event::Busy(3 * SECOND)]);
}

#[test]
fn every_order_with_a_pause() {
    explore_events(&[Event::Pause(SECOND)]);
}

#[test]
fn every_order_with_a_restart_and_a_busy_guest() {
    explore_events(&[Event::Pause(Duration::ZERO), Event::Busy(SECOND)]);
}

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

fn any_setting(dice: &mut Rng) -> Setting {
    let (ring, frames) = (pick(dice, &[4, 16, 64, 256]), dice.u16(1..100));
    let rules = Rules {
        reads_at_once: false,
        batch: pick(dice, &[1, 8, 64]),
        limit: pick(dice, &[LimitMode::Auto, LimitMode::Off, fixed(frames)]),
        backlog: pick(
            dice,
            &[Backlog::Qdisc, Backlog::Qdisc, Backlog::TapRing, Backlog::FairQueue],
        ),
        queue_at_rate: dice.bool(),
        stall_timeout: pick(dice, &[None, Some(100 * MS), Some(2 * SECOND)]),
    };
    Setting {
        rules,
        ring,
        buffer_len: pick(dice, &[1536, 4096]),
        refill_at: pick(dice, &[1, ring / 8 + 1, ring / 2 + 1, ring]),
        event_idx: dice.bool(),
        frame_time: pick(dice, &[None, None, Some(MS / 10), Some(20 * MS), Some(3 * SECOND)]),
    }
}

/// Returns the healths that the guest has had.
fn run_history(seed: u64) -> HashSet<Health> {
    let dice = &mut Rng::with_seed(seed);
    let setting = any_setting(dice);
    let (mut world, mut healths) = (World::new(setting), HashSet::new());
    let longest = pick(dice, &[MS / 10, 10 * MS, 300 * MS, 3 * SECOND]);
    let (buffers, segments) = (pick(dice, &[1, 5, 45]), pick(dice, &[1, 1, 10]));
    for _ in 0..300 {
        let (time, count) = (longest.mul_f32(dice.f32()), pick(dice, &[1, 3, 10, 100]));
        match dice.u8(..20) {
            0 => (0..count).for_each(|_| {
                world.send(match dice.bool() {
                    true => Frame { segments, ..SMALL },
                    false => Frame { buffers: dice.u16(1..=buffers), ..SMALL },
                });
            }),
            1 if world.can_pause() => {
                world.restart_ring(pick(dice, &[Duration::ZERO, time]), setting)
            }
            2 => world.check_take_over(setting),
            3..7 => world.pass(time, setting),
            7..13 => (0..count).for_each(|_| _ = world.step_driver(setting)),
            _ => (0..count).for_each(|_| _ = world.step_worker(setting)),
        }
        healths.insert(world.policy.gauges().health);
    }
    let setting = Setting { frame_time: setting.frame_time.map(|time| time.min(MS)), ..setting };
    let rests = (0..100_000).any(|_| {
        world.settle_worker(setting);
        let moved = std::iter::from_fn(|| world.step_driver(setting).then_some(())).count() > 0;
        !moved && world.timeout().map(|time| world.sleep(time)).is_none()
    });
    assert!(rests, "the worker wakes for ever: {setting:?} {world:#?}");
    world.check_rest(setting);
    healths
}

#[test]
fn seeded_histories() {
    let healths = HashSet::<_>::from_iter((0..3000).flat_map(run_history));
    assert_eq!(healths.len(), 3, "{healths:?}");
}
