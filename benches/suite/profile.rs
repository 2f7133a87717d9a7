//! Records a run with perf, which falls back to a timer where there are no hardware counters.

use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Command;

use inferno::collapse::Collapse;
use inferno::collapse::perf::{Folder, Options};
use itertools::Itertools;
use rig::{Backend, Process};
use timeline::perf::{self, Event, GROUP, Probe};

const WORKER: &str = "vut-pair-";
/// How inferno marks the kernel's functions.
const KERNEL: &str = "_[k]";
const PROBES: [&str; 4] = ["rx_batch", "tx_batch", "stop", "wake"];
/// The TAP takes a frame, and a wake has the qdisc run.
const TRANSMIT: &str = "tun_net_xmit";
const SOFTIRQ: &str = "net_tx_action";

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
    probes: Option<(Process, Vec<Probe>)>,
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
        let program = PathBuf::from(Backend::command().get_program());
        let added = PROBES.iter().map(|name| Probe::add(&program, name)).try_collect().ok();
        let count = || {
            start_perf(
                &["stat", "--event", &format!("{GROUP}:*")],
                &input,
                directory.join("probes.log"),
            )
        };
        Self {
            perf,
            probes: added.map(|probes| (count(), probes)),
            running,
            directory: directory.into(),
        }
    }

    /// Writes the flame graph, and prints where the time went.
    pub fn finish(mut self) {
        drop(self.running);
        self.perf.wait();
        match &mut self.probes {
            Some((counter, _)) => {
                counter.wait();
                counter
                    .log()
                    .lines()
                    .filter(|line| line.contains(GROUP))
                    .for_each(|line| println!("{}", line.trim_end()));
            }
            None => println!("perf cannot add the static probes on this kernel."),
        }
        let data = self.directory.join("perf.data");
        let [script, _] =
            perf::run(&["script", "--no-inline", "--input", data.to_str().unwrap()]).unwrap();
        let (mut options, mut folded) = (Options::default(), Vec::new());
        options.annotate_kernel = true;
        Folder::from(options).collapse(script.as_bytes(), &mut folded).unwrap();
        let folded = String::from_utf8_lossy(&folded);
        // An idle CPU is of interest only while it serves a softirq.
        let busy = |line: &&str| {
            !line.starts_with("perf") && (!line.starts_with("swapper") || line.contains("softirq"))
        };
        let graph = File::create(self.directory.join("flamegraph.svg")).unwrap();
        inferno::flamegraph::from_lines(
            &mut Default::default(),
            folded.lines().filter(busy),
            graph,
        )
        .unwrap();

        show_workers(&folded);
        let script = perf::script(&data).unwrap();
        let samples = perf::events(&script);
        show_places(&samples, TRANSMIT, "which hands a frame to the TAP");
        show_places(&samples, SOFTIRQ, "the work of the wakes");
    }
}

fn show_workers(folded: &str) {
    let stacks = folded
        .lines()
        .filter(|line| line.starts_with(WORKER))
        .filter_map(|line| line.rsplit_once(' '));
    let weights = stacks
        .map(|(stack, weight)| (stack.rsplit(';').next().unwrap(), weight.parse::<f64>().unwrap()));
    let functions = weights.into_grouping_map().sum();
    let total: f64 = functions.values().sum();
    if functions.is_empty() {
        return println!("No worker of the backend ran.");
    }
    let kernel: f64 = functions
        .iter()
        .filter(|(name, _)| name.ends_with(KERNEL))
        .map(|(_, weight)| 100.0 * weight / total)
        .sum();
    println!(
        "The workers' time: {kernel:.1}% in the kernel, {:.1}% in the backend",
        100.0 - kernel
    );
    for (name, weight) in functions.iter().sorted_by(|one, other| other.1.total_cmp(one.1)).take(20)
    {
        println!("{:5.1}%  {name}", 100.0 * weight / total);
    }
}

/// Says in which thread `function` ran, and whose CPU that was: the last thread's to work there.
fn show_places(samples: &[Event<'_>], function: &str, meaning: &str) {
    let mut owners = std::collections::HashMap::new();
    let places = samples.iter().filter_map(|sample| {
        let borrows = sample.thread.starts_with("ksoftirqd") || sample.pid == 0;
        if !borrows {
            owners.insert(sample.cpu, sample.thread);
        }
        let owner = owners.get(&sample.cpu).copied().unwrap_or("nobody");
        sample.stack.contains(&function).then_some((sample.thread, sample.cpu, owner))
    });
    let places = places.counts();
    let total: usize = places.values().sum();
    println!("{total} samples under {function}, {meaning}");
    for ((thread, cpu, owner), count) in
        places.into_iter().sorted_by_key(|(_, count)| std::cmp::Reverse(*count)).take(6)
    {
        let whose =
            if thread == owner { String::new() } else { format!(", where {owner} ran last") };
        println!("{:5.1}%  {thread} on CPU {cpu}{whose}", 100.0 * count as f64 / total as f64);
    }
}
