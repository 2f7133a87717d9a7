//! A running guest, under whatever VMM.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rig::{Alarm, Host, Process, wait_until};

use crate::Config;
use crate::console::Console;
use crate::serial::Shell;

/// The files of one machine.
pub(crate) struct Files(PathBuf);

impl Files {
    /// Writes its initramfs.
    pub fn new(directory: &Path, config: &Config) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let files = Self(directory.join(format!("vm{}", COUNT.fetch_add(1, Ordering::Relaxed))));
        config.write_initramfs(&files.initramfs());
        files
    }

    pub fn initramfs(&self) -> PathBuf {
        self.get("cpio")
    }

    pub fn get(&self, extension: &str) -> PathBuf {
        self.0.with_extension(extension)
    }
}

/// A VMM and its guest. If that panics or lacks its card, the host's alarm is raised.
pub struct Machine {
    /// The VMM.
    pub process: Process,
    shell: Shell,
    console: Console,
}

impl Machine {
    /// Starts a VMM that has the console on its standard input and output. The guest's shell is at
    /// the other end of `port`, or else on the console.
    pub(crate) fn launch(
        alarm: Alarm,
        vmm: Command,
        files: &Files,
        port: Option<UnixStream>,
    ) -> Self {
        let (console, terminal) = Console::open(alarm);
        // The VMM's own messages would get into the output of a shell on the console.
        let log = port.is_none().then(|| files.get("log"));
        let shell = port.map_or_else(|| console.shell(), Shell::over);
        Self { process: Process::spawn_on(terminal, vmm, log), shell, console }
    }

    /// Boots a guest with the command that `qemu` makes around the given options. Those name no
    /// memory and no card, and the guest's shell is on its console.
    pub fn boot_with(host: &Host, config: &Config, qemu: impl FnOnce(&[&str]) -> Command) -> Self {
        let files = Files::new(&host.path(""), config);
        // QEMU's user may be one that cannot read the checkout.
        std::fs::copy(config.kernel_path(), files.get("kernel")).unwrap();
        let [kernel, initramfs] =
            [files.get("kernel"), files.initramfs()].map(|path| path.display().to_string());
        let append = config.kernel_options("ttyS0", 1);
        let mut options = vec!["-nodefaults", "-display", "none", "-serial", "stdio"];
        options.extend(["-kernel", &kernel, "-initrd", &initramfs, "-append", &append]);
        let mut machine = Self::launch(host.alarm.clone(), qemu(&options), &files, None);
        machine.finish();
        machine
    }

    /// All that the console has shown. A guest with a shell of its own has the VMM's messages there too.
    pub fn console(&self) -> String {
        self.console.transcript()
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

    fn frames_on(&mut self, card: usize) -> [u64; 2] {
        let counts =
            self.sh(&format!("cd /sys/class/net/eth{card}/statistics; cat rx_packets tx_packets"));
        counts.lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
    }
}
