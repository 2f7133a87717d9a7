//! The instructions for each frame, the kernel's and the backend's, with the loads of `cost`.
//!
//! It runs in `qemu/lab --icount`, where a thread's run time in nanoseconds is its count.

use std::iter::zip;

use itertools::Itertools;
use perf_event::events::Software;
use perf_event::{Builder, Sampler};
use rig::Host;

use crate::reference::Reference;
use crate::results::{Results, median};
use crate::timing::{BARE, Contestant, Rounds, Timing, run_time};
use crate::{Run, coalesce, cost, lone};

pub const COUNT: &str = "instructions/frame";

/// Contestants whose counts depend on the lab's kernel, and not on the backend.
const REFERENCES: [&str; 3] = [BARE, "bare io_uring", "vhost-net"];
const GUARDED: [&str; 3] = ["backend", "io uring", "io plain"];

/// The counts of one case, in the order of `REFERENCES` and of `GUARDED`.
struct Recorded {
    case: &'static str,
    references: [u32; 3],
    guarded: &'static [u32],
}

/// What CI holds the backend to. Change these only on purpose, and say why in the commit.
const RECORDED: [Recorded; 5] = [
    Recorded { case: "RX 60", references: [2221, 2476, 2118], guarded: &[2603, 2915, 2605] },
    Recorded { case: "RX 1514", references: [2437, 2686, 2333], guarded: &[3121, 3814, 3110] },
    Recorded { case: "TX 60", references: [2842, 3038, 2095], guarded: &[3032, 3199, 3032] },
    Recorded { case: "TX 1514", references: [2971, 3168, 2305], guarded: &[3165, 3333, 3164] },
    Recorded { case: lone::CASE, references: [20_053, 20_905, 18_817], guarded: &[27_465] },
];
const ALLOWED_RISE: f64 = 1.02;
/// A tenant's card, and one that has the same queue but no filter.
pub const FILTERED: &str = "filtered";
pub const FAIR_QUEUE: &str = "fair queue";
/// The most that CI allows the one over the other in each case. The last is above the target, since
/// the frame is copied.
const ALLOWED_FOR_FILTER: [(&str, f64); 4] =
    [("RX 60", 1.10), ("RX 1514", 1.10), ("TX 60", 1.10), ("TX 1514", 1.19)];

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

/// NaN, which exceeds nothing, if it has not been measured.
fn measured(results: &Results, case: &str, contestant: &str) -> f64 {
    median(results.samples(["instructions", case, contestant, COUNT]))
}

impl Recorded {
    /// What Debian's updates of the lab's kernel have made of this case, as a factor. It is the
    /// median of the references, since a single count is on rare occasions 3% off.
    fn drift(&self, results: &Results) -> f64 {
        let factors = zip(REFERENCES, self.references)
            .map(|(name, recorded)| measured(results, self.case, name) / f64::from(recorded));
        median(&factors.filter(|factor| !factor.is_nan()).collect_vec())
    }
}

/// Says which counts have risen above the recorded ones, after allowing for the kernel's drift.
pub fn rises(results: &Results) -> Vec<String> {
    let mut rises = Vec::new();
    for recorded in &RECORDED {
        let (case, drift) = (recorded.case, recorded.drift(results));
        for (contestant, then) in zip(GUARDED, recorded.guarded) {
            let (count, expected) = (measured(results, case, contestant), f64::from(*then) * drift);
            if count > expected * ALLOWED_RISE {
                rises.push(format!(
                    "{case}/{contestant} takes {count:.0} instructions, and {} has {expected:.0}",
                    file!()
                ));
            }
        }
    }
    for (case, allowed) in ALLOWED_FOR_FILTER {
        let ratio = measured(results, case, FILTERED) / measured(results, case, FAIR_QUEUE);
        if ratio > allowed {
            rises.push(format!("{case}/{FILTERED} takes {ratio:.2} times those of {FAIR_QUEUE}"));
        }
    }
    rises
}
