//! What several tests need.

use std::process::{Command, Output};

use rig::KernelFeature::{Backpressure, FqCodel};
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

/// The user and group `nobody`.
pub const NOBODY: u32 = 65_534;

/// `options`, and for each of these that they leave open, the choice that drops nothing. The
/// defaults drop frames that have waited long, so a slow machine would lose some.
pub fn lossless(options: &str) -> String {
    let deep_ring = !Backpressure.is_present() && !options.contains("--backpressure off");
    let choices = [
        ("--stall-timeout", "off", true),
        ("--aqm", "off", true),
        ("--qdisc", "pfifo", FqCodel.is_present()),
        // Without backpressure, only the ring can hold what the guest has not yet taken.
        ("--txqueuelen", "30000", deep_ring),
    ];
    let open = choices.iter().filter(|(option, _, wanted)| *wanted && !options.contains(option));
    open.fold(options.into(), |all, (option, value, _)| format!("{all} {option} {value}"))
}

/// A backend with [`lossless`] options, the host's side of its TAP, and a guest.
pub fn plug(host: &Host, options: &str, driver: Driver) -> (Backend, Wire, Guest) {
    plug_with_mtu(host, options, driver, None)
}

/// The same on a TAP that has another MTU by the time that the front end can ask for it.
pub fn plug_with_mtu(
    host: &Host,
    options: &str,
    driver: Driver,
    mtu: Option<u16>,
) -> (Backend, Wire, Guest) {
    let backend = Backend::start(host, &lossless(options));
    if let Some(mtu) = mtu {
        host.sh(&format!("ip link set tap0 mtu {mtu}"));
    }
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
