//! User-mode Linux: a kernel that runs as a process, and is its own vhost-user front end.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use rig::{Host, Process, sys};

use crate::config::project;
use crate::serial::Shell;
use crate::{Config, Qemu};

/// A running guest. Its log holds the console.
pub struct Uml {
    _process: Process,
    shell: Shell,
}

impl Uml {
    /// Boots with a card on `socket`, and waits for the shell.
    pub fn boot(host: &Host, socket: &Path) -> Self {
        let (initramfs, (ours, theirs)) = (host.path("uml.cpio"), UnixStream::pair().unwrap());
        Config { kernel: "uml", ..Qemu::System.into() }.write_initramfs(&initramfs);
        // The guest's processes are the host's too, and end with the first of their namespace.
        let mut command = Command::new("unshare");
        let line = sys::pass(&mut command, &theirs);
        command
            .args(["--pid", "--fork", "--mount-proc", "--kill-child"])
            .arg(project("target/rig/linux-uml/usr/bin/linux.uml"))
            .args(["mem=256M", "rdinit=/opt/init", "con=null", "con0=null,fd:2", "ssl=null"])
            .arg(format!("ssl1=fd:{line},fd:{line}"))
            .arg(format!("initrd={}", initramfs.display()))
            .arg(format!("uml_dir={}", host.path("").display()))
            .arg(format!("virtio_uml.device={}:1", socket.display()))
            .stdin(Stdio::null());
        let process = Process::spawn(&mut command, host.path("uml.log"));
        drop(theirs);
        let mut uml = Self { _process: process, shell: Shell::over(ours) };
        uml.shell.finish();
        uml
    }

    /// Runs a line in the guest's shell. It must succeed.
    #[track_caller]
    pub fn sh(&mut self, line: &str) -> String {
        self.shell.start(line);
        self.shell.finish()
    }
}
