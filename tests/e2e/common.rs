//! What several tests need.

use std::process::{Command, Output};

use rig::{Backend, Driver, Guest, Host, TAP, Wire};

/// The user and group `nobody`.
pub const NOBODY: u32 = 65_534;

pub fn with_uring(test: impl FnOnce(&Host)) {
    let host = Host::new("uring");
    let probe = Backend::start_on(&host, "probe", "--io auto");
    let usable = !probe.log().contains("io_uring cannot be used");
    drop(probe);
    if usable || !host.skip("io_uring for TAP devices") {
        test(&host);
    }
}

/// A backend, the host's side of its TAP, and a guest. Frames wait for ever unless `options` set a
/// stall timeout, so that a slow machine loses none.
pub fn plug(host: &Host, options: &str, driver: Driver) -> (Backend, Wire, Guest) {
    let patient = if options.contains("--stall-timeout") { "" } else { "--stall-timeout off" };
    let backend = Backend::start(host, &format!("{options} {patient}"));
    let guest = Guest::with(&backend, driver);
    (backend, Wire::duplex(TAP), guest)
}

/// A driver that posts no RX buffers until it is told to.
pub fn without_buffers() -> Driver {
    Driver { prefilled: false, ..Driver::default() }
}

/// The program, run by `nobody` from a place that that user can reach.
pub fn as_nobody(host: &Host) -> Command {
    use std::os::unix::process::CommandExt;
    let (program, copy) =
        (Backend::command().get_program().to_owned(), host.path("vhost-user-tap"));
    // The mounts are private to this test. Containers often close /dev/net/tun to other users.
    if !copy.exists() {
        host.sh(&format!(
            "touch {0}; mount --bind {1} {0}; mount -t tmpfs none /dev/net; mknod -m 666 /dev/net/tun c 10 200",
            copy.display(),
            program.display()
        ));
    }
    let mut command = Command::new(copy);
    command.uid(NOBODY).gid(NOBODY);
    command
}

/// Runs the program to its end, and returns its exit code and its standard output.
pub fn run(command: &mut Command, args: &str) -> (i32, String) {
    let Output { status, stdout, .. } = command.args(args.split_whitespace()).output().unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap())
}
