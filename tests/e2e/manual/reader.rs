//! A user who types the manual's blocks, each in a terminal of its own.
//!
//! The user is not root, and has the real sudo. The system around is the host's, under overlays
//! that only this test sees, and all that is started ends with its PID namespace.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use qemu_guest::{Accelerator, Config, Machine, Qemu};
use rig::{Backend, Host, Process, wait_for, wait_until};

use super::page::{Block, Page};

pub const USER: &str = "reader";
/// The manual's blocks that keep running have started once they print this.
const READY: &str = "info: ready";

/// The first process of a PID namespace.
struct Init {
    pid: String,
    parent: Process,
}

impl Init {
    fn start(host: &Host, program: &[&str]) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", "--kill-child"]).args(program);
        let parent = Process::spawn(&mut command, host.path("init.log"));
        let pid = wait_for("the namespace has its /proc", || {
            let child = parent.threads("children").concat().trim().to_owned();
            let name = fs::read_to_string(format!("/proc/{child}/comm")).ok()?;
            (name.trim() != "unshare").then_some(child)
        });
        Self { pid, parent }
    }

    fn systemd(host: &Host) -> Self {
        let program = ["env", "container=lab", "/lib/systemd/systemd", "--unit=multi-user.target"];
        let init = Self::start(host, &program);
        wait_until("systemd answers", || fs::exists("/run/systemd/private").unwrap());
        init
    }
}

pub struct Reader<'h> {
    host: &'h Host,
    guests: Vec<Machine>,
    terminals: Vec<Process>,
    init: Init,
    /// Two instances of systemd would share their cgroups.
    _cgroups: Option<MutexGuard<'static, ()>>,
}

impl<'h> Reader<'h> {
    /// On a system without a service manager, on which the program under test is installed.
    pub fn new(host: &'h Host) -> Self {
        prepare_system(host);
        let program = Backend::command().get_program().display().to_string();
        host.sh(&format!(
            "usermod --append --groups kvm {USER}; touch /usr/local/bin/vhost-user-tap
             mount --bind {program} /usr/local/bin/vhost-user-tap"
        ));
        // The shell reaps orphans, as an init must.
        Self::start(host, Init::start(host, &["bash", "-c", "sleep infinity & wait"]), None)
    }

    /// On a system that runs systemd and nothing else. That uses the host's cgroups, so it is for
    /// the lab only.
    pub fn with_systemd(host: &'h Host) -> Self {
        static CGROUPS: Mutex<()> = Mutex::new(());
        let cgroups = CGROUPS.lock().unwrap_or_else(PoisonError::into_inner);
        prepare_system(host);
        host.sh("mount -t cgroup2 none /sys/fs/cgroup
             mkdir -p /run/systemd/system
             for target in sysinit basic; do
                 printf '[Unit]\\nDefaultDependencies=no\\n' > /run/systemd/system/$target.target
             done
             rm -r /etc/systemd/system/*.wants /lib/systemd/system/*.wants");
        Self::start(host, Init::systemd(host), Some(cgroups))
    }

    fn start(host: &'h Host, init: Init, cgroups: Option<MutexGuard<'static, ()>>) -> Self {
        Self { host, guests: Vec::new(), terminals: Vec::new(), init, _cgroups: cgroups }
    }

    /// Kills all processes, runs `forget` to undo what only the kernel knew, and starts systemd anew.
    pub fn reboot(&mut self, forget: &str) {
        self.host.sh(&format!("kill -KILL {}", self.init.pid));
        self.init.parent.wait();
        self.guests.clear();
        self.host.sh(&format!("{forget}; rm -rf /run/vhost-user-tap /run/systemd/private"));
        self.init = Init::systemd(self.host);
    }

    /// Types the blocks under a heading, such as `docs/usage.md#a-bridge`, and returns what they
    /// print.
    pub fn follow(&mut self, link: &str) -> String {
        let (path, anchor) = link.split_once('#').unwrap();
        let mut blocks = Page::read(path).blocks;
        blocks.retain(|block| block.section == anchor && block.info.starts_with("sh"));
        assert!(!blocks.is_empty(), "{link} has no commands");
        blocks.iter().map(|block| self.enter(block)).collect()
    }

    fn enter(&mut self, Block { info, text, .. }: &Block) -> String {
        if info == "sh guest" {
            return text.lines().map(|line| self.guest().sh(line)).collect();
        } else if !text.contains("qemu-system-x86_64") {
            return self.sh(text);
        }
        // QEMU 7.2 crashes if an emulated guest uses MSI-X on a vhost-user card.
        let (accelerator, kernel_options) = match Accelerator::best() {
            Accelerator::Kvm => ("-enable-kvm", ""),
            Accelerator::Tcg => ("", "pci=nomsi"),
        };
        let config = Config { kernel_options, ..Qemu::System.into() };
        let guest = Machine::boot_with(self.host, &config, |options| {
            let text = text.replace("-enable-kvm", accelerator);
            self.shell(&text.replace("...", &shell_words::join(options)))
        });
        self.guests.push(guest);
        String::new()
    }

    /// Runs a script until it has succeeded or its backend is ready, and returns what it printed.
    pub fn sh(&mut self, script: &str) -> String {
        let log = self.host.path(&format!("terminal-{}.log", self.terminals.len()));
        let mut terminal = Process::spawn(&mut self.shell(script), log);
        wait_until(script, || {
            let ended = terminal.ended();
            assert!(ended.is_none_or(|status| status.success()), "{script}");
            ended.is_some() || terminal.log().contains(READY)
        });
        let output = terminal.log();
        self.terminals.push(terminal);
        output
    }

    /// The one that was started last.
    pub fn guest(&mut self) -> &mut Machine {
        self.guests.last_mut().expect("a running guest")
    }

    /// A new login, with the groups that the user has by now.
    fn shell(&self, script: &str) -> Command {
        let (home, mut command) =
            (self.host.path("").display().to_string(), Command::new("nsenter"));
        command.args(["--target", &self.init.pid, "--pid", "--mount", &format!("--wdns={home}")]);
        command.args(["setpriv", "--reuid", USER, "--regid", USER, "--init-groups"]);
        command.args(["bash", "-eo", "pipefail", "-c", script]).env_clear();
        command.envs([("PATH", "/usr/local/bin:/usr/bin:/bin"), ("USER", USER)]);
        command.envs([("HOME", &home), ("XDG_RUNTIME_DIR", &home)]);
        command
    }
}

/// Makes the system's directories private, and adds the user and the devices that udev would.
fn prepare_system(host: &Host) {
    host.sh(&format!(
        "mkdir layers; mount -t tmpfs none layers
         for name in etc usr var; do
             mkdir layers/$name layers/$name.work
             mount -t overlay -o lowerdir=/$name,upperdir=layers/$name,workdir=layers/$name.work none /$name
         done
         mount -t tmpfs -o mode=755 none /run
         mkdir -p \"$PWD\"; mount --no-canonicalize --rbind . \"$PWD\"
         groupadd --force kvm; useradd --user-group {USER}
         echo '{USER} ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/{USER}
         echo 'Defaults !fqdn, !use_pty' >> /etc/sudoers.d/{USER}
         mount -t tmpfs none /dev/net; mknod -m 666 /dev/net/tun c 10 200
         if [ -e /dev/kvm ]; then
             mknod -m 660 layers/kvm c 10 232; chgrp kvm layers/kvm; mount --bind layers/kvm /dev/kvm
         fi"
    ));
}
