//! The delay of urgent frames behind a flood.

use std::thread;
use std::time::{Duration, Instant};

use qemu_guest::{Qemu, traffic};
use rig::packet::Packet;
use rig::{Card, Driver, Drops, Host, KernelFeature, TAP, Wire, frame, lab, sys};

use crate::contestant::Mover;
use crate::flood::{QDISC_DROPS, TAP_DROPS};
use crate::results::{median, percentile};
use crate::{Run, coalesce, slow_guest};

pub const PACED: &str = "paced guest";
pub const LARGE: &str = "flood of large frames";
pub const REAL: &str = "ping, real guest";
pub const MEDIAN: &str = "median ms";
pub const RATE: &str = "k frames/s";
pub const LOST: &str = "lost/s";
pub const PROBES: &str = "% probes back";
pub const TAIL: &str = "99th % ms";

const GUEST_RATE: u64 = 50_000;
const WARM_UP: Duration = Duration::from_millis(300);
const DURATION: Duration = Duration::from_millis(1500);
const PROBE_FLOW: u16 = 2;

const AQM: &str = "aqm";
const MODES: [(&str, Mover); 4] = [
    ("stock", Mover::Backend("--backpressure off --rx-limit off --txqueuelen 1000")),
    ("backend", Mover::Backend("")),
    ("txqueuelen 16", Mover::Backend("--txqueuelen 16")),
    (AQM, Mover::Backend("--backpressure off --aqm fq-codel")),
];
pub const WITHOUT_FLAG: [(&str, Mover); 2] = [MODES[0], MODES[3]];
const VARIANTS: [(&str, Mover); 8] = [
    ("mixed sizes", Mover::Backend("")),
    ("qdisc pfifo", Mover::Backend("--qdisc pfifo")),
    ("rx-limit off", Mover::Backend("--rx-limit off")),
    ("rx-limit 8", Mover::Backend("--rx-limit 8")),
    ("txqueuelen 1000", Mover::Backend("--txqueuelen 1000")),
    ("vhost-net, off", Mover::VhostNet(false)),
    ("vhost-net", Mover::VhostNet(true)),
    (SHORT_VHOST_NET, Mover::VhostNet(true)),
];
const SHORT_VHOST_NET: &str = "vhost-net, ring 64";

/// The drivers that refill and kick otherwise than Linux's.
pub fn other_drivers() -> [(&'static str, Driver); 3] {
    [
        ("FreeBSD's driver", Driver::freebsd()),
        ("Windows's driver", Driver::windows()),
        ("polling driver", Driver::polling()),
    ]
}

pub fn delays(milliseconds: &[f64], probes: usize) -> [(&'static str, f64); 3] {
    [
        (MEDIAN, median(milliseconds)),
        (TAIL, percentile(milliseconds, 99)),
        (PROBES, 100.0 * milliseconds.len() as f64 / probes as f64),
    ]
}

fn rates(received: f64, lost: u64, drops: Drops, time: Duration) -> [(&'static str, f64); 4] {
    let rate = |frames: u64| frames as f64 / time.as_secs_f64();
    [
        (RATE, received / 1e3),
        (LOST, rate(lost)),
        (TAP_DROPS, rate(drops.tap)),
        (QDISC_DROPS, rate(drops.qdisc)),
    ]
}

/// fq_codel and the built-in queue must pass the probes as a flow of their own. A fifo cannot, so
/// it gives way to HTB, with a higher class for them.
pub fn favour_probes(host: &Host, mode: &str, device: &str) {
    if mode.starts_with("vhost-net") && KernelFeature::FqCodel.is_present() {
        host.sh(&format!("tc qdisc replace dev {device} root fq_codel"));
    }
    if mode == SHORT_VHOST_NET {
        host.sh(&format!("ip link set {device} txqueuelen 64"));
    }
    if mode != AQM {
        traffic::favour_sparse_flows(host, device);
    }
}

/// Sends UDP in runs of 40 datagrams, at up to `rate` of those a second, and returns their count.
fn flood_of_large_frames(rate: u32, duration: Duration) -> u64 {
    let large =
        Packet { flow: 1, segment: Some(1000), payload: vec![0; 40_000], ..Packet::default() };
    let (large, wire) = ([large.with_header()], Wire::sender(TAP).with_offloads().in_class(0x20));
    let (start, mut sent) = (Instant::now(), 0_u32);
    while start.elapsed() < duration {
        thread::sleep((Duration::from_secs(sent.into()) / rate).saturating_sub(start.elapsed()));
        wire.send_all(&large);
        sent += 40;
    }
    sent.into()
}

/// The guest has CPU 0, and works for a fixed time on each frame, so time spent starving is lost.
fn paced(
    host: &Host,
    case: &str,
    mode: &str,
    card: impl FnOnce() -> Box<dyn Card>,
) -> Vec<(&'static str, f64)> {
    let lens: &[usize] = if mode == "mixed sizes" { &[60, 1514, 60, 576, 1514] } else { &[60] };
    let guest_rate = u32::try_from(lab::scaled(GUEST_RATE)).unwrap();
    let [warm_up, end] = [WARM_UP, WARM_UP + DURATION].map(lab::stretched);
    sys::pin([1]);
    let mut card = card();
    sys::pin([1]);
    favour_probes(host, mode, TAP);
    let (start, mut milliseconds, mut timed) = (Instant::now(), Vec::new(), 0);
    let (sent, probes) = thread::scope(|scope| {
        let flood = scope.spawn(|| match case {
            LARGE => flood_of_large_frames(4 * guest_rate, end),
            _ => Wire::sender(TAP).in_class(0x20).flood(1, lens, Some(4 * guest_rate), end),
        });
        let probes = scope.spawn(|| {
            let wire = Wire::sender(TAP).in_class(0x10);
            thread::sleep(warm_up);
            let probe = |number| {
                wire.send_flow(PROBE_FLOW, number..number + 1, frame::MIN);
                thread::sleep(lab::stretched(Duration::from_millis(2)));
            };
            (0..).take_while(|_| start.elapsed() < end).map(probe).count()
        });
        sys::pin([0]);
        let quiet = lab::stretched(Duration::from_millis(200));
        while let Some(received) = card.rx().receive_within(quiet) {
            let taken = Instant::now();
            if frame::flow(received.frame()) == PROBE_FLOW {
                milliseconds.push(frame::age(received.frame()).as_secs_f64() * 1e3);
            }
            timed += u32::from((warm_up..end).contains(&(taken - start)));
            while taken.elapsed() < Duration::from_secs(1) / guest_rate {}
        }
        (flood.join().unwrap(), probes.join().unwrap())
    });
    let lost = sent + probes as u64 - card.rx().frames;
    let received = f64::from(timed) / (end - warm_up).as_secs_f64();
    [&delays(&milliseconds, probes)[..], &rates(received, lost, host.drops(TAP), end)].concat()
}

fn real_guests(host: &Host, run: &mut Run<'_>, modes: &[(&'static str, Mover)]) {
    let mut contestants = run.boot(host, &Qemu::Ten.into(), &[REAL], MEDIAN, modes);
    for contestant in &contestants {
        favour_probes(host, contestant.name, &contestant.device);
    }
    let duration = lab::stretched(DURATION);
    for _ in run.repeats(7) {
        for contestant in &mut contestants {
            let trial =
                contestant.turn(host, |vm, device| traffic::Trial::run(host, vm, device, duration));
            let received = trial.received as f64 / duration.as_secs_f64();
            let rates = rates(received, trial.lost(), trial.drops, duration);
            let delays =
                delays(&Vec::from_iter(trial.pings.iter().flatten().copied()), trial.pings.len());
            run.record(REAL, contestant.name, &[&delays[..], &rates].concat());
        }
    }
}

pub fn measure(run: &mut Run<'_>) {
    let peer = Mover::peer(run);
    let limits = [MODES[1], ("rx-limit off", Mover::Backend("--rx-limit off"))];
    let linux = (PACED, Driver::default(), [&MODES[..], &VARIANTS].concat());
    let others = other_drivers().map(|(case, driver)| (case, driver, limits.to_vec()));
    let coalescing = (coalesce::OFF.0, Mover::Backend(coalesce::OFF.1));
    let large = (LARGE, Driver::default(), vec![MODES[1], coalescing]);
    for (case, driver, modes) in
        run.repeats(7).flat_map(|_| [&linux, &large].into_iter().chain(&others))
    {
        for &(name, mover) in modes.iter().chain(&peer) {
            if run.fields(case, name, mover, MEDIAN) {
                let metrics = Host::isolated(|host| {
                    paced(host, case, name, || mover.card(host, driver.clone()))
                });
                run.record(case, name, &metrics);
            }
        }
    }
    slow_guest::measure(run, &[&[MODES[1], MODES[3]], peer.as_slice()].concat());
    Host::isolated(|host| real_guests(host, run, &[&MODES, peer.as_slice()].concat()));
}
