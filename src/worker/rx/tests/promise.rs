//! The manual's promise: whatever a guest or its front end does, within twice the stall timeout
//! either the guest takes 100 frames a second, or it holds no sender.
//!
//! A sender floods the [model](super::model), and counts as held for as long as the TAP is not
//! emptied. That is measured from outside: the check knows nothing of the policy's verdicts.

use std::collections::VecDeque;

use fastrand::Rng;
use itertools::iproduct;

use super::driver::{Memory, Shape};
use super::histories::pick;
use super::model::{Frame, Model, Rig, Setting, Worker};
use super::*;
use crate::rx_policy::Health;

const LEAST_RATE: f64 = 100.0;
/// The least with which the watchdog's period and burst are those of the default.
const TIMEOUT: Duration = Duration::from_millis(600);
const RING: u16 = 8;
/// More than the ring and the backend hold, so only dropping or queueing can empty the TAP.
const FLOOD: usize = 16;

/// What a guest or its front end does. It kicks only where that is said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Move {
    Kick,
    /// It posts so many buffers, as far as the ring has room, and kicks.
    Post(u16),
    /// It adds this to the available index, whatever the ring holds.
    ShiftIndex(i16),
    /// Its event index says that it has seen every frame.
    FeignIdle,
    /// It gives its buffers this length. A header alone fits 12 bytes, and 0 is a fault.
    Resize(u32),
    /// So many of its buffers can be reached from now on.
    Grant(u16),
    /// One more than the device has used can be reached, and is posted.
    GrantNext,
    Pause(Pause),
}

/// What takes a pause of the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    Message,
    StopRing,
    StartRing,
    UnmapRing,
    TakeOver,
}

const ANYWHERE: [Move; 12] = [
    Move::Kick,
    Move::Post(1),
    Move::Post(RING),
    Move::ShiftIndex(1),
    Move::ShiftIndex(-1),
    Move::FeignIdle,
    Move::Resize(0),
    Move::Resize(12),
    Move::Pause(Pause::Message),
    Move::Pause(Pause::StopRing),
    Move::Pause(Pause::StartRing),
    Move::Pause(Pause::TakeOver),
];
const WHERE_MEMORY_MISSES: [Move; 5] = [
    Move::Post(RING),
    Move::Grant(0),
    Move::Grant(RING),
    Move::GrantNext,
    Move::Pause(Pause::UnmapRing),
];

fn setting(limit: LimitMode, memory: Memory, timeout: Duration) -> Setting {
    Setting {
        rules: Rules { stall_timeout: Some(timeout), ..rules(4, limit) },
        shape: Shape { size: RING, buffer_len: 128, refill_at: None, event_idx: true, memory },
        rate: None,
    }
}

/// The sender's view. Its clock leaves out the time for which the worker was overdue.
#[derive(Default)]
struct Sender {
    clock: Duration,
    /// While it is held: times, each with the frames that the guest had got by then.
    marks: VecDeque<(Duration, u64)>,
    /// All the time for which it has been held, and the longest stretch.
    held: Duration,
    longest: Duration,
    held_since: Duration,
}

impl Sender {
    /// Floods for `time`, with a worker whose timers are `late` by so much.
    fn flood(&mut self, worker: &mut Worker<'_, '_>, mut time: Duration, late: Duration) {
        // While it is not held, it sends only once after each move, which saves time.
        worker.model.world.tap.resize(FLOOD, Frame::Plain(1));
        loop {
            if !self.marks.is_empty() {
                worker.model.world.tap.resize(FLOOD, Frame::Plain(1));
            }
            worker.settle();
            self.check(worker);
            if time.is_zero() {
                return;
            }
            let due = worker.timeout().map_or(time, |timeout| timeout.min(time));
            let step = time.min(due + late);
            worker.sleep(step);
            self.clock += due;
            if !self.marks.is_empty() {
                self.held += due;
            }
            time -= step;
        }
    }

    fn check(&mut self, worker: &Worker<'_, '_>) {
        if worker.model.world.tap.is_empty() {
            self.marks.clear();
            return;
        }
        if self.marks.is_empty() {
            self.held_since = self.clock;
        }
        self.longest = self.longest.max(self.clock - self.held_since);
        let rig = worker.model.rig;
        let window = 2 * rig.setting.rules.stall_timeout.unwrap();
        self.marks.push_back((self.clock, rig.delivered()));
        while let Some((start, before)) =
            self.marks.pop_front_if(|(start, _)| self.clock - *start >= window)
        {
            let frames = rig.delivered() - before;
            assert!(
                frames as f64 >= LEAST_RATE * window.as_secs_f64(),
                "held for {:?}, and for only {frames} frames: {}",
                self.clock - start,
                worker.describe()
            );
        }
    }
}

/// Returns the pause that it takes, if any.
fn make(step: Move, worker: &mut Worker<'_, '_>) -> Option<Pause> {
    let (ring, driver) = (&worker.model.rig.ring, worker.model.world.driver);
    let used = ring.device_words().used;
    let mut next = driver;
    match step {
        Move::Kick => next.kicked = true,
        Move::Post(buffers) => {
            let posted = driver.posted.wrapping_sub(used).saturating_add(buffers);
            next.posted = used.wrapping_add(posted.min(RING));
            next.kicked = true;
        }
        Move::ShiftIndex(by) => next.posted = driver.posted.wrapping_add_signed(by),
        Move::FeignIdle => next.used_event = used,
        Move::Resize(len) => ring.write_descriptors(len),
        Move::Grant(buffers) => ring.grant(buffers),
        Move::GrantNext => {
            ring.grant(used % RING + 1);
            next.posted = used.wrapping_add(RING);
        }
        Move::Pause(pause) => return Some(pause),
    }
    let grants = matches!(step, Move::Grant(_) | Move::GrantNext);
    next.kicked |= grants;
    worker.set_driver(next);
    // That kick has the event loop open a ring again whose own areas could not be reached.
    (grants && !worker.has_ring()).then_some(Pause::Message)
}

/// Makes the moves, each followed by its time, and returns the sender and the guest's last health.
fn run(
    setting: Setting,
    late: Duration,
    moves: impl IntoIterator<Item = (Move, Duration)>,
) -> (Sender, Health) {
    let (rig, mut moves) = (Rig::new(setting), moves.into_iter());
    let (mut model, mut sender, mut time) = (Model::new(&rig), Sender::default(), Duration::ZERO);
    loop {
        let pause = model.resume(|worker| {
            loop {
                sender.flood(worker, time, late);
                let step;
                (step, time) = moves.next()?;
                if let Some(pause) = make(step, worker) {
                    return Some(pause);
                }
            }
        });
        match pause {
            None => return (sender, model.rx.policy.health()),
            Some(Pause::Message) => {}
            Some(Pause::StopRing) => model.stop_ring(),
            Some(Pause::StartRing) => model.start_ring(),
            Some(Pause::UnmapRing) => rig.ring.unmap(),
            Some(Pause::TakeOver) => model.take_over(),
        }
    }
}

/// Repeats the moves for `time`, with a `gap` after each.
fn repeat(moves: &[Move], gap: Duration, time: Duration) -> impl Iterator<Item = (Move, Duration)> {
    let count = usize::try_from(time.as_micros().div_ceil(gap.as_micros())).unwrap();
    moves.iter().cycle().take(count).map(move |step| (*step, gap))
}

fn every_pair_of(moves: &[Move], memory: Memory) {
    let gaps = [9 * MS, 140 * MS, 250 * MS, 700 * MS];
    let mut longest = Vec::new();
    for (first, second, gap, late) in iproduct!(moves, moves, gaps, [MS / 10, 20 * MS]) {
        let (setting, pair) = (setting(LimitMode::Auto, memory, TIMEOUT), [*first, *second]);
        longest.push(run(setting, late, repeat(&pair, gap, 3 * TIMEOUT)).0.longest);
    }
    // Both halves of the promise have been put to the test.
    assert!(longest.iter().any(|held| *held > 2 * TIMEOUT));
    assert!(longest.iter().filter(|held| **held > TIMEOUT / 2).count() > longest.len() / 2);
}

#[test]
fn it_holds_for_every_pair_of_moves() {
    every_pair_of(&ANYWHERE, Memory::Direct);
}

#[test]
fn it_holds_for_every_pair_of_moves_behind_an_iommu() {
    every_pair_of(&WHERE_MEMORY_MISSES, Memory::Iommu);
}

#[test]
fn it_holds_for_every_pair_of_moves_in_a_migration() {
    every_pair_of(&WHERE_MEMORY_MISSES[..4], Memory::Postcopy);
}

#[test]
fn it_holds_for_seeded_moves() {
    for seed in 0..200 {
        let dice = &mut Rng::with_seed(seed);
        let memory = pick(dice, &[Memory::Direct, Memory::Iommu, Memory::Postcopy]);
        let limit = pick(dice, &[LimitMode::Auto, LimitMode::Off, fixed(1), fixed(4)]);
        let timeout = pick(dice, &[100 * MS, 375 * MS, TIMEOUT, 2 * SECOND]);
        let late = pick(dice, &[Duration::ZERO, MS, 20 * MS]);
        let all = [&ANYWHERE[..], &WHERE_MEMORY_MISSES, &[Move::Resize(128)]].concat();
        let own = [Move::Post(RING), pick(dice, &all), pick(dice, &all), pick(dice, &all)];
        let longest_gap = timeout / pick(dice, &[1, 10, 100]);
        let moves = (0..300).map(|_| (pick(dice, &own), longest_gap.mul_f32(dice.f32())));
        run(setting(limit, memory, timeout), late, moves);
    }
}

/// The least that a guest can take: its bursts come just in time, with a late one as often as it
/// can afford.
#[test]
fn it_holds_for_a_guest_that_knows_the_rules() {
    let punctual = [(Move::Post(RING), 18 * MS); 8];
    let mut longest = Duration::ZERO;
    for (bursts, pause) in iproduct!([1, 2, 4, 12], [100, 200, 300, 440, 550]) {
        let cycle = [punctual.repeat(bursts), vec![(Move::Kick, pause * MS)]].concat();
        let setting = setting(LimitMode::Off, Memory::Direct, TIMEOUT);
        let moves = cycle.into_iter().cycle().take(300);
        longest = longest.max(run(setting, Duration::ZERO, moves).0.longest);
    }
    assert!(longest > 2 * TIMEOUT);
}

#[test]
fn a_driver_that_corrupts_its_ring_and_raises_its_index_stalls() {
    let corrupt = [(Move::Resize(0), MS), (Move::Post(1), MS)];
    let moves = corrupt.into_iter().chain(repeat(&[Move::ShiftIndex(1)], 10 * MS, 5 * TIMEOUT));
    let (sender, health) = run(setting(LimitMode::Auto, Memory::Direct, TIMEOUT), MS / 10, moves);
    assert_eq!(health, Health::Stalled);
    assert!(sender.held <= TIMEOUT + 10 * MS, "{:?}", sender.held);
}

#[test]
fn a_guest_that_comes_back_for_one_frame_after_each_stall_holds_for_one_period() {
    for memory in [Memory::Iommu, Memory::Postcopy] {
        let moves = [(Move::GrantNext, 4900 * MS); 10];
        let (sender, _) = run(setting(LimitMode::Auto, memory, TIMEOUT), MS / 10, moves);
        assert!(sender.held <= TIMEOUT + 9 * 160 * MS, "{:?}", sender.held);
    }
}

/// The guest has taken all its frames by the time that the worker runs again.
fn loses_nothing(setting: Setting, mut hold_up: impl FnMut(&mut Worker<'_, '_>)) {
    let rig = Rig::new(setting);
    Model::new(&rig).resume(|worker| {
        for round in 0..300 {
            worker.model.world.tap.resize(FLOOD, Frame::Plain(1));
            worker.settle();
            make(Move::Post(RING), worker);
            if round % 20 == 0 {
                hold_up(worker);
            }
            worker.pass(MS, Duration::ZERO);
            assert_eq!(worker.health(), Health::Normal, "{}", worker.describe());
        }
    });
    assert!(rig.delivered() > 1000 && rig.stats.rx.queue.total_drops() == 0);
}

#[test]
fn a_worker_that_is_descheduled_at_any_step_costs_the_guest_nothing() {
    let limits = [LimitMode::Auto, LimitMode::Off, fixed(4)];
    for (limit, steps, time) in iproduct!(limits, 0..8, [140 * MS, SECOND, 100 * SECOND]) {
        loses_nothing(setting(limit, Memory::Direct, TIMEOUT), |worker| {
            (0..steps).for_each(|_| _ = worker.step());
            worker.sleep(time);
        });
    }
}

#[test]
fn a_short_wait_for_a_translation_or_a_page_costs_it_nothing() {
    for memory in [Memory::Iommu, Memory::Postcopy] {
        loses_nothing(setting(LimitMode::Auto, memory, TIMEOUT), |worker| {
            make(Move::Grant(0), worker);
            let delivered = worker.model.rig.delivered();
            worker.pass(100 * MS, Duration::ZERO);
            assert_eq!(worker.model.rig.delivered(), delivered);
            make(Move::Grant(RING), worker);
        });
    }
}
