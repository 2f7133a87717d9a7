//! Starting QEMU.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rig::{Host, Process, sys, wait_until};
use serde_json::{Value, json};

use crate::Accelerator;
use crate::serial::{Monitor, Shell};

pub(crate) fn project(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    assert!(path.exists(), "{} is missing; run qemu/setup --all", path.display());
    path
}

/// Which QEMU to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qemu {
    /// The installed one: 7.2 on Debian 12.
    System,
    /// 10.0, from Debian's backports.
    Ten,
}

impl Qemu {
    fn command(self) -> Command {
        if self == Self::System {
            return Command::new("qemu-system-x86_64");
        }
        let root = project("target/rig/qemu-10/usr");
        let mut command = Command::new(root.join("bin/qemu-system-x86_64"));
        command.env("QEMU_MODULE_DIR", root.join("lib/x86_64-linux-gnu/qemu"));
        command.arg("-L").arg(root.join("share/qemu")).arg("-L").arg(root.join("share/seabios"));
        command
    }
}

/// What is behind one of the guest's network cards.
pub enum Nic<'a> {
    /// A vhost-user backend that listens here. QEMU reconnects to it.
    Connect(&'a Path),
    /// A vhost-user backend that connects to here.
    Listen(&'a Path),
    /// QEMU's own tap backend.
    Tap(&'a File),
    /// The kernel's vhost-net.
    VhostNet(&'a File),
}

/// The machine to start.
#[derive(Clone, Debug)]
pub struct Config {
    /// Which QEMU.
    pub qemu: Qemu,
    /// The kernel's version.
    pub kernel: &'static str,
    /// The guest's CPUs.
    pub cpus: u32,
    /// The card's queue pairs.
    pub pairs: u32,
    /// More options of the card, each after a comma.
    pub device: String,
    /// The guest's memory in KiB.
    pub memory_kib: u32,
    /// The options of the memory backend.
    pub memory: &'static str,
    /// More programs for the guest's `/opt`.
    pub programs: Vec<PathBuf>,
    /// Whether it waits for a migration rather than boots.
    pub incoming: bool,
}

impl From<Qemu> for Config {
    fn from(qemu: Qemu) -> Self {
        Self {
            qemu,
            kernel: "6.12",
            cpus: 1,
            pairs: 1,
            device: String::new(),
            memory_kib: Self::MEMORY_MIB << 10,
            memory: "share=on",
            programs: Vec::new(),
            incoming: false,
        }
    }
}

impl Config {
    /// The guest's usual memory in MiB.
    pub const MEMORY_MIB: u32 = 384;

    /// The card `nic<index>`, as `-device` and `device_add` take it.
    pub fn card(&self, index: usize) -> String {
        // QEMU 7.2 crashes if an emulated guest uses MSI-X on a vhost-user card.
        let crashes = self.qemu == Qemu::System && Accelerator::best() == Accelerator::Tcg;
        let vectors = if crashes { 0 } else { 2 * self.pairs + 2 };
        let multiqueue = if self.pairs > 1 { "on" } else { "off" };
        format!(
            "virtio-net-pci,id=nic{index},netdev=net{index},mac=52:54:00:00:00:02,romfile=,vectors={vectors},mq={multiqueue}{}",
            self.device
        )
    }

    /// The kernel's image.
    pub fn kernel_path(&self) -> PathBuf {
        project(&format!("target/rig/linux-{}/vmlinuz", self.kernel))
    }

    /// Writes the guest's initramfs to `path`.
    pub fn write_initramfs(&self, path: &Path) {
        let mut parts = vec![
            project("target/rig/base.cpio"),
            project(&format!("target/rig/linux-{}/modules.cpio", self.kernel)),
        ];
        if !self.programs.is_empty() {
            assert!(
                Command::new(project("qemu/pack"))
                    .arg(path)
                    .args(&self.programs)
                    .status()
                    .unwrap()
                    .success()
            );
            parts.push(path.into());
        }
        fs::write(
            path,
            parts.iter().map(|part| fs::read(part).unwrap()).collect::<Vec<_>>().concat(),
        )
        .unwrap();
    }

    fn attach(&self, command: &mut Command, index: usize, nic: &Nic<'_>) {
        let retry = if self.qemu == Qemu::Ten { "reconnect-ms=100" } else { "reconnect=1" };
        let netdev = match nic {
            Nic::Connect(path) | Nic::Listen(path) => {
                let role = if matches!(nic, Nic::Listen(_)) { "server=on,wait=off" } else { retry };
                command.args([
                    "-chardev",
                    &format!("socket,id=vhost{index},path={},{role}", path.display()),
                ]);
                format!("vhost-user,chardev=vhost{index},queues={}", self.pairs)
            }
            Nic::Tap(queue) => format!("tap,fd={}", sys::pass(command, queue)),
            Nic::VhostNet(queue) => {
                format!("tap,fd={},vhost=on,vhostforce=on", sys::pass(command, queue))
            }
        };
        command.args(["-netdev", &format!("{netdev},id=net{index}"), "-device", &self.card(index)]);
    }
}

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
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let [initramfs, monitor, shell, log] =
            ["cpio", "qmp", "shell", "log"].map(|kind| host.path(&format!("vm{number}.{kind}")));
        config.write_initramfs(&initramfs);

        let size = config.memory_kib;
        let mut command = config.qemu.command();
        command
            .args(["-nodefaults", "-display", "none", "-S", "-smp", &config.cpus.to_string()])
            .args(Accelerator::best().arguments())
            .args(["-machine", "pc,memory-backend=memory", "-m", &format!("{size}K,slots=4,maxmem=2G")])
            .args(["-object", &format!("memory-backend-memfd,id=memory,size={size}K,{}", config.memory)])
            .arg("-kernel")
            .arg(config.kernel_path())
            .arg("-initrd")
            .arg(initramfs)
            .args(["-append", "console=ttyS0 quiet rdinit=/opt/init no_timer_check mitigations=off init_on_alloc=0 norandmaps memhp_default_state=online"])
            .args(["-serial", "stdio", "-serial", &format!("unix:{},server=on,wait=off", shell.display())])
            .args(["-qmp", &format!("unix:{},server=on,wait=off", monitor.display())])
            .stdin(std::process::Stdio::null());
        nics.iter().enumerate().for_each(|(index, nic)| config.attach(&mut command, index, nic));
        if config.incoming {
            command.args(["-incoming", "defer"]);
        }

        let mut process = Process::spawn(&mut command, log);
        let (shell, monitor) =
            (Shell::connect(&shell, &mut process), Monitor::connect(&monitor, &mut process));
        let mut vm = Self { process, monitor, shell };
        vm.execute("qmp_capabilities", json!({}));
        vm.execute("cont", json!({}));
        if !config.incoming {
            vm.finish();
        }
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
        for vm in [self, target] {
            wait_until("the migration completes", || {
                let state = vm.execute("query-migrate", json!({}));
                assert_ne!(state["status"], "failed", "{state}");
                state["status"] == "completed"
            });
        }
    }
}
