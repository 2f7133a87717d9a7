//! The instructions for each frame, the kernel's and the backend's, with the loads of `cost`.
//!
//! It runs in `qemu/lab --icount`, where a thread's run time in nanoseconds is its count.

use itertools::Itertools;
use perf_event::events::Software;
use perf_event::{Builder, Sampler};
use rig::Host;

use crate::reference::Reference;
use crate::results::{Results, median};
use crate::timing::{BARE, Contestant, Rounds, Timing, run_time};
use crate::{Run, coalesce, cost, lone};

pub const COUNT: &str = "instructions/frame";

/// The counts that CI holds the backend to: for each case the bare loop's, and then those of
/// `GUARDED`. Change them only on purpose, and say why in the commit.
const RECORDED: [(&str, f64, [f64; 3]); 4] = [
    ("RX 60", 2218.0, [2603.0, 2915.0, 2605.0]),
    ("RX 1514", 2436.0, [3121.0, 3814.0, 3110.0]),
    ("TX 60", 2837.0, [3032.0, 3199.0, 3032.0]),
    ("TX 1514", 2969.0, [3165.0, 3333.0, 3164.0]),
];
const GUARDED: [&str; 3] = ["backend", "io uring", "io plain"];
/// The same for a lone round trip, and the backend's defaults.
const RECORDED_LONE: (f64, f64) = (20_069.0, 27_465.0);
const ALLOWED_RISE: f64 = 1.02;
/// A tenant's card, and one that has the same queue but no filter.
pub const FILTERED: &str = "filtered";
pub const FAIR_QUEUE: &str = "fair queue";
/// The most that CI allows the one over the other in each case. The last is above the target, since
/// the frame is copied.
const ALLOWED_FOR_FILTER: [f64; 4] = [1.10, 1.10, 1.10, 1.19];

const ROUNDS: usize = 8;
/// The instructions between two samples: a prime, near the least that the kernel allows.
const PERIOD: u64 = 10_007;
/// `PERF_RECORD_MISC_CPUMODE_MASK` and `PERF_RECORD_MISC_USER`.
const CPU_MODE: u16 = 7;
const USER_MODE: u16 = 2;

fn sampler(thread: u32) -> Sampler {
    let mut builder = Builder::new(Software::TASK_CLOCK);
    builder.observe_pid(thread.cast_signed()).include_kernel().sample_period(PERIOD);
    builder.enabled(true).build().unwrap().sampled(1 << 20).unwrap()
}

/// Taking samples costs the kernel instructions, so this has rounds of its own.
fn share_of_user_space(rounds: &mut Rounds<'_>) -> f64 {
    let mut samplers = Vec::from_iter(rounds.threads.iter().copied().map(sampler));
    rounds.run(ROUNDS);
    let modes = samplers.iter_mut().flat_map(|sampler| {
        std::iter::from_fn(|| sampler.next_record().map(|record| record.misc() & CPU_MODE))
    });
    let counts = modes.counts();
    counts[&USER_MODE] as f64 / counts.values().sum::<usize>() as f64
}

fn count(mut rounds: Rounds<'_>, splits: bool) -> Vec<(&'static str, f64)> {
    let Timing(timed, _, lost) = rounds.run(1);
    assert!(timed > 0 && lost == 0, "{lost} frames were lost");
    let before = run_time(&rounds.threads);
    let Timing(frames, time, _) = rounds.run(ROUNDS);
    let total = match rounds.threads[..] {
        [] => time.as_nanos() as f64,
        _ => run_time(&rounds.threads) - before,
    } / frames as f64;
    if !splits {
        return vec![(COUNT, total)];
    }
    let user = total * share_of_user_space(&mut rounds);
    vec![(COUNT, total), ("in user space", user), ("in the kernel", total - user)]
}

pub fn measure(run: &mut Run<'_>) {
    let mut contestants = vec![
        (GUARDED[0], Contestant::Backend("")),
        (GUARDED[1], Contestant::Backend("--io uring")),
        (GUARDED[2], Contestant::Backend("--io plain")),
        (FAIR_QUEUE, Contestant::Backend("--aqm fq-codel")),
        (FILTERED, Contestant::Tenant(1)),
        ("filtered, 1024 addresses", Contestant::Tenant(1024)),
        ("vhost-net", Contestant::VhostNet),
        (BARE, Contestant::Loop(Reference::Bare)),
        ("bare io_uring", Contestant::Loop(Reference::Uring)),
    ];
    contestants.extend(Contestant::peer(run));
    let singles = cost::CASES.into_iter().filter(|load| load.len <= 1514);
    let for_streams =
        contestants.iter().filter(|(name, _)| ["backend", "vhost-net", "peer"].contains(name));
    let cases = singles
        .cartesian_product(&contestants)
        .chain(coalesce::STREAMS.into_iter().cartesian_product(for_streams));
    for (_, (load, (name, contestant))) in run.repeats(1).cartesian_product(cases) {
        if run.wants(load.name, name) {
            let splits = matches!(
                contestant,
                Contestant::Backend(_) | Contestant::Tenant(_) | Contestant::Peer(_)
            );
            let metrics =
                Host::isolated(|host| contestant.with(host, load, |rounds| count(rounds, splits)));
            run.record(load.name, name, &metrics);
        }
    }
    let contestants = lone::Contestant::all(run, COUNT);
    for (name, contestant) in run.repeats(1).flat_map(|_| &contestants) {
        run.record(lone::CASE, name, &[(COUNT, contestant.cost().nanoseconds)]);
    }
}

/// Says which counts have risen above the recorded ones. Debian updates the lab's kernel, so those
/// are first scaled by what has become of the bare loop's.
pub fn rises(results: &Results) -> Vec<String> {
    let count =
        |case, contestant| median(results.samples(["instructions", case, contestant, COUNT]));
    let rise = |case, contestant, bare: f64, recorded: f64| {
        let (count, expected) = (count(case, contestant), recorded * count(case, BARE) / bare);
        (count > expected * ALLOWED_RISE).then(|| {
            format!(
                "{case}/{contestant} takes {count:.0} instructions, and {} has {expected:.0}",
                file!()
            )
        })
    };
    let mut rises = Vec::from_iter(rise(lone::CASE, GUARDED[0], RECORDED_LONE.0, RECORDED_LONE.1));
    for ((case, bare, recorded), allowed) in RECORDED.into_iter().zip(ALLOWED_FOR_FILTER) {
        for (contestant, recorded) in GUARDED.into_iter().zip(recorded) {
            rises.extend(rise(case, contestant, bare, recorded));
        }
        let ratio = count(case, FILTERED) / count(case, FAIR_QUEUE);
        if ratio > allowed {
            rises.push(format!("{case}/{FILTERED} takes {ratio:.2} times those of {FAIR_QUEUE}"));
        }
    }
    rises
}
