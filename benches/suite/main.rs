//! The benchmarks. They need root: see `benches/run`, and `docs/performance.md` for the method.
//!
//! Each scenario measures its contestants in turn, several times over, so that a ratio compares
//! runs that lay side by side.

mod contestant;
mod cost;
mod delay;
mod flood;
mod overhead;
mod pktgen;
mod plot;
mod profile;
mod reference;
mod results;
mod targets;
mod tcp;

use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use rig::Host;

use results::Results;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Scenario {
    /// The time for each frame, beside a bare read or write loop
    Cost,
    /// Frames received and lost under a flood
    Flood,
    /// iperf3 with a real guest
    Tcp,
    /// Idle round trip, work for each frame, and memory
    Overhead,
    /// The delay of urgent frames behind a flood
    Delay,
}

#[derive(Debug, Parser)]
#[command(name = "benches/run")]
struct Options {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,
    /// Only the measurements whose "case/contestant" matches, such as 'RX 60/backend' or '*/backend|peer'
    #[arg(long, value_name = "PATTERN")]
    only: Option<String>,
    /// How often each is repeated [default: 3, and more for the short ones]
    #[arg(long, value_name = "N")]
    repeats: Option<usize>,
    /// Another backend for `cost`: a shell command that listens on {socket} and creates {tap}
    #[arg(long, value_name = "COMMAND")]
    peer: Option<String>,
    /// Record the run with perf, and draw a flame graph of the workers
    #[arg(long)]
    profile: bool,
    /// Where the results go
    #[arg(long, value_name = "DIRECTORY", default_value = "target/bench")]
    output: PathBuf,
    /// Passed by `cargo bench`; `cargo test` leaves it out, and nothing is run
    #[arg(long, hide = true)]
    bench: bool,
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
        0..self.options.repeats.unwrap_or(usual)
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

/// Runs `measure` in a network namespace of its own, and leaves the caller's CPUs as they are.
fn isolated<T: Send>(measure: impl FnOnce(&Host) -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| measure(&Host::new("auto"))).join().unwrap())
}

fn main() {
    let options = Options::parse();
    if !options.bench {
        return;
    }
    assert!(
        std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= 2),
        "the benchmarks use CPUs 0 and 1"
    );
    std::fs::create_dir_all(&options.output).unwrap();
    let (start, mut results) = (Instant::now(), Results::default());
    let recording = options.profile.then(|| profile::Recording::start(&options.output));
    for &scenario in Scenario::value_variants() {
        if options.scenarios.is_empty() || options.scenarios.contains(&scenario) {
            let measure = match scenario {
                Scenario::Cost => cost::measure,
                Scenario::Flood => flood::measure,
                Scenario::Tcp => tcp::measure,
                Scenario::Overhead => overhead::measure,
                Scenario::Delay => delay::measure,
            };
            measure(&mut Run { options: &options, results: &mut results, scenario });
        }
    }

    let report = format!("{}{}", results.tables(), targets::table(&results));
    print!("{report}");
    std::fs::write(options.output.join("results.md"), report).unwrap();
    std::fs::write(options.output.join("results.json"), format!("{:#}\n", results.json())).unwrap();
    plot::cost(&results, &options.output.join("cost.svg")).unwrap();
    plot::delay(&results, &options.output.join("delay.svg")).unwrap();
    if let Some(recording) = recording {
        recording.finish();
    }
    println!(
        "Took {} s. The table, JSON and plots are in {}.",
        start.elapsed().as_secs(),
        options.output.display()
    );
}
