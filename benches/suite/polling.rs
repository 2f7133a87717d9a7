//! Round trips with a worker that sleeps, spins, or decides for itself.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use qemu_guest::traffic::REFLECT_PORT;
use qemu_guest::{GUEST, Qemu};
use rig::{Backend, Driver, Guest, Host, TAP, TIMEOUT, Wire, frame, sys};

use crate::Run;
use crate::contestant::Mover;
use crate::overhead::ROUND_TRIP;
use crate::results::median;

pub const DENSE: &str = "back to back";
pub const THINKING: &str = "20 us between trips";
pub const SPARSE: &str = "a frame each ms";
pub const SPARSE_BOTH_WAYS: &str = "a round trip each ms";
pub const IDLE: &str = "idle";
pub const CROWDED: &str = "4 busy threads";
pub const REAL: &str = "real guest";
pub const SLEEPING: &str = "off";
pub const AUTO: &str = "backend";
pub const SPINNING: &str = "100us";
pub const MEAN: &str = "mean us";
pub const CPU: &str = "% of a CPU";

const MODES: [(&str, &str); 3] =
    [(SLEEPING, "--busy-poll off"), (AUTO, ""), (SPINNING, "--busy-poll 100us")];
const THINKING_TIME: Duration = Duration::from_micros(20);
const DURATION: Duration = Duration::from_millis(500);

type Metrics = Vec<(&'static str, f64)>;

/// A timer would miss a short time by far.
fn wait(time: Duration) {
    if time > THINKING_TIME {
        return thread::sleep(time);
    }
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// Repeats `exchange` after each `pause`.
fn time(backend: Option<&Backend>, pause: Duration, mut exchange: impl FnMut()) -> Metrics {
    let cpu_time = || backend.map(|backend| backend.cpu_time());
    let (start, cpu_before, mut times) = (Instant::now(), cpu_time(), Vec::new());
    while start.elapsed() < DURATION {
        wait(pause);
        let start = Instant::now();
        exchange();
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    let mean = times.iter().sum::<f64>() / times.len() as f64;
    let cpu = cpu_time().zip(cpu_before).map(|(after, before)| after - before);
    let cpu = cpu.map(|cpu| (CPU, 100.0 * cpu.div_duration_f64(start.elapsed())));
    [(ROUND_TRIP, median(&times)), (MEAN, mean)].into_iter().chain(cpu).collect()
}

/// Runs `work` while `count` threads spin, on CPUs 0 and 1 in turn.
pub fn beside_busy_threads<T>(count: usize, work: impl FnOnce() -> T) -> T {
    let (done, start) = (&AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for number in 0..count {
            scope.spawn(move || {
                sys::pin([number % 2]);
                while !done.load(Relaxed) && start.elapsed() < TIMEOUT {}
            });
        }
        let result = work();
        done.store(true, Relaxed);
        result
    })
}

/// The host and the guest are one thread on CPU 0, and the backend has CPU 1. The thread polls,
/// unless others want its CPU.
fn software_guest(host: &Host, case: &str, options: &str) -> Metrics {
    sys::pin([0]);
    let backend = Backend::start(host, &format!("--cpus 1 {options}"));
    let mut guest = Guest::with(&backend, Driver { polls: case != CROWDED, ..Driver::default() });
    let (wire, frame, mut buffer) = (Wire::duplex(TAP), frame::build(1, 0, 60), [0; 60]);
    let mut exchange = || {
        wire.send(&frame);
        guest.rx[0].receive();
        if case != SPARSE {
            guest.tx[0].send(&frame);
            if case == CROWDED {
                guest.tx[0].drain();
            }
            while wire.try_receive(&mut buffer).is_none() {}
        }
    };
    (0..100).for_each(|_| exchange());
    let backend = Some(&backend);
    match case {
        DENSE => time(backend, Duration::ZERO, exchange),
        THINKING => time(backend, THINKING_TIME, exchange),
        CROWDED => beside_busy_threads(4, || time(backend, Duration::ZERO, exchange)),
        IDLE => {
            thread::sleep(DURATION);
            time(backend, DURATION, || ()).split_off(2)
        }
        _ => time(backend, Duration::from_millis(1), exchange),
    }
}

/// A UDP request to a program in the guest and its response, back to back. Nothing is pinned.
fn real_guests(host: &Host, run: &mut Run<'_>) {
    let backends = MODES.map(|(name, options)| (name, Mover::Backend(options)));
    let movers = [&backends[..], &[("QEMU tap", Mover::QemuTap(true))]].concat();
    let mut contestants = run.boot(host, &Qemu::Ten.into(), &[REAL], ROUND_TRIP, &movers);
    for _ in run.repeats(7) {
        for contestant in &mut contestants {
            let backend = contestant.backend.take();
            let metrics = contestant.turn(host, |vm, _| {
                vm.sh("pidof agent || agent reflect");
                let socket = UdpSocket::bind(("0.0.0.0", 0)).unwrap();
                socket.connect((GUEST, REFLECT_PORT)).unwrap();
                socket.set_read_timeout(Some(TIMEOUT)).unwrap();
                time(backend.as_ref(), Duration::ZERO, || {
                    socket.send(&[0]).and_then(|_| socket.recv(&mut [0])).unwrap();
                })
            });
            contestant.backend = backend;
            run.record(REAL, contestant.name, &metrics);
        }
    }
}

pub fn measure(run: &mut Run<'_>) {
    for (case, repeats) in
        [(DENSE, 7), (THINKING, 7), (SPARSE, 7), (SPARSE_BOTH_WAYS, 7), (IDLE, 1), (CROWDED, 7)]
    {
        for (name, options) in run.repeats(repeats).flat_map(|_| MODES) {
            if run.wants(case, name) {
                run.record(case, name, &Host::isolated(|host| software_guest(host, case, options)));
            }
        }
    }
    Host::isolated(|host| real_guests(host, run));
}
