//! The benchmarks. They need root: see `benches/run`, and `docs/performance.md` for the method.
//!
//! Each scenario measures its contestants in turn, several times over, so that a ratio compares
//! runs that lay side by side.

mod bridge;
mod changes;
mod coalesce;
mod contestant;
mod cost;
mod coupling;
mod delay;
mod fleet;
mod flood;
mod instructions;
mod load;
mod lone;
mod neighbour;
mod origin;
mod overhead;
mod passt;
mod pktgen;
mod plot;
mod polling;
mod profile;
mod rate;
mod readers;
mod reference;
mod results;
mod shaping;
mod sharing;
mod slow_guest;
mod targets;
mod tcp;
mod timing;
mod upgrade;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use itertools::Itertools;
use rig::lab;

use changes::Earlier;
use origin::Origin;
use results::Results;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Scenario {
    /// The time for each frame, beside a bare read or write loop
    Cost,
    /// The same for runs of TCP and UDP frames, with each mode of --coalesce
    Coalesce,
    /// The instructions for each frame, beside vhost-net's; fails if they have risen
    Instructions,
    /// The CPU time for one request and its reply, beside a bare epoll loop
    Lone,
    /// Frames received and lost under a flood
    Flood,
    /// iperf3 with a real guest
    Tcp,
    /// The same behind an IOMMU, with strict and with static mappings
    Iommu,
    /// Idle round trip, work for each frame, and memory
    Overhead,
    /// Round trips and CPU time with --busy-poll
    Polling,
    /// The delay of urgent frames behind a flood
    Delay,
    /// Who has the CPU while the built-in queue serves a real guest under a flood
    Sharing,
    /// What a dead or slow guest costs a healthy one
    Neighbour,
    /// From one guest to another across a bridge, with --sndbuf and without
    Bridge,
    /// How well limits on rates are kept
    Rate,
    /// The delay of a sparse flow behind a limit on the rate, beside tc's
    Shaping,
    /// The pause of a take-over
    Upgrade,
    /// One scrape of 100 backends
    Fleet,
    /// pktgen into a guest that drops in XDP, for QEMU's tap, vhost-net and the backend
    Coupling,
    /// The instructions of a TAP's sender and of its readers, which qemu/compare judges
    Readers,
}

impl Scenario {
    /// Whether it needs `qemu/lab --icount`.
    fn counts_instructions(self) -> bool {
        matches!(self, Self::Instructions | Self::Readers)
    }
}

#[derive(Parser)]
#[command(name = "benches/run")]
struct Options {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// Only the measurements whose "case/contestant" matches, such as 'RX 60/backend' or '*/backend|peer'
    #[arg(long, value_name = "PATTERN")]
    only: Option<String>,
    /// How often each is repeated [default: up to 15, by scenario]
    #[arg(long, value_name = "N")]
    repeats: Option<NonZeroUsize>,
    /// Another backend for `cost`, `coalesce`, `instructions`, `lone` and `delay`: a shell command that listens on {socket} and creates
    /// {tap}
    #[arg(long, value_name = "COMMAND")]
    peer: Option<String>,
    /// Record the run with perf, and draw a flame graph
    #[arg(long)]
    profile: bool,
    /// Print each change since the run that wrote this results.json
    #[arg(long, value_name = "OLD.json", value_parser = Earlier::read)]
    compare: Option<Earlier>,
    /// Fail if a target is missed
    #[arg(long)]
    strict: bool,
    /// Where the results go
    #[arg(long, value_name = "DIRECTORY", default_value = "target/bench")]
    output: PathBuf,
    /// Run in the lab, and not only what this host's kernel cannot run
    #[arg(long)]
    lab: bool,
    /// Run in the lab on this kernel, as qemu/lab takes it
    #[arg(long, value_name = "PATH")]
    kernel: Option<String>,
    /// The checkout's, as `benches/run` finds it
    #[arg(long, hide = true, default_value = "unknown")]
    commit: String,
    /// Passed by `cargo bench`; `cargo test` leaves it out, and nothing is run
    #[arg(long, hide = true)]
    bench: bool,
    /// Prints the lab's kernel, the output directory, the scenarios that need the lab, and those
    /// that need it with --icount, a line each
    #[arg(long, hide = true)]
    plan_lab: bool,
    /// In the lab, the scenarios that it was started for
    #[arg(long, hide = true, value_delimiter = ',')]
    planned: Vec<Scenario>,
    /// In the lab, where the results go. It must be under `target`
    #[arg(long, hide = true, default_value = "target/lab/bench")]
    lab_output: PathBuf,
    /// In the lab, whether the host has measured anything
    #[arg(long, hide = true)]
    host_measured: bool,
    #[command(flatten)]
    coupling: coupling::Options,
}

impl Options {
    /// The scenarios to run here, and those to leave to the lab.
    fn split(&self) -> (Vec<Scenario>, Vec<Scenario>) {
        let asked = if self.planned.is_empty() { &self.scenarios } else { &self.planned };
        let wanted =
            Scenario::value_variants().iter().filter(|one| asked.is_empty() || asked.contains(one));
        let forced = (self.lab || self.kernel.is_some()) && !lab::is_inside();
        wanted.partition(|scenario| {
            if scenario.counts_instructions() {
                return lab::counts_instructions();
            }
            !forced && self.lacking(**scenario).is_empty()
        })
    }

    /// Whether no other part of the run has had results, or may yet have.
    fn is_all_here(&self) -> bool {
        self.split().1.is_empty() && !self.host_measured
    }

    fn lacking(&self, scenario: Scenario) -> Vec<rig::KernelFeature> {
        let mut needs = match scenario {
            Scenario::Coupling => self.coupling.needs(),
            Scenario::Neighbour | Scenario::Bridge => vec![rig::KernelFeature::Backpressure],
            _ => Vec::new(),
        };
        needs.retain(|feature| !feature.is_present());
        needs
    }
}

/// What a scenario gets.
struct Run<'a> {
    options: &'a Options,
    results: &'a mut Results,
    scenario: Scenario,
}

impl Run<'_> {
    fn wants(&self, case: &str, contestant: &str) -> bool {
        let matches =
            |pattern: &str, text| pattern == "*" || pattern.split('|').any(|choice| choice == text);
        let only =
            self.options.only.as_deref().map(|only| only.split_once('/').unwrap_or((only, "*")));
        only.is_none_or(|only| matches(only.0, case) && matches(only.1, contestant))
    }

    fn repeats(&self, usual: usize) -> std::ops::Range<usize> {
        0..self.options.repeats.map_or(usual, NonZeroUsize::get)
    }

    fn record(&mut self, case: &str, contestant: &str, metrics: &[(&str, f64)]) {
        let shown: Vec<_> = metrics
            .iter()
            .map(|(metric, value)| format!("{} {metric}", results::figure(*value)))
            .collect();
        eprintln!("{}: {case}/{contestant}: {}", self.scenario, shown.join(", "));
        for (metric, value) in metrics {
            self.results.row(&self.scenario.to_string(), case, contestant, metric).push(*value);
        }
    }

    fn unavailable(&mut self, case: &str, contestant: &str, metric: &str) {
        self.results.row(&self.scenario.to_string(), case, contestant, metric);
    }
}

/// Writes and prints what has been measured, and says what is wrong with it.
fn report(options: &Options, results: &Results) -> Result<(), String> {
    let (origin, (targets, missed)) = (Origin::here(&options.commit), targets::table(results));
    let caveat = if lab::is_emulated() && !lab::counts_instructions() {
        " All is emulated, so the figures rank only roughly."
    } else {
        ""
    };
    let changes = options.compare.as_ref().map(|earlier| earlier.changes(results));
    let report = format!(
        "Of {origin}.{caveat}\n\n{}{targets}{}",
        results.tables(),
        changes.iter().flatten().join("")
    );
    print!("{report}");
    std::fs::write(options.output.join("results.md"), report).unwrap();
    std::fs::write(options.output.join("results.json"), format!("{:#}\n", results.json(&origin)))
        .unwrap();
    plot::cost(results, &options.output.join("cost.svg")).unwrap();
    plot::delay(results, &options.output.join("delay.svg")).unwrap();
    let rises = instructions::rises(results);
    match changes {
        _ if !rises.is_empty() => Err(rises.join("\n")),
        _ if options.strict && missed > 0 => Err(format!("{missed} target(s) missed")),
        Some(None) if options.is_all_here() => {
            Err("the earlier run has none of these measurements".into())
        }
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    run(Options::parse())
        .inspect_err(|error| eprintln!("benches/run: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(mut options: Options) -> Result<(), String> {
    if !options.bench {
        return Ok(());
    }
    let (here, elsewhere) = options.split();
    if options.plan_lab {
        let kernel = options.kernel.as_deref().unwrap_or("7.3");
        let [timed, counted] = [false, true].map(|counted| {
            elsewhere.iter().filter(|one| one.counts_instructions() == counted).join(",")
        });
        println!("{kernel}\n{}\n{timed}\n{counted}", options.output.display());
        return Ok(());
    }
    if !options.planned.is_empty() {
        options.output = options.lab_output.clone();
    }
    for scenario in elsewhere {
        let lacking = options.lacking(scenario).iter().join(", ");
        if !lacking.is_empty() {
            eprintln!("{scenario} cannot run on this kernel, which lacks {lacking}");
            assert!(!lab::is_inside(), "nor is there another kernel to try");
        }
    }
    if here.is_empty() {
        return Ok(());
    }
    assert!(
        lab::counts_instructions()
            || std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= 2),
        "the benchmarks use CPUs 0 and 1"
    );
    std::fs::create_dir_all(&options.output).unwrap();
    let (start, mut results) = (Instant::now(), Results::default());
    let recording = options.profile.then(|| profile::Recording::start(&options.output));
    for scenario in here {
        let measure = match scenario {
            Scenario::Cost => cost::measure,
            Scenario::Coalesce => coalesce::measure,
            Scenario::Instructions => instructions::measure,
            Scenario::Lone => lone::measure,
            Scenario::Flood => flood::measure,
            Scenario::Tcp => tcp::measure,
            Scenario::Iommu => tcp::measure_iommu,
            Scenario::Overhead => overhead::measure,
            Scenario::Polling => polling::measure,
            Scenario::Delay => delay::measure,
            Scenario::Sharing => sharing::measure,
            Scenario::Neighbour => neighbour::measure,
            Scenario::Bridge => bridge::measure,
            Scenario::Rate => rate::measure,
            Scenario::Shaping => shaping::measure,
            Scenario::Upgrade => upgrade::measure,
            Scenario::Fleet => fleet::measure,
            Scenario::Coupling => coupling::measure,
            Scenario::Readers => readers::measure,
        };
        measure(&mut Run { options: &options, results: &mut results, scenario });
    }

    if results.0.is_empty() {
        let nothing =
            format!("--only '{}' matches nothing", options.only.as_deref().unwrap_or("*"));
        return if options.is_all_here() { Err(nothing) } else { Ok(()) };
    }
    let outcome = report(&options, &results);
    if let Some(recording) = recording {
        recording.finish();
    }
    println!("Took {} s.", start.elapsed().as_secs());
    if options.planned.is_empty() {
        println!("The table, JSON and plots are in {}.", options.output.display());
    }
    outcome
}
