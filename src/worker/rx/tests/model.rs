//! The real receive path, between a model of the TAP and a [driver](super::driver).
//!
//! A step of the worker is one call into [`Rx`], so a history can put the driver's steps between any
//! two. Their order is that of the program here; `ring::notify` tests the barriers that make it so.
//! The clock is simulated, and the steps assert what must hold throughout.

use std::collections::VecDeque;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use etherparse::IpEcn;
use vhost_user_backend::VringT;

use super::driver::{DeviceWords, Driver, Shape, SharedRing};
use crate::logging::LogLimiter;
use crate::packet::{HEADER_LEN, Header, udp};
use crate::rate_limit::{LimitChanges, Rate, Rates, TokenCache, Unit};
use crate::ring::{Access, Closed, Ring};
use crate::rx_policy::{BLIND_GRACE, Budget, Health, Policy, Rules, Surplus};
use crate::stats::{DropReason, PairStats};
use crate::tap_io::QueueIo;
use crate::worker::rx::{Guest, Rx};
use crate::worker::{Format, PairConfig, RingId};

/// Those of Ethernet with a VLAN tag, IPv4 and UDP.
const HEADERS: u8 = 46;

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub rules: Rules,
    pub shape: Shape,
    /// The limit on the rate, in frames a second.
    pub rate: Option<u64>,
}

/// All frames are of one UDP flow, so the fair queue keeps their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    /// It fills so many of the guest's buffers.
    Plain(u16),
    /// The backend has to cut it into so many segments, of one buffer each.
    Gso(u16),
}

impl Frame {
    fn bytes(self, shape: Shape) -> Vec<u8> {
        static EMPTY: LazyLock<Vec<u8>> = LazyLock::new(|| udp(true, 1, 1, IpEcn::ZERO, b""));
        let (header, payload) = match self {
            Self::Plain(buffers) => {
                ([0; HEADER_LEN], usize::from(buffers - 1) * shape.buffer_len as usize + 2)
            }
            // Virtio 1.2, 5.1.6: NEEDS_CSUM, and UDP_L4 with segments of two bytes.
            Self::Gso(segments) => {
                ([1, 5, HEADERS, 0, 2, 0, HEADERS - 8, 0, 6, 0, 0, 0], 2 * usize::from(segments))
            }
        };
        let mut bytes = [&header[..], &EMPTY].concat();
        bytes.resize(bytes.len() + payload, 0);
        // The lengths in the headers of IPv4 and UDP.
        for (at, len) in [(20, 28 + payload), (42, 8 + payload)] {
            let len = u16::try_from(len).unwrap().to_be_bytes();
            bytes[HEADER_LEN + at..][..2].copy_from_slice(&len);
        }
        bytes
    }

    fn of(bytes: &[u8], shape: Shape) -> Self {
        let payload = bytes.len() - HEADER_LEN - usize::from(HEADERS);
        if Header::of(bytes).is_segmented() {
            Self::Gso((payload / 2).try_into().unwrap())
        } else {
            Self::Plain(bytes.len().div_ceil(shape.buffer_len as usize).try_into().unwrap())
        }
    }
}

/// The worker's next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    Decide,
    MoveBatch(Budget),
    RequestKick,
    Asleep,
}

/// What has really happened, to hold the policy's verdicts against.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Truth {
    /// All time in which frames have waited, although the rate allowed one.
    waited: Duration,
    /// The available index at the last decision, and for how long it has been that.
    posted: u16,
    without_refill: Duration,
    /// The buffers that each frame needs which has been read, and not delivered.
    undelivered: Vec<u16>,
}

/// All that is outside the backend and the shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub now: Instant,
    pub tap: VecDeque<Frame>,
    pub driver: Driver,
    /// The front end has started the ring.
    started: bool,
    step: Step,
    truth: Truth,
}

/// A moment of a history, from which it can go on in several ways.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    world: World,
    policy: Policy,
    waiting: Vec<Frame>,
    /// What is owed to the limit on the rate.
    debts: Vec<Duration>,
    device: DeviceWords,
}

/// What the backend borrows.
pub struct Rig {
    pub setting: Setting,
    pub ring: SharedRing,
    pub stats: PairStats,
    warnings: LogLimiter,
}

impl Rig {
    pub fn new(setting: Setting) -> Self {
        let (ring, warnings) = (SharedRing::new(setting.shape), LogLimiter::new(String::new()));
        Self { setting, ring, stats: PairStats::default(), warnings }
    }

    pub fn delivered(&self) -> u64 {
        self.stats.rx.queue.frames.get()
    }
}

/// A backend whose worker is paused.
pub struct Model<'r> {
    pub rig: &'r Rig,
    pub world: World,
    pub rx: Rx<'r>,
    config: PairConfig,
    ring_id: RingId,
    /// A datagram socket carries the frames of each batch from the model's TAP to the backend.
    host: UnixDatagram,
    queue: UnixDatagram,
    tap: QueueIo,
}

impl<'r> Model<'r> {
    pub fn new(rig: &'r Rig) -> Self {
        let (host, queue) = UnixDatagram::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        queue.set_nonblocking(true).unwrap();
        let file = File::from(OwnedFd::from(queue.try_clone().unwrap()));
        let format = Format { header_len: HEADER_LEN, mergeable: true, ..Format::default() };
        let world = World {
            // It stays ahead of the real clock, by which a token bucket is made.
            now: Instant::now() + Duration::from_secs(10_000),
            tap: VecDeque::new(),
            driver: Driver::new(),
            started: true,
            step: Step::Decide,
            truth: Truth::default(),
        };
        let mut model = Self {
            rig,
            world,
            rx: Rx::new(0, rig.setting.rules, &rig.stats.rx),
            config: PairConfig { format, ..PairConfig::default() },
            ring_id: RingId::unique(),
            host,
            queue,
            tap: QueueIo::new(file.into(), None, &mut []).unwrap(),
        };
        model.set_rate(rig.setting.rate);
        model
    }

    pub fn set_rate(&mut self, per_second: Option<u64>) {
        let rate = |per_second| Rate { unit: Unit::Frames, per_second, burst: Duration::ZERO };
        let rates = Rates(Vec::from_iter(per_second.and_then(NonZeroU64::new).map(rate)));
        LimitChanges { to_guest: Some(rates), from_guest: None }.apply(&mut self.config.limits);
    }

    /// The front end stops the ring.
    pub fn stop_ring(&mut self) {
        self.world.started = false;
    }

    /// It starts the ring again, where that was.
    pub fn start_ring(&mut self) {
        self.world.started = true;
        self.ring_id = RingId::unique();
        self.rig.ring.config.vring.set_queue_ready(true);
    }

    /// Another process goes on from the stored state.
    pub fn take_over(&mut self) {
        let (now, gauges) = (self.world.now, self.rx.policy.gauges());
        let (frames, saved) = self.rx.take_snapshot(now);
        let mut successor = Rx::new(0, self.rig.setting.rules, &self.rig.stats.rx);
        successor.epoch = self.rx.epoch;
        successor.restore_snapshot(now, frames.iter(), &saved);
        self.rx = successor;
        let after = self.rx.policy.gauges();
        assert_eq!((after.health, after.intake_stopped), (gauges.health, gauges.intake_stopped));
    }

    /// The control thread has the TAP read.
    pub fn drain(&mut self) {
        for frame in self.world.tap.drain(..) {
            self.host.send(&frame.bytes(self.rig.setting.shape)).unwrap();
        }
        self.rx.drain(&mut self.tap).unwrap();
    }

    /// Resumes the worker for some `steps`, and pauses it again.
    pub fn resume<T>(&mut self, steps: impl FnOnce(&mut Worker<'_, 'r>) -> T) -> T {
        self.world.step = Step::Decide;
        self.open(true, steps)
    }

    /// Goes on from where `load` has put it.
    pub fn proceed<T>(&mut self, steps: impl FnOnce(&mut Worker<'_, 'r>) -> T) -> T {
        self.open(false, steps)
    }

    fn open<T>(&mut self, attach: bool, steps: impl FnOnce(&mut Worker<'_, 'r>) -> T) -> T {
        let Rig { ring: shared, stats, warnings, .. } = self.rig;
        let (mut vring, access) = (shared.config.vring.get_mut(), Access::Write(HEADER_LEN));
        let context = shared.config.context(&shared.memory, access, &stats.rx.queue, warnings);
        let ring =
            if self.world.started { Ring::open(&mut vring, context) } else { Err(Closed::Stopped) };
        let guest = if attach {
            self.rx.attach(self.world.now, &self.config, ring.map(|ring| (self.ring_id, ring)))
        } else {
            ring.ok().map(|ring| Guest::new(ring, self.config.format, &stats.rx))
        };
        let mut worker = Worker { model: self, guest };
        let result = steps(&mut worker);
        // A ring that is closed asks for the next kick, which would hide a lost one.
        let words = shared.device_words();
        drop(worker);
        shared.set_device_words(words);
        result
    }

    /// Takes the waiting frames away, so a `load` must follow.
    pub fn store(&mut self) -> State {
        let (now, shape) = (self.world.now, self.rig.setting.shape);
        let waiting = self.rx.waiting.take_all(now);
        State {
            world: self.world.clone(),
            policy: self.rx.policy.clone(),
            waiting: waiting.iter().map(|bytes| Frame::of(bytes, shape)).collect(),
            debts: self.config.limits.to_guest.debts(now),
            device: self.rig.ring.device_words(),
        }
    }

    pub fn load(&mut self, state: &State) {
        let (now, Setting { shape, rate, .. }) = (state.world.now, self.rig.setting);
        self.world = state.world.clone();
        self.rig.ring.show(state.world.driver);
        self.rig.ring.set_device_words(state.device);
        self.set_rate(rate);
        self.config.limits.to_guest.add_debts(&state.debts, now);
        self.rx.tokens = TokenCache::new(&self.config.limits.to_guest, now);
        self.rx.policy = state.policy.clone();
        self.rx.resumed_at = Default::default();
        self.rx.put_back(now, state.waiting.iter().map(|frame| frame.bytes(shape)));
        self.rx.waiting.report(&[]);
    }

    /// Whether the worker is between two turns, where the control thread may pause it.
    pub fn can_pause(&self) -> bool {
        matches!(self.world.step, Step::Asleep | Step::Decide)
    }
}

/// A backend whose worker runs.
pub struct Worker<'a, 'r> {
    pub model: &'a mut Model<'r>,
    guest: Option<Guest<'a>>,
}

impl Worker<'_, '_> {
    pub fn send(&mut self, frame: Frame) {
        self.model.world.tap.push_back(frame);
    }

    pub fn has_ring(&self) -> bool {
        self.guest.is_some()
    }

    pub fn health(&self) -> Health {
        self.model.rx.policy.health()
    }

    /// Returns false if the driver has nothing to do.
    pub fn step_driver(&mut self) -> bool {
        let (ring, driver) = (&self.model.rig.ring, self.model.world.driver);
        let Some(next) = driver.step(ring.shape, ring.device_words()) else { return false };
        self.set_driver(next);
        true
    }

    pub fn set_driver(&mut self, driver: Driver) {
        self.model.world.driver = driver;
        self.model.rig.ring.show(driver);
    }

    /// The steps of `Rx::poll` and of the event loop. Returns false if the worker sleeps on.
    pub fn step(&mut self) -> bool {
        let Model { world, rx, .. } = &mut *self.model;
        self.model.world.step = match world.step {
            Step::Decide => self.decide(),
            Step::MoveBatch(budget) => {
                self.move_batch(budget);
                Step::Decide
            }
            Step::RequestKick => {
                let kick = rx.sleep().kick;
                let has_come = self.guest.as_mut().is_some_and(|guest| guest.request_kick(kick));
                if has_come { Step::Decide } else { Step::Asleep }
            }
            Step::Asleep => {
                let sleep = rx.sleep();
                let is_due = sleep.deadline.is_some_and(|deadline| deadline <= world.now);
                if sleep.tap && !world.tap.is_empty() {
                    rx.tap_became_readable();
                } else if !world.driver.kicked && !is_due {
                    return false;
                }
                world.driver.kicked = false;
                Step::Decide
            }
        };
        true
    }

    fn decide(&mut self) -> Step {
        let Model { rig, world, rx, .. } = &mut *self.model;
        let _translations = self.guest.as_mut().and_then(|guest| guest.ring_mut().begin_turn());
        if std::mem::replace(&mut world.truth.posted, world.driver.posted) != world.driver.posted {
            world.truth.without_refill = Duration::ZERO;
        }
        let budget = rx.decide(world.now, self.guest.as_mut());
        let is_deserved = rx.policy.health() == Health::Normal
            || rig.setting.rules.stall_timeout.is_some_and(|timeout| world.truth.waited >= timeout);
        assert!(is_deserved, "our own time has counted against the guest: {}", self.describe());
        if let Some(budget) = budget {
            return Step::MoveBatch(budget);
        }
        self.model.rx.end_turn(self.guest.as_mut());
        Step::RequestKick
    }

    fn move_batch(&mut self, budget: Budget) {
        let Model { rig, world, rx, host, queue, tap, .. } = &mut *self.model;
        let Setting { rules, shape, .. } = rig.setting;
        let holds = budget.surplus == Surplus::Hold;
        assert!(!holds || budget.reads == 0 || rx.waiting.len() < rules.batch);
        let too_big = &rig.stats.rx.queue.drops[&DropReason::TooBig];
        let (before, too_big_before) = (rig.ring.device_words(), too_big.get());

        let wanted = world.tap.iter().take(budget.reads.max(budget.direct));
        let sent = wanted.take_while(|frame| host.send(&frame.bytes(shape)).is_ok()).count();
        rx.move_batch(world.now, budget, tap, self.guest.as_mut()).unwrap();
        let unread = std::iter::from_fn(|| queue.recv(&mut []).ok()).count();

        let read = world.tap.drain(..sent - unread);
        if shape.refill_at.is_none() {
            return;
        }
        let undelivered = &mut world.truth.undelivered;
        for frame in read {
            match frame {
                Frame::Plain(buffers) => undelivered.push(buffers),
                Frame::Gso(segments) => undelivered.extend((0..segments).map(|_| 1)),
            }
        }
        let mut index = before.used;
        while index != rig.ring.device_words().used {
            let buffers = rig.ring.buffers_of_frame(index);
            if let Some(position) = undelivered.iter().position(|needed| *needed == buffers) {
                undelivered.remove(position);
            }
            index = index.wrapping_add(buffers);
        }
        for _ in too_big_before..too_big.get() {
            self.check_oversize(before);
        }
        if self.model.rx.waiting.len() == 0 {
            self.model.world.truth.undelivered.clear();
        }
    }

    /// A frame has been dropped as too big, in a batch that began with the ring at `device`.
    fn check_oversize(&mut self, device: DeviceWords) {
        let (shape, world) = (self.model.rig.setting.shape, &self.model.world);
        let looks_idle = !shape.event_idx && world.truth.without_refill >= BLIND_GRACE;
        let room = if looks_idle { 0 } else { world.driver.eventual_room(shape, device) };
        let hopeless = world.truth.undelivered.iter().position(|needed| *needed > room);
        let Some(position) = hopeless else {
            panic!("the guest could have taken it: {}", self.describe());
        };
        self.model.world.truth.undelivered.remove(position);
    }

    /// For how long the worker will sleep if nothing wakes it.
    pub fn timeout(&self) -> Option<Duration> {
        let Model { world, rx, .. } = &*self.model;
        if world.step != Step::Asleep {
            return None;
        }
        Some(rx.sleep().deadline? - world.now)
    }

    /// The worker does all that it can.
    pub fn settle(&mut self) {
        let slept = (0..100_000).any(|_| !self.step());
        assert!(slept, "it spins: {}", self.describe());
    }

    /// Time passes in which the worker does not run, even if its timer fires.
    pub fn sleep(&mut self, time: Duration) {
        let Model { world, rx, config, .. } = &mut *self.model;
        let for_rate = config.limits.to_guest.debts(world.now).into_iter().max();
        if rx.waiting.len() > 0 || !world.tap.is_empty() {
            let for_rate =
                if world.started { for_rate.unwrap_or_default() } else { Duration::ZERO };
            world.truth.waited += time.saturating_sub(for_rate);
        }
        world.truth.without_refill = (world.truth.without_refill + time).min(BLIND_GRACE);
        world.now += time;
    }

    /// Time passes in which the driver does nothing, and the worker's timer is `late` by so much.
    pub fn pass(&mut self, mut time: Duration, late: Duration) {
        self.settle();
        while !time.is_zero() {
            let step = self.timeout().map_or(time, |timeout| time.min(timeout + late));
            self.sleep(step);
            self.settle();
            time -= step;
        }
    }

    /// No one can move. Only frames that do not fit may be left, and those behind a batch of them,
    /// and only for a driver that does not show that it is idle.
    pub fn check_rest(&self) {
        let Model { rig, world, rx, .. } = &*self.model;
        let Setting { rules, shape, .. } = rig.setting;
        let room = world.driver.posted - rig.ring.device_words().used;
        let bytes = (usize::from(room) * shape.buffer_len as usize).saturating_sub(HEADER_LEN);
        let is_stuck = !shape.event_idx
            && !rx.waiting.has_frame_of_at_most(bytes)
            && (world.tap.is_empty() || rx.waiting.len() > rules.batch / 2);
        let is_done = world.tap.is_empty() && rx.waiting.len() == 0;
        assert!(is_done || is_stuck, "all sleep: {}", self.describe());
    }

    pub fn describe(&self) -> String {
        let Model { rig, world, rx, .. } = &*self.model;
        let (device, now) = (rig.ring.device_words(), rx.time(world.now));
        format!("{:?}\n{world:?}\n{device:?}\nat {now:?}: {:?}", rig.setting, rx.policy)
    }
}
