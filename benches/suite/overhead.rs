//! What the backend costs besides time in a batch: idle round trip, work for each frame, memory.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SIGCONT, SIGINT};
use rig::{Backend, Driver, Guest, Host, Process, TAP, Wire, frame, sys};

use crate::results::median;
use crate::{Run, coalesce};

pub const ROUND_TRIP: &str = "round trip us";
pub const MEMORY: &str = "MiB/pair";

type Metrics = Vec<(&'static str, f64)>;

/// The host and the guest are one thread on CPU 0, and the backend sleeps on CPU 1 between frames.
fn idle(host: &Host, options: &str) -> Metrics {
    sys::pin([0]);
    let backend = Backend::start(host, &format!("--cpus 1 {options}"));
    let (mut guest, wire) = (Guest::connect(&backend), Wire::duplex(TAP));
    let (frame, mut buffer) = (frame::build(1, 0, 60), [0; 60]);
    let times = (0..1000).map(|_| {
        thread::sleep(Duration::from_micros(200));
        let start = Instant::now();
        wire.send(&frame);
        guest.rx[0].receive();
        guest.tx[0].send(&frame);
        while wire.try_receive(&mut buffer).is_none() {}
        start.elapsed().as_secs_f64() * 1e6
    });
    vec![(ROUND_TRIP, median(&times.collect::<Vec<_>>()))]
}

/// The system calls that `process` makes during `work`, if perf can count them.
fn system_calls(host: &Host, process: &Process, work: impl FnOnce()) -> Option<f64> {
    // The namespace's own sysfs hides the one that was there.
    host.sh("mount -t tracefs none /sys/kernel/tracing || true");
    let mut command = Command::new("perf");
    command.args([
        "stat",
        "-x,",
        "-e",
        "raw_syscalls:sys_enter",
        "-I",
        "20",
        "-p",
        &process.pid().to_string(),
    ]);
    let mut perf = Process::spawn(&mut command, host.path("perf.log"));
    rig::wait_until("perf counts", || {
        perf.ended().is_some() || perf.log().contains(",raw_syscalls")
    });
    work();
    perf.ended().is_none().then(|| {
        perf.signal(SIGINT);
        perf.wait();
        perf.log().lines().filter_map(|line| line.split(',').nth(1)?.parse::<f64>().ok()).sum()
    })
}

/// A flood in one direction, with a guest that sleeps on interrupts.
fn busy(host: &Host, options: &str, direction: &str) -> Metrics {
    let backend = Backend::start(host, options);
    let mut guest = Guest::with(&backend, Driver { copied: 12, ..Driver::default() });
    let mut flood = |duration| match direction {
        "rx" => thread::scope(|scope| {
            scope.spawn(|| qemu_guest::traffic::flood(TAP, 1, duration));
            while guest.rx[0].receive_within(Duration::from_millis(100)).is_some() {}
        }),
        _ => {
            let (start, frame) = (Instant::now(), frame::build(1, 0, 60));
            while start.elapsed() < duration {
                (0..100).for_each(|_| guest.tx[0].send(&frame));
            }
            guest.tx[0].drain();
        }
    };
    let count = |name: &str| backend.stats().sum(&format!("{direction}/{name}")) as f64;
    let cpu = backend.cpu_time();
    flood(Duration::from_millis(500));
    let (cpu, frames) = (backend.cpu_time() - cpu, count("frames"));
    let mut metrics = vec![
        ("CPU ns/frame", cpu.as_secs_f64() * 1e9 / frames),
        ("interrupts/frame", count("interrupts") / frames),
    ];
    // Counting slows the calls down, so it has a flood of its own.
    let calls = system_calls(host, &backend, || flood(Duration::from_millis(300)));
    metrics.extend(calls.map(|calls| ("calls/frame", calls / (count("frames") - frames))));
    metrics
}

/// The worst case: each pair's slots, and its fair queue, full of the largest frames.
fn memory(host: &Host, options: &str, pairs: usize) -> Metrics {
    let backend = Backend::start(
        host,
        &format!("--queue-pairs {pairs} --txqueuelen 5000 --stall-timeout off {options}"),
    );
    let mut guest =
        Guest::with(&backend, Driver { pairs, prefilled: false, copied: 12, ..Driver::default() });
    host.sh("ip link set tap0 mtu 65521");
    let wire = Wire::sender(TAP).unlimited();
    // Small frames first, so that the batches have grown when the large ones come.
    backend.freeze();
    for (len, frames) in [(60, 63), (65_000, 700)] {
        (0..frames * pairs)
            .for_each(|flow| wire.send(&frame::build(flow.try_into().unwrap(), 0, len)));
    }
    guest.rx.iter_mut().for_each(rig::Rx::refill);
    backend.signal(SIGCONT);
    backend.expect_asleep();
    vec![(MEMORY, backend.own_memory() as f64 / f64::from(1 << 20) / pairs as f64)]
}

pub fn measure(run: &mut Run<'_>) {
    let (backend, plain) = (("backend", ""), ("io plain", "--io plain"));
    let mut each = |repeats,
                    case: &str,
                    contestants: &[(&str, &str)],
                    measure: &(dyn Fn(&Host, &str) -> Metrics + Sync)| {
        for (name, options) in run.repeats(repeats).flat_map(|_| contestants) {
            if run.wants(case, name) {
                run.record(case, name, &Host::isolated(|host| measure(host, options)));
            }
        }
    };
    each(7, "idle", &[backend, (coalesce::ON, coalesce::OPTION), plain], &idle);
    each(3, "RX flood", &[backend, plain], &|host, options| busy(host, options, "rx"));
    each(3, "TX flood", &[backend, plain], &|host, options| busy(host, options, "tx"));
    for pairs in [1, 4] {
        let case = format!("{pairs} busy pair{}", if pairs == 1 { "" } else { "s" });
        each(1, &case, &[backend, ("aqm", "--aqm fq-codel")], &|host, options| {
            memory(host, options, pairs)
        });
    }
}
