//! The delay of a sparse flow beside traffic that fills a limit on the rate.

use std::thread;
use std::time::{Duration, Instant};

use qemu_guest::{GUEST, Qemu, traffic};
use rig::features::{GUEST_CSUM, GUEST_TSO4, MODERN};
use rig::packet::Packet;
use rig::{Backend, Driver, Guest, Host, KernelFeature, TAP, Wire, frame};
use serde_json::Value;

use crate::Run;
use crate::contestant::Mover;
use crate::delay::{MEDIAN, PROBES, TAIL};
use crate::results::{median, percentile};

pub const EARLY: &str = "median ms, first second";
pub const SHARE: &str = "of the limit";
pub const BLAME: &str = "warnings";

/// With the limit in Mbit/s, and the most that ping should take in milliseconds.
pub const DOWNLOADS: [(&str, u32, f64); 2] =
    [("download, 100mbit", 100, 10.0), ("download, 10mbit", 10, 15.0)];
/// With the limit in Mbit/s, and whether the frames are GSO frames, and not as long as the MTU.
pub const FLOODS: [(&str, u32, bool); 3] = [
    ("64 kB frames, 100mbit", 100, false),
    ("64 kB TSO frames, 100mbit", 100, true),
    ("64 kB TSO frames, 10mbit", 10, true),
];

/// The contestants that have no option but the rate, with the flag and without it.
pub const DEFAULTS: [&str; 2] = ["backend", "backend, off"];
const TC: &str = "HTB and fq_codel";
const OPTIONS: [(&str, &str); 4] = [
    (DEFAULTS[0], ""),
    (DEFAULTS[1], "--backpressure off"),
    ("lossless", "--qdisc pfifo --stall-timeout off"),
    (TC, ""),
];

/// It outlasts the default `--stall-timeout`.
const SECONDS: u32 = 4;
const PROBES_A_SECOND: u32 = 50;
const LEN: usize = 64_000;

/// Those of [`OPTIONS`] that are wanted, and that this kernel allows.
fn contestants(run: &mut Run<'_>, case: &str) -> Vec<(&'static str, &'static str)> {
    let mut all = OPTIONS.to_vec();
    all.retain(|(name, options)| {
        run.fields(case, name, Mover::Backend(options), MEDIAN)
            && (*name != TC || KernelFeature::FqCodel.is_present())
    });
    all
}

fn limit(host: &Host, name: &str, backend: &Backend, device: &str, mbits: u32) {
    if name != TC {
        return backend.set(&format!("--rate-to-guest {mbits}mbit"));
    }
    host.sh(&format!(
        "tc qdisc replace dev {device} root handle 1: htb default 1
         tc class add dev {device} parent 1: classid 1:1 htb rate {mbits}mbit quantum 1514
         tc qdisc add dev {device} parent 1:1 fq_codel"
    ));
}

fn warnings(backend: &Backend) -> f64 {
    backend.log().matches(": warn: ").count() as f64
}

/// `probes` are in the order of their sending. One that is lost counts as the whole run's length.
fn delays(probes: &[Option<f64>]) -> [(&'static str, f64); 4] {
    let all = Vec::from_iter(probes.iter().map(|ms| ms.unwrap_or(f64::from(1000 * SECONDS))));
    [
        (MEDIAN, median(&all)),
        (EARLY, median(&all[..PROBES_A_SECOND as usize])),
        (TAIL, percentile(&all, 99)),
        (PROBES, 100.0 * probes.iter().flatten().count() as f64 / all.len() as f64),
    ]
}

fn downloads(host: &Host, run: &mut Run<'_>, case: &str, mbits: u32) {
    let movers = contestants(run, case).into_iter();
    let movers = Vec::from_iter(movers.map(|(name, options)| (name, Mover::Backend(options))));
    let mut contestants = run.boot(host, &Qemu::Ten.into(), &[case], MEDIAN, &movers);
    for contestant in &contestants {
        let backend = contestant.backend.as_ref().unwrap();
        limit(host, contestant.name, backend, &contestant.device, mbits);
    }
    for _ in run.repeats(3) {
        for contestant in &mut contestants {
            let before = warnings(contestant.backend.as_ref().unwrap());
            let (output, pings) = contestant.turn(host, |vm, _| {
                traffic::await_iperf(vm);
                let (count, interval) =
                    (SECONDS * PROBES_A_SECOND, Duration::from_secs(1) / PROBES_A_SECOND);
                thread::scope(|scope| {
                    let pings = scope.spawn(|| traffic::ping(host, count as usize, interval));
                    let iperf = format!("iperf3 --json --client {GUEST} --time {SECONDS}");
                    (host.sh(&iperf), pings.join().unwrap())
                })
            });
            let end = &serde_json::from_str::<Value>(&output).unwrap()["end"];
            let bits = end["sum_received"]["bits_per_second"].as_f64().expect(&output);
            let blame = warnings(contestant.backend.as_ref().unwrap()) - before;
            let rest = [(SHARE, bits / 1e6 / f64::from(mbits)), (BLAME, blame)];
            run.record(case, contestant.name, &[&delays(&pings)[..], &rest].concat());
        }
    }
}

/// Calls `send` so many times a second, and returns at the end of the run.
fn paced(per_second: u32, send: impl Fn(u32)) {
    let start = Instant::now();
    for number in 0..SECONDS * per_second {
        thread::sleep(
            (Duration::from_secs(number.into()) / per_second).saturating_sub(start.elapsed()),
        );
        send(number);
    }
}

/// A software guest is sent large frames at twice the limit.
fn flood(
    host: &Host,
    (name, options): (&str, &str),
    mbits: u32,
    gso: bool,
) -> Vec<(&'static str, f64)> {
    let backend = Backend::start(host, options);
    let driver = Driver { features: MODERN | GUEST_CSUM | GUEST_TSO4, ..Driver::default() };
    let mut guest = Guest::with(&backend, driver);
    host.sh(&format!("ip link set {TAP} mtu {}", if gso { 1500 } else { 65_521 }));
    limit(host, name, &backend, TAP, mbits);
    let (segment, payload) = (gso.then_some(1448), vec![0; LEN]);
    let large =
        [Packet { tcp: true, flow: 1, segment, payload, ..Packet::default() }.with_header()];
    let (mut probes, mut bytes) = (vec![None; (SECONDS * PROBES_A_SECOND) as usize], 0);
    let (before, start) = (warnings(&backend), Instant::now());
    thread::scope(|scope| {
        let wire = Wire::sender(TAP).with_offloads().unlimited();
        let per_second = 2 * mbits * 125_000 / u32::try_from(LEN).unwrap();
        scope.spawn(move || paced(per_second, |_| _ = wire.send_all(&large)));
        let wire = Wire::sender(TAP).unlimited();
        let probe = move |number: u32| [frame::build(2, number.into(), frame::MIN)];
        scope.spawn(move || paced(PROBES_A_SECOND, |number| _ = wire.send_all(&probe(number))));
        while let Some(received) = guest.rx[0].receive_within(Duration::from_secs(1)) {
            let received = received.frame();
            bytes += if start.elapsed().as_secs() < SECONDS.into() { received.len() } else { 0 };
            if frame::flow(received) == 2 {
                let number = usize::try_from(frame::number(received)).unwrap();
                probes[number] = Some(frame::age(received).as_secs_f64() * 1e3);
            }
        }
    });
    let share = bytes as f64 / f64::from(125_000 * mbits * SECONDS);
    [&delays(&probes)[..], &[(SHARE, share), (BLAME, warnings(&backend) - before)]].concat()
}

pub fn measure(run: &mut Run<'_>) {
    for (case, mbits, _) in DOWNLOADS {
        Host::isolated(|host| downloads(host, run, case, mbits));
    }
    for (case, mbits, gso) in run.repeats(1).flat_map(|_| FLOODS) {
        for contestant in contestants(run, case) {
            run.record(
                case,
                contestant.0,
                &Host::isolated(|host| flood(host, contestant, mbits, gso)),
            );
        }
    }
}
