//! The backend under test, as a process.

use std::borrow::Borrow;
use std::fs::File;
use std::io::Read;
use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::{Host, Process, Stats, TAP, TIMEOUT, Vmm, artefact, sys, wait_until};

/// What software guests have seen in their rings.
#[derive(Debug, Default)]
pub(crate) struct GuestCounts {
    pub kept: AtomicBool,
    pub received: AtomicU64,
    pub sent: AtomicU64,
}

/// When it is dropped, its counters must agree with each other, with the kernel's and with its
/// guests', and it must exit cleanly on SIGTERM.
pub struct Backend {
    process: Process,
    /// Its vhost-user socket.
    pub socket: PathBuf,
    /// The TAP's counts of frames read and written before this backend.
    before: [u64; 2],
    pub(crate) counts: Arc<GuestCounts>,
    pub(crate) vmm: Vmm,
}

impl Backend {
    /// The program, with no arguments: the one that `VHOST_USER_TAP` names, or the one just built.
    pub fn command() -> Command {
        let mut command = Command::new(
            std::env::var_os("VHOST_USER_TAP")
                .map_or_else(|| artefact("vhost-user-tap"), Into::into),
        );
        command.env_remove("RUST_LOG");
        command
    }

    /// Starts a backend on [`TAP`].
    pub fn start(host: &Host, options: &str) -> Self {
        Self::start_on(host, TAP, options)
    }

    /// Starts a backend on the device `tap`, with a socket named after it.
    pub fn start_on(host: &Host, tap: &str, options: &str) -> Self {
        Self::start_as(Self::command(), host, tap, options)
    }

    /// The same with another build of the program.
    pub fn start_as(mut command: Command, host: &Host, tap: &str, options: &str) -> Self {
        let socket = host.path(&format!("{tap}.sock"));
        command
            .arg("--socket-path")
            .arg(&socket)
            .args(["--tap", tap])
            .args(options.split_whitespace());
        Self::spawn(host, &mut command, &socket)
    }

    /// Starts a backend on inherited queues of a device.
    pub fn start_on_queues<'q>(
        host: &Host,
        queues: impl IntoIterator<Item = &'q File>,
        options: &str,
    ) -> Self {
        let (socket, mut command) = (host.path("vhost.sock"), Self::command());
        command.arg("--socket-path").arg(&socket).args(options.split_whitespace());
        for queue in queues {
            let number = sys::pass(&mut command, queue);
            command.args(["--tap-fd", &number]);
        }
        Self::spawn(host, &mut command, &socket)
    }

    /// Starts `command`, which must serve its statistics beside `socket`.
    pub fn spawn(host: &Host, command: &mut Command, socket: &Path) -> Self {
        if !command.get_args().any(|arg| arg == "--io") {
            command.args(["--io", host.engine]);
        }
        // libkrun gets the card's configuration only with this.
        if host.vmm == Vmm::Libkrun && !command.get_args().any(|arg| arg == "--mac") {
            command.args(["--mac", "52:54:00:00:00:02"]);
        }
        let process = Process::spawn(command, socket.with_extension("log"));
        process.expect_log("info: ready");
        let mut backend = Self {
            process,
            socket: socket.into(),
            before: [0; 2],
            counts: Arc::default(),
            vmm: host.vmm,
        };
        let stats = backend.stats();
        backend.before = [
            stats.get("/tap/tx_packets").saturating_sub(stats.trips("rx")),
            stats.get("/tap/rx_packets").saturating_sub(stats.trips("tx")),
        ];
        backend
    }

    /// The command that replaces it, for a backend on [`TAP`].
    pub fn successor(&self, host: &Host, options: &str) -> Command {
        let mut command = Self::command();
        command.args(["--take-over", "--tap", TAP, "--socket-path"]);
        command.arg(&self.socket).args(options.split_whitespace());
        if !options.contains("--io") {
            command.args(["--io", host.engine]);
        }
        command
    }

    /// Has a new process take over, and checks that the old one ends well.
    #[track_caller]
    pub fn upgrade(&mut self, host: &Host, options: &str) {
        self.upgrade_to(host, &mut self.successor(host, options));
    }

    /// The same with a `successor` that has been made ready.
    #[track_caller]
    pub fn upgrade_to(&mut self, host: &Host, successor: &mut Command) {
        let new = Process::spawn(successor, host.path(&format!("after-{}.log", self.pid())));
        new.expect_log("info: ready");
        assert_eq!(std::mem::replace(&mut self.process, new).wait().code(), Some(0));
    }

    /// Changes its limits.
    #[track_caller]
    pub fn set(&self, options: &str) {
        let mut command = Self::command();
        command.args(["set", "--socket-path"]).arg(&self.socket).args(options.split_whitespace());
        assert!(command.status().unwrap().success());
    }

    /// Its statistics now.
    pub fn stats(&self) -> Stats {
        let mut socket = UnixStream::connect(format!("{}.stats", self.socket.display()))
            .expect("a running backend");
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut json = Vec::new();
        socket.read_to_end(&mut json).unwrap();
        Stats(serde_json::from_slice(&json).expect("statistics from a running backend"))
    }

    /// Waits until its statistics meet `condition`, and returns them.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut(&Stats) -> bool) -> Stats {
        let mut stats = self.stats();
        wait_until(what, || {
            stats = self.stats();
            condition(&stats)
        });
        stats
    }

    /// Kills it with SIGKILL.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Leaves the guests' counts out of the final check, for a test that wrecks its rings.
    pub fn distrust_guests(&self) {
        self.counts.kept.store(false, Relaxed);
    }

    /// The first count that does not add up.
    fn discrepancy(&self, stats: &Stats) -> Option<String> {
        let sum = |paths: &[&str]| paths.iter().map(|path| stats.sum(path)).sum::<u64>();
        let written = stats.trips("tx") + stats.get("/control/announcements");
        let mut sums = vec![
            ("RX in the backend", sum(&["rx/taken"]), sum(&["rx/frames", "rx/held", "rx/drops"])),
            ("TX in the backend", sum(&["tx/taken"]), sum(&["tx/frames", "tx/drops"])),
        ];
        // A macvtap counts from the guest's side, and when it queues a frame rather than on
        // reading.
        let name = stats.0["tap"]["name"].as_str().unwrap();
        if Path::new(&format!("/sys/class/net/{name}/tun_flags")).exists() {
            sums.push((
                "RX in the kernel",
                stats.trips("rx"),
                stats.get("/tap/tx_packets") - self.before[0],
            ));
            sums.push(("TX in the kernel", written, stats.get("/tap/rx_packets") - self.before[1]));
        }
        if self.counts.kept.load(Relaxed) {
            sums.push(("RX in the guest", sum(&["rx/frames"]), self.counts.received.load(Relaxed)));
            sums.push(("TX in the guest", sum(&["tx/taken"]), self.counts.sent.load(Relaxed)));
        }
        let (what, ours, theirs) = sums.into_iter().find(|(_, ours, theirs)| ours != theirs)?;
        Some(format!("{what}: {ours} against {theirs} in {}", stats.0))
    }
}

impl Deref for Backend {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Borrow<Process> for Backend {
    fn borrow(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Backend {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if std::thread::panicking() || self.process.was_reaped() {
            return;
        }
        // A report is not one instant, so frames on their way can make it disagree with itself.
        let start = Instant::now();
        wait_until("the frames are accounted for", || match self.discrepancy(&self.stats()) {
            Some(discrepancy) if start.elapsed() > TIMEOUT / 8 => panic!("{discrepancy}"),
            discrepancy => discrepancy.is_none(),
        });
        self.signal(Signal::SIGTERM);
        assert_eq!(self.wait().code(), Some(0));
    }
}
