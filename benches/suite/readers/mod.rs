//! What a kernel's TAP costs its sender and each of its readers, for `qemu/compare`.
//!
//! It runs in `qemu/lab --icount`, where the clock counts instructions. The sender and the reader
//! take turns in a fixed order, so a kernel gives the same figures in each run.

mod marks;
mod turns;

use std::fs;

use compare::names::{self, Flag, Load, Reader};
use compare::profile::{Case, Mark};
use rig::{Host, KernelFeature, sys};
use strum::IntoEnumIterator;

use crate::Run;
use turns::{Counts, Turns};

/// The frames that reach the guest before anything is counted. The queues fill meanwhile.
const WARM_UP: u64 = 2_048;
const COUNTED: u64 = 25_600;
const WATCHED_FOR_WAKES: u64 = 6_400;

/// Makes each wake of a queue run the qdisc at once, on the reader's time, and in one softirq.
/// These settings are the whole kernel's, and so only for the lab.
fn prepare_lab() {
    assert!(rig::lab::counts_instructions());
    fs::write("/proc/sys/net/core/dev_weight", "4096").unwrap();
    let is_ksoftirqd = |process: &i32| {
        fs::read_to_string(format!("/proc/{process}/comm"))
            .is_ok_and(|name| name == "ksoftirqd/0\n")
    };
    let ksoftirqd = (1..1000).find(is_ksoftirqd).expect("ksoftirqd among the first processes");
    sys::set_fifo_priority(ksoftirqd, turns::PRIORITY + 1);
}

fn metrics(load: Load, counts: &Counts, percent_lost: f64) -> Vec<(&'static str, f64)> {
    let each = |total: u64, count: u64| total as f64 / count.max(1) as f64;
    let mut metrics = vec![
        (names::SENDER, each(counts.sender, counts.sent)),
        (names::READER, each(counts.reader, counts.received)),
        (names::LOST, percent_lost),
    ];
    if load == Load::Backlog {
        metrics.push((names::DELAY, each(counts.ahead_of_urgent, counts.urgent)));
    }
    metrics
}

pub fn measure(run: &mut Run<'_>) {
    prepare_lab();
    let mut cases = Vec::new();
    for (load, flag, reader) in itertools::iproduct!(Load::iter(), Flag::iter(), Reader::iter()) {
        let (case, contestant) = (load.to_string(), reader.with(flag));
        if !run.wants(&case, &contestant) {
            continue;
        }
        if reader == Reader::VhostNet && !KernelFeature::VhostNet.is_present() {
            run.unavailable(&case, &contestant, names::READER);
            continue;
        }
        let (metrics, counts) = Host::isolated(|host| {
            let mut turns = Turns::start(host, reader, flag, load);
            turns.run(WARM_UP);
            marks::pass(Mark::Discard);
            let counts = turns.run(COUNTED);
            marks::pass(Mark::Write);
            let frames_per_wake =
                if load == Load::Backlog { turns.frames_per_wake(WATCHED_FOR_WAKES) } else { None };
            let mut metrics = metrics(load, &counts, turns.percent_lost());
            metrics.extend(frames_per_wake.map(|frames| (names::FRAMES_PER_WAKE, frames)));
            (metrics, counts)
        });
        run.record(&case, &contestant, &metrics);
        let name = format!("{contestant}, {case}");
        cases.push(Case { name, sent: counts.sent, received: counts.received });
    }
    let output = &run.options.output;
    fs::write(output.join(names::CASES), serde_json::to_vec(&cases).unwrap()).unwrap();
    // Each write to the lab's files is slow, and `fs::copy` would make thousands.
    if let Ok(symbols) = fs::read("/proc/kallsyms") {
        fs::write(output.join(names::SYMBOLS), symbols).unwrap();
    }
}
