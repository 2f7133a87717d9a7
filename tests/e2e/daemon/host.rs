//! What a backend must not do to its host, and what the host must not be able to do to it.

use std::fs;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::socket::{NetlinkAddr, connect, getsockname};
use rig::frame::{self, Checker};
use rig::protocol::FrontEnd;
use rig::{Backend, Driver, Guest, Host, Process, TAP, Wire, lab};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::attach::macvtap;
use crate::cli::check::check;
use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, plug, run};

once!(
    a_core_dump_would_leave_out_the_guests_memory,
    a_bridge_keeps_the_address_of_its_other_port,
    a_start_survives_changes_of_the_address,
    a_macvtap_passes_all_multicast,
    the_longest_socket_path_has_all_commands,
    a_failure_of_netlink_costs_only_the_kernels_figures,
    a_guests_changes_to_the_device_are_paced,
    the_control_thread_does_not_sleep_for_that,
    a_log_at_its_size_limit_costs_only_lines,
);
register!(
    a_guests_changes_to_the_device_are_paced,
    "::control_ring",
    "auto",
    [],
    a_guests_changes_to_the_device_are_paced,
    Crosvm
);

fn a_core_dump_would_leave_out_the_guests_memory(host: &Host) {
    let (backend, _, _guest) = plug(host, "", Driver::default());
    backend.wait_until("it runs", |stats| stats.active_pairs() == 1);
    let smaps = fs::read_to_string(format!("/proc/{}/smaps", backend.pid())).unwrap();
    let flags = |mapping: &str| {
        mapping.lines().find(|line| line.starts_with("VmFlags")).unwrap().contains(" dd")
    };
    assert_eq!(Vec::from_iter(smaps.split("/memfd:").skip(1).map(flags)), [true]);
}

fn a_bridge_keeps_the_address_of_its_other_port(host: &Host) {
    host.sh("ip link add br0 type bridge; ip link add port address fc:36:9f:00:00:01 master br0 type veth");
    for _ in 0..3 {
        let _backend = Backend::start(host, "");
        let address = host.sh("ip link set tap0 master br0; cat /sys/class/net/br0/address");
        assert_eq!(address, "fc:36:9f:00:00:01\n");
    }
}

/// As udev does it once, but all the time.
fn a_start_survives_changes_of_the_address(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap; for n in $(seq 10 40); do echo link set tap0 address 02:00:00:00:00:$n; done > changes");
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..100_000)
                .take_while(|_| !done.load(Relaxed))
                .for_each(|_| _ = host.sh("ip -batch changes"))
        });
        let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..lab::scaled(100)).for_each(|_| drop(Backend::start(host, "")));
        }));
        done.store(true, Relaxed);
        started.unwrap();
    });
}

fn a_macvtap_passes_all_multicast(host: &Host) {
    let queue = macvtap(host);
    let (socket, mut command) = (host.path("s"), as_nobody(host));
    let number = rig::sys::pass(&mut command, &queue);
    let unprivileged = Backend::spawn(
        host,
        command.args(["--tap-fd", &number, "--socket-path"]).arg(&socket),
        &socket,
    );
    let fix = ("no_multicast".into(), "sudo ip link set macvtap0 allmulticast on".into());
    assert!(
        unprivileged.log().contains("allmulticast on")
            && check(Backend::command(), "macvtap0").1.contains(&fix)
    );
    drop((unprivileged, command));

    let backend = Backend::start_on_queues(host, [&queue], "");
    let (mut guest, mut solicitation) = (Guest::connect(&backend), frame::build(1, 0, 100));
    solicitation[..6].copy_from_slice(&[0x33, 0x33, 0xff, 0x12, 0x34, 0x56]);
    Wire::sender("peer").send(&solicitation);
    assert_eq!(guest.rx[0].receive().frame(), solicitation);
}

fn the_longest_socket_path_has_all_commands(host: &Host) {
    let directory = host.path("").display().to_string();
    // Once with a long directory, and once with a name that has all the bytes.
    for path in [format!("{directory}{}", "s".repeat(107 - directory.len())), "s".repeat(107)] {
        let program = || {
            let mut command = Backend::command();
            command.current_dir(&directory);
            command
        };
        let start = |more: &[&str], log: &str| {
            let mut command = program();
            command.args(["--tap", TAP, "--socket-path", &path]).args(more);
            let backend = Process::spawn(&mut command, host.path(log));
            backend.expect_log("info: ready");
            backend
        };
        drop(start(&[], "killed.log"));
        let (_old, mut new) = (start(&[], "old.log"), start(&["--take-over"], "new.log"));
        assert!(check(program(), TAP).1.iter().any(|(id, _)| id == "no_guest"));
        assert_eq!(
            run(&mut program(), &format!("set --socket-path {path} --rate-to-guest 1gbit")).0,
            0
        );
        assert!(run(&mut program(), &format!("stats --socket-path {path}")).1.contains("1gbit"));
        std::os::unix::fs::symlink(&path, host.path("link")).unwrap();
        Guest::over(FrontEnd::connect(&host.path("link")), Driver::default())
            .exchange(&Wire::duplex(TAP), 60);
        new.signal(nix::sys::signal::SIGTERM);
        assert!(new.wait().success());
        assert_eq!(host.sh("rm link; find . -type s"), "");
    }
    let args = format!("--tap tap0 --socket-path {}", "s".repeat(108));
    refuses(host, &mut Backend::command(), &args, 1, &["up to 107 bytes"]);
}

/// Points the backend's netlink sockets at `port`, which is the kernel only if it is 0.
fn redirect_netlink(backend: &Backend, port: u32) {
    let process =
        pidfd_open(Pid::from_raw(backend.pid().cast_signed()).unwrap(), PidfdFlags::empty())
            .unwrap();
    for file in (0..64).filter_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()).ok()) {
        if getsockname::<NetlinkAddr>(file.as_raw_fd()).is_ok() {
            connect(file.as_raw_fd(), &NetlinkAddr::new(port, 0)).unwrap();
        }
    }
}

fn a_failure_of_netlink_costs_only_the_kernels_figures(host: &Host) {
    let backend = Backend::start(host, "--queue-pairs 2 --stall-timeout 50ms");
    redirect_netlink(&backend, 0x7fff_0000);
    let driver = Driver { pairs: 2, prefilled: false, ..Driver::default() };
    let (mut guest, wire) = (Guest::with(&backend, driver), Wire::duplex(TAP));
    guest.enable(1);
    wire.send_flow(1, 0..1, 60);
    assert!(backend.wait_until("it stalls", rig::Stats::is_stalled).0["tap"]["qdisc"].is_null());
    guest.rx[0].refill();
    backend.wait_until("it recovers", |stats| !stats.is_stalled());
    wire.send_flow(1, 0..10, 60);
    guest.rx[0].expect(&mut Checker::default(), 10);
    redirect_netlink(&backend, 0);
    assert_eq!(backend.stats().get("/tap/tx_packets"), 11);
}

/// Of 600 changes, 500 are the burst, and the rest come at 100 a second.
fn a_guests_changes_to_the_device_are_paced(host: &Host) {
    let start = Instant::now();
    let (_backend, _, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..Driver::default() });
    [1, 2].repeat(300).into_iter().for_each(|pairs| guest.enable(pairs));
    guest.front_end.sync();
    assert!(start.elapsed() > Duration::from_secs(1));
}

/// Each worker's stall and recovery changes the filter, as each review of a flood does. A sleep would
/// fail, and so end this backend.
fn the_control_thread_does_not_sleep_for_that(host: &Host) {
    let mut command = Backend::command();
    rig::sys::forbid(&mut command, libc::SYS_clock_nanosleep);
    let backend = Backend::start_as(command, host, TAP, "--queue-pairs 3 --stall-timeout 1ms");
    let driver = Driver { pairs: 3, prefilled: false, ..Driver::default() };
    let mut guest = Guest::with(&backend, driver);
    [1, 3].repeat(80).into_iter().for_each(|pairs| guest.enable(pairs));
    let wire = Wire::sender(TAP).unlimited();
    (0..200).for_each(|flow| wire.send_flow(flow, 0..1, 60));
    backend.wait_until("all stall", |stats| stats.0["tap"]["stalled_pairs"][2] == 2);
    guest.rx.iter_mut().for_each(rig::Rx::refill);
    backend.wait_until("all recover", |stats| !stats.is_stalled());
}

fn a_log_at_its_size_limit_costs_only_lines(host: &Host) {
    let backend = Backend::start(host, "");
    host.sh(&format!("prlimit --pid {} --fsize={}", backend.pid(), backend.log().len()));
    let mut guest = Guest::connect(&backend);
    backend.wait_until("a line is lost", |stats| stats.get("/control/log_lines_lost") > 0);
    guest.exchange(&Wire::duplex(TAP), 60);
}
