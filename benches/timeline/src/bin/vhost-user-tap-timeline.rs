//! The timeline of a TAP that is in use. The package installs this beside `vhost-user-tap`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use clap::Parser;
use timeline::{Report, Result, Subject, duration, record};

/// Records a TAP's stops, wakes and drops with perf, and shows them on one time axis. It needs
/// root, and sends nothing
#[derive(Debug, Parser)]
#[command(name = "vhost-user-tap-timeline")]
struct Options {
    /// The TAP, whatever reads it
    tap: String,
    /// Which of its queues
    #[arg(long, value_name = "N", default_value = "0")]
    queue: u16,
    /// How long to record, up to 60s
    #[arg(long, default_value = "200ms", value_parser = duration)]
    duration: Duration,
    /// How much of that the picture shows
    #[arg(long, value_name = "DURATION", default_value = "5ms", value_parser = duration)]
    window: Duration,
    /// Where timeline.svg, timeline.json and timeline.perf.data go
    #[arg(long, value_name = "DIRECTORY", default_value = ".")]
    output: PathBuf,
}

impl Options {
    fn run(&self) -> Result<()> {
        let checker = env::current_exe()?.with_file_name("vhost-user-tap");
        let subject = Subject { tap: &self.tap, queue: self.queue, checker: &checker };
        fs::create_dir_all(&self.output)
            .map_err(|error| format!("cannot make {}: {error}", self.output.display()))?;
        let data = self.output.join("timeline.perf.data");
        let timeline = record(subject, self.duration, &data, |recording| {
            eprintln!("recording {subject} for {:?}", self.duration);
            recording();
            eprintln!("reading {}", data.display());
        })?;
        let report = Report { directory: &self.output, window: self.window };
        report.write(&[(subject.to_string(), timeline)])
    }
}

fn main() -> ExitCode {
    Options::parse()
        .run()
        .inspect_err(|error| eprintln!("vhost-user-tap-timeline: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
