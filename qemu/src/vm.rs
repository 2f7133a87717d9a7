//! A running QEMU.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rig::{Alarm, Host, Process, sys, wait_until};
use serde_json::{Value, json};

use crate::machine::Files;
use crate::serial::Monitor;
use crate::{Accelerator, Config, Machine, Nic, saved};

/// A running QEMU.
pub struct Vm {
    machine: Machine,
    monitor: Monitor,
}

/// Gives QEMU a character device. Returns our end of it, and QEMU's to keep until QEMU has started.
fn character_device(qemu: &mut Command, id: &str) -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let number = sys::pass(qemu, &theirs);
    qemu.args(["-chardev", &format!("socket,id={id},fd={number}")]);
    (ours, theirs)
}

impl Vm {
    /// Starts QEMU and, unless it waits for a migration, waits for the guest's shell.
    pub fn boot(host: &Host, config: &Config, nics: &[Nic<'_>]) -> Self {
        if Accelerator::is_emulated_twice() && saved::fits(config) {
            return saved::restore(host, config, nics);
        }
        let files = Files::new(&host.path(""), config);
        let qemu = config.command(&files.initramfs(), nics, nics.len());
        let mut vm = Self::launch(host.alarm.clone(), qemu, &files);
        if !config.incoming {
            vm.finish();
        }
        vm
    }

    /// Starts a QEMU that is not expected to get as far as its monitor.
    pub fn attempt(host: &Host, config: &Config, nics: &[Nic<'_>]) -> Process {
        let files = Files::new(&host.path(""), config);
        Process::spawn(&mut config.command(&files.initramfs(), nics, nics.len()), files.get("log"))
    }

    pub(crate) fn launch(alarm: Alarm, mut qemu: Command, files: &Files) -> Self {
        let (shell, monitor) =
            (character_device(&mut qemu, "shell"), character_device(&mut qemu, "monitor"));
        qemu.args(["-serial", "stdio", "-serial", "chardev:shell", "-mon", "monitor,mode=control"]);
        let machine = Machine::launch(alarm, qemu, files, Some(shell.0));
        drop((shell.1, monitor.1));

        let mut vm = Self { machine, monitor: Monitor::over(monitor.0) };
        vm.execute("qmp_capabilities", json!({}));
        vm.execute("cont", json!({}));
        vm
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

    /// Starts to move the guest to `target`, which must be waiting for it.
    pub fn start_migration(&mut self, host: &Host, target: &mut Self) {
        let uri = json!({ "uri": format!("unix:{}", host.path("migration").display()) });
        target.execute("migrate-incoming", uri.clone());
        self.execute("migrate", uri);
    }

    /// Like `start_migration`, so slowly that frames are written to pages that have been copied.
    pub fn migrate_slowly(&mut self, host: &Host, target: &mut Self) {
        self.execute("migrate-set-parameters", json!({ "max-bandwidth": 8 << 20 }));
        self.start_migration(host, target);
    }

    /// Has the guest run on `target` at once, and fetch each page when it needs that.
    pub fn migrate_by_postcopy(&mut self, host: &Host, target: &mut Self) {
        let capabilities =
            json!({ "capabilities": [{ "capability": "postcopy-ram", "state": true }] });
        target.execute("migrate-set-capabilities", capabilities.clone());
        self.execute("migrate-set-capabilities", capabilities);
        let trickle = json!({ "max-bandwidth": 1 << 20, "max-postcopy-bandwidth": 1 << 21 });
        self.execute("migrate-set-parameters", trickle);
        self.start_migration(host, target);
        self.execute("migrate-start-postcopy", json!({}));
    }

    /// Plugs in a DIMM of 128 MiB. Returns QEMU's complaint, if it has one.
    pub fn plug_dimm(&mut self, id: &str) -> String {
        let object = format!("object_add memory-backend-memfd,id={id}-memory,size=128M,share=on");
        self.monitor(&object)
            + &self.monitor(&format!("device_add pc-dimm,id={id},memdev={id}-memory"))
    }

    /// Goes on at full speed, and waits until the guest has moved.
    pub fn finish_migration(&mut self, target: &mut Self) {
        let parameters = json!({ "max-bandwidth": 1 << 30, "max-postcopy-bandwidth": 1 << 30, "downtime-limit": 1000 });
        self.execute("migrate-set-parameters", parameters);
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

impl Deref for Vm {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl DerefMut for Vm {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}
