//! Profiling the programs of the package, with neither cargo nor a checkout.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rig::KernelFeature::Uprobes;
use rig::{Backend, Guest, Host, TIMEOUT, Wire, frame, lab};
use timeline::perf;

use crate::support::tools::{PACKAGE, Tool, fetched};

once!(
    perf_names_a_workers_whole_stack[Tool::Package, Tool::Perf],
    the_timeline_records_a_tap_that_is_in_use[Uprobes, Tool::Package, Tool::Perf],
);

const TAP: &str = "installed0";

/// Runs `work` while the packaged backend moves a flood.
fn under_a_flood<T: Send>(host: &Host, work: impl FnOnce(u32) -> T + Send) -> T {
    host.run(["dpkg", "-x", fetched(PACKAGE).to_str().unwrap(), "."]);
    let backend =
        Backend::start_as(Command::new(host.path("usr/bin/vhost-user-tap")), host, TAP, "");
    let (mut guest, pid, done) = (Guest::connect(&backend), backend.pid(), AtomicBool::new(false));
    let rate = u32::try_from(lab::scaled(20_000)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (wire, start) = (Wire::sender(TAP), Instant::now());
            while !done.load(Relaxed) && start.elapsed() < lab::stretched(TIMEOUT) {
                wire.flood(1, &[frame::MIN], Some(rate), Duration::from_millis(50));
            }
        });
        let work = scope.spawn(move || work(pid));
        while !work.is_finished() {
            guest.rx[0].receive_within(Duration::from_millis(100));
        }
        done.store(true, Relaxed);
        while guest.rx[0].receive_within(lab::stretched(Duration::from_millis(300))).is_some() {}
        backend.distrust_guests();
        work.join().unwrap()
    })
}

fn perf_names_a_workers_whole_stack(host: &Host) {
    let record =
        "perf record -g --sample-cpu --event cpu-clock --no-buildid --no-bpf-event -o perf.data";
    under_a_flood(host, |pid| host.sh(&format!("{record} --pid {pid} -- sleep 2")));
    let script = host.sh("perf script --no-inline --fields comm,pid,tid,cpu,time,event,ip,sym");
    let mut samples = perf::events(&script);
    samples.retain(|sample| sample.thread.starts_with("vut-pair-"));
    let has = |sample: &perf::Event<'_>, name| sample.stack.iter().any(|one| one.contains(name));
    let whole = samples.iter().filter(|one| has(one, "vhost_user_tap") && has(one, "thread_start"));
    // A sample in the C library can find the frame pointer's register in other use.
    let (whole, all) = (whole.count(), samples.len());
    assert!(whole > all * 3 / 4, "{whole} of {all} stacks reach the thread's start");
}

fn the_timeline_records_a_tap_that_is_in_use(host: &Host) {
    let _turn = super::turn_with_perf();
    let timeline = "env -i PATH=/usr/bin:/bin HOME=$PWD usr/bin/vhost-user-tap-timeline";
    let (summary, refusals) = under_a_flood(host, |_| {
        let refusals = format!("! {timeline} {TAP} --queue 1 2>&1; ! {timeline} absent0 2>&1");
        (host.sh(&format!("{timeline} {TAP} --duration 1s --output out")), host.sh(&refusals))
    });
    assert!(summary.starts_with("installed0, queue 0\n"), "{summary}");
    assert!(!summary.contains("since"), "something was not recorded: {summary}");
    assert!(refusals.contains("has no queue 1") && refusals.contains("no device absent0"));
    let read = |name| std::fs::read_to_string(host.path(name)).unwrap();
    assert!(read("out/timeline.svg").contains("installed0, queue 0"));
    let trace: serde_json::Value = serde_json::from_str(&read("out/timeline.json")).unwrap();
    assert!(trace["traceEvents"].as_array().unwrap().len() > 100, "{trace}");
}
