//! Records a run with perf, which falls back to a timer where there are no hardware counters.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use inferno::collapse::Collapse;
use inferno::collapse::perf::{Folder, Options};
use nix::sys::signal::SIGINT;
use rig::Process;

const WORKER: &str = "vut-pair-";
/// How inferno marks the kernel's functions.
const KERNEL: &str = "_[k]";

pub struct Recording {
    perf: Process,
    directory: PathBuf,
}

impl Recording {
    pub fn start(directory: &Path) -> Self {
        let mut command = Command::new("perf");
        command
            .args(["record", "--all-cpus", "-g", "--freq", "9973", "--output"])
            .arg(directory.join("perf.data"));
        // perf starts its command once it records.
        let perf = Process::spawn(
            command.args(["--", "sh", "-c", "echo recording; exec sleep 1h"]),
            directory.join("perf.log"),
        );
        perf.expect_log("recording");
        Self { perf, directory: directory.into() }
    }

    /// Writes the flame graph, and prints where the workers' time went.
    pub fn finish(mut self) {
        self.perf.signal(SIGINT);
        self.perf.wait();
        let workers: Vec<_> = (0..128).map(|pair| format!("{WORKER}{pair}")).collect();
        let mut script = Command::new("perf");
        script
            .args(["script", "--no-inline", "--comms", &workers.join(","), "--input"])
            .arg(self.directory.join("perf.data"));
        let (mut options, mut folded) = (Options::default(), Vec::new());
        options.annotate_kernel = true;
        Folder::from(options).collapse(&script.output().unwrap().stdout[..], &mut folded).unwrap();
        let folded = String::from_utf8_lossy(&folded);

        let mut functions = BTreeMap::<&str, f64>::new();
        for (stack, weight) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
            *functions.entry(stack.rsplit(';').next().unwrap()).or_default() +=
                weight.parse::<f64>().unwrap();
        }
        let total: f64 = functions.values().sum();
        assert!(total > 0.0, "perf has no sample of a worker");
        let kernel: f64 = functions
            .iter()
            .filter(|(name, _)| name.ends_with(KERNEL))
            .map(|(_, weight)| weight)
            .sum();
        println!(
            "The workers' time: {:.1}% in the kernel, {:.1}% in the backend",
            100.0 * kernel / total,
            100.0 - 100.0 * kernel / total
        );
        let mut functions = Vec::from_iter(functions);
        functions.sort_by(|one, other| other.1.total_cmp(&one.1));
        functions
            .iter()
            .take(20)
            .for_each(|(name, weight)| println!("{:5.1}%  {name}", 100.0 * weight / total));

        let graph = File::create(self.directory.join("flamegraph.svg")).unwrap();
        inferno::flamegraph::from_lines(
            &mut inferno::flamegraph::Options::default(),
            folded.lines(),
            graph,
        )
        .unwrap();
    }
}
