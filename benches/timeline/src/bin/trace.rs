//! The program behind `benches/trace`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use rig::{Backend, Host, KernelFeature, kernel_release, lab};
use timeline::scenario::{GuestKind, Reader, Scenario};
use timeline::{Report, Result, Subject, Timeline, duration, record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Flag {
    Off,
    On,
}

/// Records a flood into a guest, or a TAP that is in use, and shows it on one time axis
#[derive(Debug, Parser)]
#[command(name = "benches/trace")]
struct Options {
    /// The guest that is flooded
    #[arg(default_value = "paced", ignore_case = true)]
    scenario: GuestKind,
    /// What reads its TAP
    #[arg(long, default_value = "backend", ignore_case = true)]
    reader: Reader,
    /// One run for each; off is a stock TAP
    #[arg(
        long,
        value_name = "MODES",
        default_value = "off,on",
        value_delimiter = ',',
        ignore_case = true
    )]
    backpressure: Vec<Flag>,
    /// Run in the lab, as happens anyway where this host's kernel does not suffice
    #[arg(long)]
    lab: bool,
    /// Run in the lab on this kernel, as qemu/lab takes it
    #[arg(long, value_name = "PATH")]
    kernel: Option<String>,
    /// Record this TAP as it is, whatever reads it, and send nothing
    #[arg(long, value_name = "NAME", conflicts_with_all = ["scenario", "reader", "backpressure", "lab", "kernel", "backend"])]
    tap: Option<String>,
    /// Which of its queues
    #[arg(long, value_name = "N", default_value = "0", requires = "tap")]
    queue: u16,
    /// How long to record [default: 200ms, and 1s in an emulated lab]
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// How much of that the picture shows [default: 5ms, and 50ms in an emulated lab]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    window: Option<Duration>,
    /// Where the results go; from the lab, that must be under target
    #[arg(long, value_name = "DIRECTORY", default_value = "target/trace")]
    output: PathBuf,
    /// More options for the backend
    #[arg(last = true)]
    backend: Vec<String>,
    /// Prints whether it needs a real guest, and on a second line the lab's kernel if it needs that
    #[arg(long, hide = true)]
    plan: bool,
}

impl Options {
    fn lacking(&self) -> Option<KernelFeature> {
        let needs = [
            (KernelFeature::Backpressure, self.backpressure.contains(&Flag::On)),
            (KernelFeature::VhostNet, self.reader == Reader::VhostNet),
        ];
        needs
            .into_iter()
            .find(|(feature, needed)| self.tap.is_none() && *needed && !feature.is_present())
            .map(|need| need.0)
    }

    fn timelines(&self) -> Result<Vec<(String, Timeline)>> {
        let duration = self.duration.unwrap_or(lab::stretched(Duration::from_millis(200)));
        if let Some(tap) = &self.tap {
            let checker = PathBuf::from(Backend::command().get_program());
            let subject = Subject { tap, queue: self.queue, checker: &checker };
            let timeline =
                record(subject, duration, &self.output.join("perf.data"), |recording| recording())?;
            return Ok(vec![(subject.to_string(), timeline)]);
        }
        let trace = |flag: &Flag| {
            let mode = format!("{flag:?}").to_lowercase();
            let scenario = Scenario {
                guest: self.scenario,
                reader: self.reader,
                backpressure: *flag == Flag::On,
                options: &self.backend.join(" "),
                duration,
                data: &self.output.join(format!("{mode}.perf.data")),
            };
            Ok((
                format!("{}, backpressure {mode}", self.reader),
                Host::isolated(|host| scenario.trace(host))?,
            ))
        };
        self.backpressure.iter().map(trace).collect()
    }

    fn run(&self) -> Result<()> {
        if self.plan {
            let lab = !lab::is_inside()
                && (self.lab || self.kernel.is_some() || self.lacking().is_some());
            println!(
                "{}\n{}",
                self.scenario == GuestKind::Real,
                if lab { self.kernel.as_deref().unwrap_or("7.3") } else { "" }
            );
            return Ok(());
        }
        if let Some(feature) = self.lacking() {
            return Err(format!("this kernel lacks {feature}").into());
        }
        fs::create_dir_all(&self.output)?;
        let timelines = self.timelines()?;
        println!(
            "Linux {}{}",
            kernel_release(),
            if lab::is_emulated() { ", emulated" } else { "" }
        );
        let window =
            self.window.unwrap_or(Duration::from_millis(if lab::is_emulated() { 50 } else { 5 }));
        Report { directory: &self.output, window }.write(&timelines)
    }
}

fn main() -> ExitCode {
    Options::parse()
        .run()
        .inspect_err(|error| eprintln!("benches/trace: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
