//! Checked traffic both ways under random faults. `tests/soak` runs it at length.
//!
//! Each round starts a burst in each direction, injects a fault while they are on their way, and
//! then settles up: every frame has arrived in order and intact, or its drop is counted. Only a ring
//! that shrinks makes the kernel purge some, and the rig's final check shows that those never
//! reached the backend.
//!
//! An upgrade would hide a leak, so one process serves the whole second half.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use itertools::Itertools;
use nix::sys::signal::SIGCONT;
use rig::KernelFeature::Backpressure;
use rig::features::*;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::{Backend, Driver, Guest, Host, PATIENCE, TAP, Wire};
use strum::VariantArray;

on_both_engines!(random_faults_lose_nothing_unexplained[Backpressure],);

const PAIRS: usize = 3;
const OPTIONS: &str = "--queue-pairs 3 --stall-timeout off --qdisc pfifo";
/// The most frames in each direction of a round. The qdisc holds them all.
const BURST: u64 = 1500;

/// The first flow that is not a round's.
const MARKERS: u16 = 0x8000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

fn random_driver(random: &mut Rng) -> Driver {
    let optional = [VERSION_1, MRG_RXBUF, EVENT_IDX, INDIRECT_DESC];
    let features = PROTOCOL_FEATURES | optional.into_iter().filter(|_| random.bool()).sum::<u64>();
    let small = features & MRG_RXBUF != 0 && random.bool();
    Driver {
        features,
        pairs: PAIRS,
        ring_size: 1 << random.u8(5..11),
        rx_layout: if small { vec![500] } else { vec![random.u32(1..30), 1600] },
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

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.arrived += other.arrived;
        self.dropped += other.dropped;
        self.purged += other.purged;
    }
}

/// What a leak would make grow.
#[derive(Clone, Copy, Debug)]
struct Footprint {
    kib: u64,
    descriptors: usize,
    mappings: usize,
}

impl Footprint {
    fn of(backend: &Backend) -> Self {
        Self {
            kib: backend.own_memory() >> 10,
            descriptors: backend.descriptors(),
            mappings: backend.mappings(),
        }
    }

    fn max(self, other: Self) -> Self {
        Self {
            kib: self.kib.max(other.kib),
            descriptors: self.descriptors.max(other.descriptors),
            mappings: self.mappings.max(other.mappings),
        }
    }

    /// The margins are for the allocator, and for a client that is just being served.
    fn has_outgrown(self, earlier: Self) -> bool {
        self.kib > earlier.kib + 1024
            || self.descriptors > earlier.descriptors + 4
            || self.mappings > earlier.mappings + 8
    }
}

struct Soak<'a> {
    host: &'a Host,
    guest: Guest,
    backend: Backend,
    wire: Wire,
    random: Rng,
    received: Checker,
    sent: Checker,
    /// Each round has a flow of its own, and so lands on some other pair.
    flow: u16,
}

impl Soak<'_> {
    /// Returns whether the fault may cost frames.
    fn inject(&mut self, fault: Fault) -> bool {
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
                let driver = random_driver(&mut self.random);
                if matches!(fault, Reset) {
                    self.guest.reset(driver);
                } else {
                    self.guest.disconnect();
                    self.guest = Guest::with(&self.backend, driver);
                }
            }
            ChangePairs => {
                self.guest.tx.iter_mut().for_each(rig::Tx::drain);
                self.guest.enable(self.random.usize(1..=PAIRS));
            }
            Upgrade => self.backend.upgrade(self.host, OPTIONS),
            ChangeLimits => {
                let mut rate =
                    || *self.random.choice(&["off", "off", "400kpps", "3gbit:1ms"]).unwrap();
                self.backend.set(&format!(
                    "--rate-to-guest {} --rate-from-guest {}",
                    rate(),
                    rate()
                ));
            }
            ChangeRing => {
                // Never 2, 3, 32 or 33, with which the kernel itself drops frames.
                let new = (3 << self.random.u8(0..10)).max(4);
                let old = self.host.link(TAP, "tx_queue_len");
                self.host.sh(&format!("ip link set tap0 txqueuelen {new}"));
                return new < old;
            }
        }
        matches!(fault, Reconnect | ChangePairs)
    }

    fn round(&mut self, fault: Option<Fault>) -> Tally {
        let before = self.backend.stats();
        (self.received, self.sent) = Default::default();
        let (count, len) = (self.random.u64(BURST / 2..=BURST), self.random.usize(60..=1514));
        self.flow = (self.flow + 1) % 30_000;
        self.wire.send_flow(self.flow, 0..count, len);
        let pair = self.random.usize(..before.active_pairs());
        (0..count).for_each(|number| {
            self.guest.tx[pair].send(&frame::build(self.flow + MARKERS + 100, number, len))
        });

        let disruptive = fault.is_some_and(|fault| self.inject(fault));
        if disruptive {
            self.receive_until(|soak, _| {
                soak.backend.stats().get("/tap/qdisc/backlog_frames") == 0
            });
        } else {
            self.receive_until(|soak, _| soak.received.frames == count);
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
        assert!(self.sent.gaps == 0 && (disruptive || dropped == 0), "{fault:?} lost frames");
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
            assert!(progress.elapsed() < PATIENCE, "stalled: {}", self.backend.stats().0);
            thread::yield_now();
        }
    }
}

fn random_faults_lose_nothing_unexplained(host: &Host) {
    let (seed, frames, faults) = (
        setting("SOAK_SEED", 1),
        scaled(setting("SOAK_FRAMES", 500_000)),
        scaled(setting("SOAK_FAULTS", 100)),
    );
    let mut random = Rng::with_seed(seed);
    let backend = Backend::start(host, OPTIONS);
    let guest = Guest::with(&backend, random_driver(&mut random));
    let wire = Wire::duplex(TAP).unlimited();
    let mut soak = Soak {
        host,
        guest,
        backend,
        wire,
        random,
        received: Checker::default(),
        sent: Checker::default(),
        flow: 0,
    };

    let (mut total, mut injected) = (Tally::default(), 0);
    let mut by_fault = BTreeMap::<Fault, Tally>::new();
    let mut early = Footprint::of(&soak.backend);
    while total.arrived < frames || injected < faults {
        if injected >= faults || injected * frames > total.arrived * faults {
            total += soak.round(None);
            continue;
        }
        let first_half = injected < faults / 2;
        let allowed = Fault::VARIANTS.iter().filter(|fault| first_half || **fault != Upgrade);
        let fault = *soak.random.choice(allowed.collect::<Vec<_>>()).unwrap();
        let round = soak.round(Some(fault));
        total += round;
        *by_fault.entry(fault).or_default() += round;
        injected += 1;
        if first_half {
            early = early.max(Footprint::of(&soak.backend));
        }
    }
    let late = Footprint::of(&soak.backend);
    let details =
        by_fault.iter().map(|(fault, tally)| format!("  {fault:?}: {tally:?}")).join("\n");
    println!(
        "{}, seed {seed}, {injected} faults: {total:?}\n{details}\n  \
         the most in the first half: {early:?}\n  at the end: {late:?}",
        thread::current().name().unwrap()
    );
    assert!(!late.has_outgrown(early), "the backend leaks");
}
