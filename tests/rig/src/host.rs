//! A private network namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use crate::{Alarm, Vmm};

/// The name of the TAP, where there is only one.
pub const TAP: &str = "tap0";

/// A program that cargo built beside the running one.
pub fn artefact(name: &str) -> PathBuf {
    let running = std::env::current_exe().unwrap();
    let mut candidates = running.ancestors().skip(1).take(2).map(|directory| directory.join(name));
    candidates.find(|path| path.is_file()).unwrap_or_else(|| panic!("{name} has not been built"))
}

/// A root qdisc, with its children summed up.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct QdiscCounts {
    pub kind: String,
    /// In frames.
    pub backlog: u64,
    pub drops: u64,
}

/// The frames for a guest that the host's kernel has dropped.
#[derive(Clone, Copy, Debug)]
pub struct Drops {
    /// Blindly, by a TAP whose ring was full or whose filter refused them.
    pub tap: u64,
    /// On purpose.
    pub qdisc: u64,
}

impl std::ops::Sub for Drops {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { tap: self.tap - earlier.tap, qdisc: self.qdisc - earlier.qdisc }
    }
}

/// The calling thread, and all threads and processes that it starts, are in the namespace.
pub struct Host {
    directory: TempDir,
    pub(crate) engine: &'static str,
    /// What its software guests play.
    pub vmm: Vmm,
    /// What a real guest raises if it fails.
    pub alarm: Alarm,
}

impl Host {
    /// Backends on this host get `--io engine`.
    pub fn new(engine: &'static str) -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect(
            "a network namespace needs root; tests/run, benches/run and qemu/demo use sudo",
        );
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), none).unwrap();
        // That has hidden perf's tracepoints, if the kernel has any.
        let _ = mount(none, "/sys/kernel/tracing", Some("tracefs"), MsFlags::empty(), none);
        // IPv6 sends frames of its own. A kernel without it has no such file.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        let directory = TempDir::with_prefix("vut-").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        Self { directory, engine, vmm: Vmm::default(), alarm: Alarm::default() }
    }

    /// Runs `work` on a host of its own, and leaves the caller's namespace and CPUs as they are.
    pub fn isolated<T: Send>(work: impl FnOnce(&Self) -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(|| work(&Self::new("auto"))).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A path in a directory that lasts as long as the host.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(["sh", "-ec", script])
    }

    /// Runs a program that must succeed, and returns its output.
    #[track_caller]
    pub fn run<'w>(&self, words: impl IntoIterator<Item = &'w str>) -> String {
        let words = Vec::from_iter(words);
        let output =
            Command::new(words[0]).args(&words[1..]).current_dir(&self.directory).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(
            output.status.success(),
            "{}: {text}{}",
            words.join(" "),
            String::from_utf8_lossy(&output.stderr)
        );
        text
    }

    /// What `tc` says of the root qdisc of `device`.
    pub fn qdisc(&self, device: &str) -> QdiscCounts {
        let json = self.run(["tc", "-s", "-j", "qdisc", "show", "dev", device, "root"]);
        let root = &serde_json::from_str::<serde_json::Value>(&json).unwrap()[0];
        let [backlog, drops] = ["qlen", "drops"].map(|field| root[field].as_u64().unwrap());
        QdiscCounts { kind: root["kind"].as_str().unwrap().into(), backlog, drops }
    }

    /// What `device` and its qdisc have dropped so far.
    pub fn drops(&self, device: &str) -> Drops {
        Drops { tap: self.link(device, "statistics/tx_dropped"), qdisc: self.qdisc(device).drops }
    }

    /// A number from `/sys/class/net/<device>/`.
    pub fn link(&self, device: &str, file: &str) -> u64 {
        fs::read_to_string(format!("/sys/class/net/{device}/{file}"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }
}

/// Makes the bridge `br0` with `ports`. It sends nothing of its own, and leaves frames as they are.
pub fn bridge(host: &Host, ports: &[&str]) {
    host.sh(&format!(
        "ip link add br0 up type bridge mcast_snooping 0
         for hook in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $hook ] || echo 0 > $hook; done
         for port in {}; do ip link set $port master br0 up; done",
        ports.join(" ")
    ));
}
