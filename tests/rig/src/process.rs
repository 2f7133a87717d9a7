//! A child process that never outlives its owner, and what `/proc` says about it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{sys, wait_for, wait_until};

/// Its output goes to a file, which is shown if the owner panics.
pub struct Process {
    child: Child,
    log: PathBuf,
    reaped: bool,
}

impl Process {
    /// Starts `command`, with its output in `log`.
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        Self::launch(command.stdout(file.try_clone().unwrap()).stderr(file), log)
    }

    /// Starts `command` on a terminal. Its errors go to `log`, or without one to the terminal too.
    pub fn spawn_on(terminal: File, mut command: Command, log: Option<PathBuf>) -> Self {
        let errors = log.as_ref().map_or_else(|| terminal.try_clone(), File::create).unwrap();
        command.stdin(terminal.try_clone().unwrap()).stdout(terminal).stderr(errors);
        Self::launch(&mut command, log.unwrap_or_default())
    }

    fn launch(command: &mut Command, log: PathBuf) -> Self {
        sys::die_with_parent(command);
        let child = command.spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")),
            log,
            reaped: false,
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn expect_log(&self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || {
            let ended = self.status("State").starts_with('Z');
            let found = self.log().contains(text);
            assert!(found || !ended, "the process ended without saying {text:?}");
            found
        });
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// Stops it with SIGSTOP, and waits until all its threads stand still.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        wait_until("the process is stopped", || {
            self.threads("status").iter().all(|status| status.contains("State:\tT"))
        });
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap().inspect(|_| self.reaped = true)
    }

    /// Whether its owner has seen it end.
    pub fn was_reaped(&self) -> bool {
        self.reaped
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process ends", || self.ended())
    }

    /// A field of `/proc/<pid>/status`.
    pub fn status(&self, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap_or_default();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().trim().into()
    }

    /// How many `read` calls its first thread has made.
    pub fn main_thread_reads(&self) -> u64 {
        let io = fs::read_to_string(format!("/proc/{0}/task/{0}/io", self.pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
    }

    /// Its resident memory apart from files and the guest's, in bytes.
    pub fn own_memory(&self) -> u64 {
        self.status("RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// How many mappings its address space has.
    pub fn mappings(&self) -> usize {
        fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap().lines().count()
    }

    /// The file `name` of each of its threads.
    pub fn threads(&self, name: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        threads
            .filter_map(|thread| fs::read_to_string(thread.unwrap().path().join(name)).ok())
            .collect()
    }

    /// The CPU time of all its threads.
    pub fn cpu_time(&self) -> Duration {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.pid().cast_signed()));
        clock.and_then(nix::time::clock_gettime).unwrap().into()
    }

    /// Pins all its threads to `cpus`.
    pub fn pin(&self, cpus: std::ops::Range<usize>) {
        for entry in fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap() {
            let thread = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
            crate::sys::pin_thread(thread, cpus.clone());
        }
    }

    /// Waits for a quarter of a second in which it does not run at all. One that spins or polls
    /// never has that.
    #[track_caller]
    pub fn expect_asleep(&self) {
        wait_until("the process uses no CPU", || {
            let before = self.cpu_time();
            std::thread::sleep(Duration::from_millis(250));
            self.cpu_time() == before
        });
    }

    /// How many descriptors, threads and mappings of files it has.
    pub fn resources(&self) -> [usize; 3] {
        let count = |name| fs::read_dir(format!("/proc/{}/{name}", self.pid())).unwrap().count();
        [count("fd"), count("task"), count("map_files")]
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self.ended();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {} (ended: {ended:?}) ---\n{}", self.log.display(), self.log());
        }
    }
}
