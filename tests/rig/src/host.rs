//! A private network namespace.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use crate::sys;

/// The name of the TAP, where there is only one.
pub const TAP: &str = "tap0";

/// A program that cargo built beside the running one.
pub fn artefact(name: &str) -> PathBuf {
    let running = std::env::current_exe().unwrap();
    let mut candidates = running.ancestors().skip(1).take(2).map(|directory| directory.join(name));
    candidates.find(|path| path.is_file()).unwrap_or_else(|| panic!("{name} has not been built"))
}

/// The calling thread, and all threads and processes that it starts, are in the namespace.
pub struct Host {
    directory: TempDir,
    pub(crate) engine: &'static str,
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
        // IPv6 sends frames of its own. A kernel without it has no such file.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        let directory = TempDir::with_prefix("vut-").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        Self { directory, engine }
    }

    /// A path in a directory that lasts as long as the host.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(&self.directory).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(
            output.status.success(),
            "{script}: {text}{}",
            String::from_utf8_lossy(&output.stderr)
        );
        text
    }

    /// A number from `/sys/class/net/<device>/`.
    pub fn link(&self, device: &str, file: &str) -> u64 {
        fs::read_to_string(format!("/sys/class/net/{device}/{file}"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    /// Whether a test of backpressure must be skipped on this kernel. If so, it says that loudly.
    pub fn lacks_backpressure(&self) -> bool {
        !sys::kernel_has_backpressure() && self.skip("IFF_BACKPRESSURE")
    }

    /// Says that the test is skipped for want of a kernel feature, past the capture of its output.
    pub fn skip(&self, feature: &str) -> bool {
        let thread = std::thread::current();
        let line = format!(
            "\n*** SKIPPED {}: this kernel has no {feature} ***\n",
            thread.name().unwrap_or("")
        );
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        true
    }
}
