//! A running QEMU.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};

use rig::{Host, Process, lab, sys, wait_until};
use serde_json::{Value, json};

use crate::serial::{Monitor, Shell};
use crate::{Config, Nic, Qemu};

/// A running QEMU. Its log holds the guest's console.
pub struct Vm {
    /// QEMU itself.
    pub process: Process,
    monitor: Monitor,
    shell: Shell,
}

impl Vm {
    /// Starts QEMU and, unless it waits for a migration, waits for the guest's shell.
    pub fn boot(host: &Host, config: &Config, nics: &[Nic<'_>]) -> Self {
        if lab::is_emulated() && config.is_usual() {
            return Self::restore(host, config, nics);
        }
        let mut options = Vec::new();
        (0..nics.len()).for_each(|index| options.extend(["-device".into(), config.card(index)]));
        let mut vm = Self::launch(&host.path(""), config, nics, &options);
        if !config.incoming {
            vm.finish();
        }
        vm
    }

    /// Boots the usual guest without a card, and saves it. A guest would take minutes to boot in an
    /// emulated lab, so there it starts from this state.
    pub fn save(qemu: Qemu) {
        let directory = tempfile::tempdir().unwrap();
        let mut vm = Self::launch(directory.path(), &qemu.into(), &[], &[]);
        vm.finish();
        vm.save_to(&qemu.saved_guest());
    }

    /// Pauses the guest, and writes its state to a file.
    pub fn save_to(&mut self, path: &Path) {
        self.execute("stop", json!({}));
        self.execute("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 34 }));
        self.execute("migrate", json!({ "uri": format!("exec:cat > '{}'", path.display()) }));
        self.await_migration();
    }

    /// Runs the guest from such a file. This VM must be waiting for a migration.
    pub fn load_from(&mut self, path: &Path) {
        self.execute(
            "migrate-incoming",
            json!({ "uri": format!("exec:cat '{}'", path.display()) }),
        );
        self.await_migration();
        self.execute("cont", json!({}));
    }

    fn restore(host: &Host, config: &Config, nics: &[Nic<'_>]) -> Self {
        let path = config.qemu.saved_guest();
        assert!(path.exists(), "{} is missing; run qemu/setup saved-guests", path.display());
        let waiting = Config { incoming: true, ..config.clone() };
        let mut vm = Self::launch(&host.path(""), &waiting, nics, &[]);
        vm.load_from(&path);
        for index in 0..nics.len() {
            assert_eq!(vm.monitor(&format!("device_add {}", config.card(index))), "");
            vm.sh(&format!("until [ -e /sys/class/net/eth{index} ]; do sleep 1; done"));
        }
        if !nics.is_empty() {
            vm.sh("nic-up");
        }
        vm
    }

    fn launch(directory: &Path, config: &Config, nics: &[Nic<'_>], options: &[String]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let [initramfs, monitor, shell, log] = ["cpio", "qmp", "shell", "log"]
            .map(|kind| directory.join(format!("vm{number}.{kind}")));
        config.write_initramfs(&initramfs);

        let server = |path: &Path| format!("unix:{},server=on,wait=off", path.display());
        let mut command = config.command(&initramfs, nics);
        command
            .args(["-serial", "stdio", "-serial", &server(&shell), "-qmp", &server(&monitor)])
            .args(options)
            .stdin(Stdio::null());
        if config.incoming {
            command.args(["-incoming", "defer"]);
        }
        let mut process = Process::spawn(&mut command, log);
        let (shell, monitor) =
            (Shell::connect(&shell, &mut process), Monitor::connect(&monitor, &mut process));
        let mut vm = Self { process, monitor, shell };
        vm.execute("qmp_capabilities", json!({}));
        vm.execute("cont", json!({}));
        vm
    }

    /// Runs a QMP command.
    #[track_caller]
    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        self.monitor.execute(command, arguments)
    }

    /// Runs a command of the human monitor, and returns its output.
    #[track_caller]
    pub fn monitor(&mut self, line: &str) -> String {
        self.execute("human-monitor-command", json!({ "command-line": line }))
            .as_str()
            .unwrap()
            .into()
    }

    /// Runs a line in the guest's shell. It must succeed.
    #[track_caller]
    pub fn sh(&mut self, line: &str) -> String {
        self.start(line);
        self.finish()
    }

    /// Starts a line in the guest's shell. `finish` must follow, in this VM or after a migration.
    pub fn start(&mut self, line: &str) {
        self.shell.start(line);
    }

    /// Waits for the line that was started, or for a boot, and returns the output.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        self.shell.finish()
    }

    /// The frames that the guest's first card has received and sent.
    pub fn frames(&mut self) -> [u64; 2] {
        self.frames_on(0)
    }

    /// Runs `traffic`, and also returns how many frames the driver of a card took from it.
    pub fn count_on<T>(&mut self, card: usize, traffic: impl FnOnce() -> T) -> (T, u64) {
        let before = self.frames_on(card)[0];
        let (result, mut after) = (traffic(), u64::MAX);
        wait_until("the flood has drained", || {
            std::mem::replace(&mut after, self.frames_on(card)[0]) == after
        });
        (result, after - before)
    }

    /// Pins the guest's CPUs, and QEMU's other threads, among which are vhost-net's workers.
    pub fn pin(&mut self, others: Option<usize>, guest: Option<usize>) {
        let cpus = self.execute("query-cpus-fast", json!({}));
        for entry in fs::read_dir(format!("/proc/{}/task", self.process.pid())).unwrap() {
            let thread: i32 = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
            let is_guest = cpus.as_array().unwrap().iter().any(|cpu| cpu["thread-id"] == thread);
            if let Some(cpu) = if is_guest { guest } else { others } {
                sys::pin_thread(thread, [cpu]);
            }
        }
    }

    fn frames_on(&mut self, card: usize) -> [u64; 2] {
        let counts =
            self.sh(&format!("cd /sys/class/net/eth{card}/statistics; cat rx_packets tx_packets"));
        counts.lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
    }

    /// Starts to move the guest to `target`, which must be waiting for it.
    pub fn start_migration(&mut self, host: &Host, target: &mut Self) {
        let uri = json!({ "uri": format!("unix:{}", host.path("migration").display()) });
        target.execute("migrate-incoming", uri.clone());
        self.execute("migrate", uri);
    }

    /// Waits until the guest has moved.
    pub fn finish_migration(&mut self, target: &mut Self) {
        self.await_migration();
        target.await_migration();
    }

    fn await_migration(&mut self) {
        wait_until("the migration completes", || {
            let state = self.execute("query-migrate", json!({}));
            assert_ne!(state["status"], "failed", "{state}");
            state["status"] == "completed"
        });
    }
}
