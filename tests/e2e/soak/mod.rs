//! Checked traffic both ways under random faults. `tests/soak` runs it at length.
//!
//! Each round starts a burst in each direction, injects a fault while they are on their way, and
//! then settles up: every frame has arrived in order and intact, or its drop is counted. Only a
//! ring that shrinks makes the kernel purge some, and the rig's final check shows that those never
//! reached the backend.
//!
//! Each run and each upgrade draws its options. An upgrade would hide a leak, so the last run has
//! none, and does half of the work.

mod footprint;
mod options;

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use itertools::Itertools;
use nix::sys::signal::SIGCONT;
use rig::KernelFeature::{Backpressure, FqCodel, Uso};
use rig::features::*;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::packet::Packet;
use rig::{Backend, Driver, Guest, Host, TAP, TIMEOUT, Wire};
use strum::VariantArray;

use footprint::Footprint;
use options::{Options, RATES};

on_both_engines!(random_faults_lose_nothing_unexplained[Backpressure],);

/// The runs that have upgrades. The first starts with the defaults, and the last has an IOMMU.
const RUNS: u64 = 4;
const LONGEST: u32 = 9100;
/// The most frames in each direction of a round. The qdisc holds them all.
const BURST: u64 = 1500;

/// The first flow that is not a round's.
const MARKERS: u16 = 0x8000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

fn random_driver(random: &mut Rng, pairs: usize, iommu: u64) -> Driver {
    let optional = [VERSION_1, MRG_RXBUF, EVENT_IDX, INDIRECT_DESC];
    let features =
        PROTOCOL_FEATURES | iommu | optional.into_iter().filter(|_| random.bool()).sum::<u64>();
    let small = features & MRG_RXBUF != 0 && random.bool();
    Driver {
        features,
        pairs,
        tx_len: LONGEST as usize,
        ring_size: 1 << random.u8(5..11),
        rx_layout: if small { vec![500] } else { vec![random.u32(1..30), LONGEST] },
        refill_at: random.u16(1..12),
        tx_cuts: Vec::from_iter(random.bool().then(|| random.u32(1..60))),
        ..Driver::default()
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, VariantArray)]
enum Fault {
    PauseGuest,
    FreezeBackend,
    StopAndStart,
    ReplaceMemory,
    Reset,
    Reconnect,
    ChangePairs,
    ChangeRing,
    Upgrade,
    ChangeLimits,
}

use Fault::*;

/// What became of the frames of some rounds.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    rounds: u64,
    arrived: u64,
    /// Dropped, and counted under a reason.
    dropped: u64,
    /// Removed from a ring or a qdisc by the kernel, which counts none.
    purged: u64,
}

type Tallies = BTreeMap<Option<Fault>, Tally>;

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.arrived += other.arrived;
        self.dropped += other.dropped;
        self.purged += other.purged;
    }
}

struct Soak<'a> {
    host: &'a Host,
    guest: Guest,
    backend: Backend,
    wire: Wire,
    random: Rng,
    pairs: usize,
    /// Those of the backend, and of its successor.
    options: [Options; 2],
    /// The qdisc drops no frame for having waited.
    fifo: bool,
    /// Jumbo and GSO frames would touch more of the backend's buffers, which looks like a leak.
    large_frames: bool,
    received: Checker,
    sent: Checker,
    /// Each round has a flow of its own, and so lands on some other pair.
    flow: u16,
}

impl Soak<'_> {
    /// Returns whether the fault may cost frames. Only if no other loss is expected may it `purge`.
    fn inject(&mut self, fault: Fault, purge: bool) -> bool {
        let pause = Duration::from_micros(self.random.u64(..5000));
        match fault {
            PauseGuest => thread::sleep(pause),
            FreezeBackend => {
                self.backend.freeze();
                thread::sleep(pause);
                self.backend.signal(SIGCONT);
            }
            StopAndStart => {
                self.guest.stop();
                self.guest.start();
            }
            ReplaceMemory => self.guest.share_memory(&[self.random.u64(1 << 21..1 << 22) << 12]),
            Reset | Reconnect => {
                self.guest.tx.iter_mut().for_each(rig::Tx::drain);
                self.guest.stop();
                self.guest.collect(&mut self.received);
                let driver = random_driver(
                    &mut self.random,
                    self.pairs,
                    self.guest.driver.features & ACCESS_PLATFORM,
                );
                if matches!(fault, Reset) {
                    self.guest.reset(driver);
                } else {
                    self.guest.disconnect();
                    self.guest = Guest::with(&self.backend, driver);
                }
            }
            ChangePairs => {
                self.guest.tx.iter_mut().for_each(rig::Tx::drain);
                self.guest.enable(self.random.usize(1..=self.pairs));
            }
            Upgrade => {
                self.backend.upgrade(self.host, &self.options[1].words);
                self.options.swap(0, 1);
                self.options[1] = Options::random(&mut self.random, self.pairs);
            }
            ChangeLimits => {
                let mut rate = || self.random.choice(RATES).unwrap();
                self.backend.set(&format!(
                    "--rate-to-guest {} --rate-from-guest {}",
                    rate(),
                    rate()
                ));
            }
            ChangeRing => {
                // Never 2, 3, 32 or 33, with which the kernel itself drops frames.
                let old = self.host.link(TAP, "tx_queue_len");
                let new = (3 << self.random.u8(0..10)).max(if purge { 4 } else { old });
                self.host.sh(&format!("ip link set tap0 txqueuelen {new}"));
                return new < old;
            }
        }
        matches!(fault, Reconnect | ChangePairs)
    }

    /// As GSO frames of ten, if `whole`.
    fn send_to_guest(&self, count: u64, len: usize, whole: bool) {
        if !whole {
            return self.wire.send_flow(self.flow, 0..count, len);
        }
        let wire = Wire::sender(TAP).with_offloads().unlimited();
        for numbers in &(0..count).chunks(10) {
            let payload =
                numbers.flat_map(|number| frame::build(self.flow, number, len).split_off(42));
            let (payload, segment) = (payload.collect(), (len - 42).try_into().ok());
            wire.send(
                &Packet { flow: self.flow, payload, segment, ..Packet::default() }.with_header(),
            );
        }
    }

    fn round(&mut self, fault: Option<Fault>) -> Tally {
        let before = self.backend.stats();
        (self.received, self.sent) = Default::default();
        let [now, next] = &self.options;
        let lossless = self.fifo && now.lossless && (next.lossless || fault != Some(Upgrade));
        let mtu = if self.large_frames { now.mtu } else { 1500 };
        if self.host.link(TAP, "mtu") != mtu as u64 {
            self.host.sh(&format!("ip link set tap0 mtu {mtu}"));
        }
        let (count, len) = (self.random.u64(BURST / 2..=BURST), self.random.usize(60..=mtu + 14));
        self.flow = (self.flow + 1) % 30_000;
        // The drop of a GSO frame counts as one.
        let keeps_all = lossless && !matches!(fault, Some(Reconnect | ChangePairs | ChangeRing));
        let gso = self.large_frames && keeps_all && len < 6000 && Uso.is_present();
        let whole = gso && self.random.bool();
        self.send_to_guest(count, len, whole);
        let pair = self.random.usize(..before.active_pairs());
        (0..count).for_each(|number| {
            self.guest.tx[pair].send(&frame::build(self.flow + MARKERS + 100, number, len))
        });

        let disruptive = fault.is_some_and(|fault| self.inject(fault, lossless));
        let (may_drop, disruptive) = (disruptive || !lossless, disruptive && lossless);
        if disruptive {
            self.receive_until(|soak, _| {
                soak.backend.stats().get("/tap/qdisc/backlog_frames") == 0
            });
        } else {
            self.receive_until(|soak, _| {
                let missing = count - soak.received.frames;
                missing == 0
                    || may_drop && soak.backend.stats().losses() - before.losses() == missing
            });
        }
        let losses = self.backend.stats().losses();
        if disruptive {
            // Markers behind the last frames on each pair show that no more of those will come.
            (0..64).for_each(|marker| self.wire.send_flow(MARKERS + marker, 0..1, len));
            self.receive_until(|soak, markers| {
                markers + soak.backend.stats().losses() - losses == 64
            });
        }
        let dropped = losses - before.losses();
        (0..count).for_each(|_| self.sent.check(&self.wire.receive()));
        assert!(self.sent.gaps == 0 && (may_drop || dropped == 0), "{fault:?} lost frames");
        let purged = (count - self.received.frames).checked_sub(dropped);
        let purged = purged.expect("no more drops are counted than frames are missing");
        assert!(purged == 0 || fault == Some(ChangeRing), "{fault:?} left {purged} uncounted");
        Tally { rounds: 1, arrived: self.received.frames + count, dropped, purged }
    }

    /// `done` is also told how many markers have come.
    #[track_caller]
    fn receive_until(&mut self, done: impl Fn(&Self, u64) -> bool) {
        let (mut progress, mut markers) = (Instant::now(), 0);
        while !done(self, markers) {
            for rx in &mut self.guest.rx {
                while let Some(received) = rx.try_receive() {
                    match frame::flow(received.frame()) {
                        MARKERS.. => markers += 1,
                        _ => self.received.check(received.frame()),
                    }
                    progress = Instant::now();
                }
            }
            let stats = || self.backend.stats().0;
            assert!(progress.elapsed() < TIMEOUT, "stalled: {:?} {}", self.options, stats());
            thread::yield_now();
        }
    }
}

/// One backend and its successors, until so many frames have arrived and faults been injected.
fn run(host: &Host, mut random: Rng, (frames, faults): (u64, u64), number: u64) -> Tallies {
    let (pairs, upgrades) = (if number == 0 { 1 } else { random.usize(1..=4) }, number < RUNS);
    let mut options = [(); 2].map(|()| Options::random(&mut random, pairs));
    if number == 0 {
        options[0] = Options::defaults(pairs);
    }
    let qdisc = if number == 0 { "" } else { "--qdisc pfifo" };
    let command = if upgrades { Backend::command() } else { Footprint::measurable_backend() };
    let backend = Backend::start_as(command, host, TAP, &format!("{} {qdisc}", options[0].words));
    let iommu = if number == RUNS - 1 { ACCESS_PLATFORM } else { 0 };
    let mut soak = Soak {
        host,
        guest: Guest::with(&backend, random_driver(&mut random, pairs, iommu)),
        backend,
        wire: Wire::duplex(TAP).unlimited(),
        random,
        pairs,
        options,
        fifo: number > 0 || !FqCodel.is_present(),
        large_frames: upgrades,
        received: Checker::default(),
        sent: Checker::default(),
        flow: 0,
    };

    let (mut tallies, mut arrived, mut injected) = (Tallies::new(), 0, 0);
    let mut early = Footprint::of(&soak.backend);
    while arrived < frames || injected < faults {
        let due = injected < faults && injected * frames <= arrived * faults;
        let fault = due.then(|| match soak.random.choice(Fault::VARIANTS).unwrap() {
            _ if upgrades && injected % 4 == 3 => Upgrade,
            Upgrade if !upgrades => PauseGuest,
            fault => *fault,
        });
        let round = soak.round(fault);
        (arrived, injected) = (arrived + round.arrived, injected + u64::from(due));
        *tallies.entry(fault).or_default() += round;
        if due && injected <= faults / 2 {
            early = early.max(Footprint::of(&soak.backend));
        }
    }
    // A fair queue is freed a second after its use.
    let late = || Footprint::of(&soak.backend);
    let bounded = upgrades || rig::holds_within(TIMEOUT, || !late().has_outgrown(early));
    assert!(bounded, "the backend leaks: {early:?} in the first half, and {:?} at the end", late());
    tallies
}

fn random_faults_lose_nothing_unexplained(host: &Host) {
    let (seed, frames, faults) = (
        setting("SOAK_SEED", 1),
        scaled(setting("SOAK_FRAMES", 500_000)),
        scaled(setting("SOAK_FAULTS", 100)),
    );
    let (mut random, mut total) = (Rng::with_seed(seed), Tallies::new());
    for number in 0..=RUNS {
        let share = if number < RUNS { 2 * RUNS } else { 2 };
        let work = (frames.div_ceil(share), faults.div_ceil(share));
        for (fault, tally) in run(host, random.fork(), work, number) {
            *total.entry(fault).or_default() += tally;
        }
    }
    let details = total.iter().map(|(fault, tally)| format!("  {fault:?}: {tally:?}")).join("\n");
    println!("{}, seed {seed}:\n{details}", thread::current().name().unwrap());
}
