//! Records a run with perf, which falls back to a timer where there are no hardware counters.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Command;

use inferno::collapse::Collapse;
use inferno::collapse::perf::{Folder, Options};
use rig::{Backend, Process};

const WORKER: &str = "vut-pair-";
/// How inferno marks the kernel's functions.
const KERNEL: &str = "_[k]";

const GROUP: &str = "sdt_vhost_user_tap";
const PROBES: [&str; 4] = ["rx_batch", "tx_batch", "stop", "wake"];

fn perf_probe(args: &[&str]) -> bool {
    Command::new("perf")
        .arg("probe")
        .args(args)
        .output()
        .is_ok_and(|output| output.status.success())
}

/// Returns once perf watches all CPUs, which is when it starts its command. It ends with `input`.
fn start_perf(args: &[&str], input: &PipeReader, log: PathBuf) -> Process {
    let mut command = Command::new("perf");
    command.args(args).args(["--all-cpus", "--", "sh", "-c", "echo started; exec cat"]);
    let perf = Process::spawn(command.stdin(input.try_clone().unwrap()), log);
    perf.expect_log("started");
    perf
}

pub struct Recording {
    perf: Process,
    /// Counts the static probes, where the kernel has uprobes.
    probes: Option<Process>,
    running: PipeWriter,
    directory: PathBuf,
}

impl Recording {
    pub fn start(directory: &Path) -> Self {
        let (input, running) = std::io::pipe().unwrap();
        let data = directory.join("perf.data");
        let perf = start_perf(
            &["record", "-g", "--freq", "9973", "--output", data.to_str().unwrap()],
            &input,
            directory.join("record.log"),
        );
        let program = Backend::command().get_program().to_str().unwrap().to_owned();
        // An interrupted run leaves its probes behind.
        perf_probe(&["--del", &format!("{GROUP}:*")]);
        let added = PROBES
            .iter()
            .all(|probe| perf_probe(&["--exec", &program, "--add", &format!("%{GROUP}:{probe}")]));
        let probes = added.then(|| {
            start_perf(
                &["stat", "--event", &format!("{GROUP}:*")],
                &input,
                directory.join("probes.log"),
            )
        });
        Self { perf, probes, running, directory: directory.into() }
    }

    /// Writes the flame graph, and prints where the workers' time went.
    pub fn finish(mut self) {
        drop(self.running);
        for perf in self.probes.iter_mut().chain([&mut self.perf]) {
            perf.wait();
        }
        perf_probe(&["--del", &format!("{GROUP}:*")]);
        match &self.probes {
            Some(probes) => probes
                .log()
                .lines()
                .filter(|line| line.contains(GROUP))
                .for_each(|line| println!("{}", line.trim_end())),
            None => println!("perf cannot add the static probes on this kernel."),
        }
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
