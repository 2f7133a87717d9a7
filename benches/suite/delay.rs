//! The delay of urgent frames behind a flood.

use std::thread;
use std::time::{Duration, Instant};

use rig::{Backend, Guest, Host, TAP, Wire, frame, sys};
use vm::traffic;

use crate::contestant::Mover;
use crate::results::{median, percentile};
use crate::{Run, isolated};

pub const PACED: &str = "paced guest";
pub const MEDIAN: &str = "median ms";
pub const RATE: &str = "k frames/s";
pub const LOST: &str = "lost/s";
pub const PROBES: &str = "% probes back";
const TAIL: &str = "99th % ms";

const GUEST_RATE: u32 = 50_000;
const WARM_UP: Duration = Duration::from_millis(300);
const DURATION: Duration = Duration::from_millis(1500);
const PROBE_FLOW: u16 = 2;

const AQM: &str = "aqm";
const MODES: [(&str, &str); 4] = [
    ("stock", "--backpressure off --rx-limit off --txqueuelen 1000"),
    ("backend", ""),
    ("txqueuelen 16", "--txqueuelen 16"),
    (AQM, "--backpressure off --aqm fq-codel"),
];
const VARIANTS: [(&str, &str); 4] = [
    ("mixed sizes", ""),
    ("rx-limit off", "--rx-limit off"),
    ("rx-limit 8", "--rx-limit 8"),
    ("txqueuelen 1000", "--txqueuelen 1000"),
];

fn delays(milliseconds: &[f64], probes: usize) -> [(&'static str, f64); 3] {
    [
        (MEDIAN, median(milliseconds)),
        (TAIL, percentile(milliseconds, 99)),
        (PROBES, 100.0 * milliseconds.len() as f64 / probes as f64),
    ]
}

/// Puts the probes in a higher HTB class, except for the built-in queue, which must pass them as a
/// flow of their own.
fn favour_probes(host: &Host, mode: &str, device: &str) {
    if mode != AQM {
        traffic::prioritise(host, device);
    }
}

/// The guest has CPU 0, and works for a fixed time on each frame, so time spent starving is lost.
fn paced(host: &Host, mode: &str, options: &str, lens: &[usize]) -> Vec<(&'static str, f64)> {
    sys::pin([1]);
    let backend = Backend::start(host, options);
    let mut guest = Guest::connect(&backend);
    favour_probes(host, mode, TAP);
    let (start, mut milliseconds, mut timed) = (Instant::now(), Vec::new(), 0);
    let (sent, probes) = thread::scope(|scope| {
        let flood = scope.spawn(|| {
            Wire::sender(TAP).in_class(0x20).flood(
                1,
                lens,
                Some(4 * GUEST_RATE),
                WARM_UP + DURATION,
            )
        });
        let probes = scope.spawn(|| {
            let wire = Wire::sender(TAP).in_class(0x10);
            thread::sleep(WARM_UP);
            let probe = |number| {
                wire.send_flow(PROBE_FLOW, number..number + 1, frame::MIN);
                thread::sleep(Duration::from_millis(2));
            };
            (0..).take_while(|_| start.elapsed() < WARM_UP + DURATION).map(probe).count()
        });
        sys::pin([0]);
        while let Some(received) = guest.rx[0].receive_within(Duration::from_millis(200)) {
            let taken = Instant::now();
            if frame::flow(received.frame()) == PROBE_FLOW {
                milliseconds.push(frame::age(received.frame()).as_secs_f64() * 1e3);
            }
            timed += u32::from((WARM_UP..WARM_UP + DURATION).contains(&(taken - start)));
            while taken.elapsed() < Duration::from_secs(1) / GUEST_RATE {}
        }
        (flood.join().unwrap(), probes.join().unwrap())
    });
    let lost = sent + probes as u64 - guest.rx[0].frames;
    let rates = [
        (RATE, f64::from(timed) / DURATION.as_secs_f64() / 1e3),
        (LOST, lost as f64 / (WARM_UP + DURATION).as_secs_f64()),
    ];
    [&delays(&milliseconds, probes)[..], &rates].concat()
}

pub fn measure(run: &mut Run<'_>) {
    for (name, options) in run.repeats(3).flat_map(|_| MODES.iter().chain(&VARIANTS)) {
        if run.wants(PACED, name) {
            let lens: &[usize] =
                if *name == "mixed sizes" { &[60, 1514, 60, 576, 1514] } else { &[60] };
            run.record(PACED, name, &isolated(|host| paced(host, name, options, lens)));
        }
    }
    isolated(|host| {
        const CASE: &str = "ping, real guest";
        let mut contestants = run.boot(
            host,
            &[CASE],
            MEDIAN,
            &MODES.map(|(name, options)| (name, Mover::Backend(options))),
        );
        for contestant in &contestants {
            favour_probes(host, contestant.name, &contestant.device);
        }
        for _ in run.repeats(3) {
            for contestant in &mut contestants {
                let trial = contestant
                    .turn(host, |vm, device| traffic::Trial::run(host, vm, device, DURATION));
                let rate = |frames: u64| frames as f64 / DURATION.as_secs_f64();
                let rates = [(RATE, rate(trial.received) / 1e3), (LOST, rate(trial.lost()))];
                run.record(
                    CASE,
                    contestant.name,
                    &[&delays(&trial.pings, traffic::Trial::PINGS)[..], &rates].concat(),
                );
            }
        }
    });
}
