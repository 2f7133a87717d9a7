//! The ways to give the backend its TAP and its socket.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Command;

use rig::frame::{self, Checker};
use rig::protocol::FrontEnd;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

use crate::support::common::{NOBODY, as_nobody};

on_both_engines!(
    inherited_queues_carry_frames,
    a_macvtap_carries_frames,
    a_full_send_buffer_loses_nothing,
    a_persistent_tap_needs_no_root,
    an_inherited_socket_may_listen,
    an_inherited_connection_is_served_once,
    a_client_retries_until_the_front_end_listens,
    the_sandbox_covers_every_thread,
);

once!(
    sockets_are_closed_to_others_unless_their_group_is_admitted,
    plain_io_is_chosen_where_io_uring_is_forbidden,
);

fn with_socket(host: &Host, mut command: Command) -> (Command, PathBuf) {
    let socket = host.path("vhost.sock");
    command.arg("--socket-path").arg(&socket);
    (command, socket)
}

fn inherited_queues_carry_frames(host: &Host) {
    let queues =
        [(); 2].map(|()| sys::open_tap(TAP, TAP_FLAGS | libc::IFF_MULTI_QUEUE | IFF_BACKPRESSURE));
    host.sh("ip link set tap0 up");
    let backend = Backend::start_on_queues(host, &queues, "");
    let (wire, mut guest) =
        (Wire::duplex(TAP), Guest::with(&backend, Driver { pairs: 2, ..Driver::default() }));
    assert_eq!(crate::vhost::multiqueue::flows(&wire, &mut guest).len(), 2);
    guest.enable(1);
    guest.exchange(&wire, 1000);
    assert_eq!(
        backend.stats().0["modes"]["backpressure"],
        rig::KernelFeature::Backpressure.is_present()
    );
}

/// Creates `macvtap0` on one end of a veth pair, whose other end is `peer`.
pub fn macvtap(host: &Host) -> File {
    host.sh("ip link add lower type veth peer name peer
             ip link add link lower name macvtap0 address 52:54:00:00:00:02 type macvtap mode bridge
             for d in lower peer macvtap0; do ip link set $d up; done
             mknod macvtap c $(cat /sys/class/net/macvtap0/macvtap/tap*/dev | tr : ' ')");
    sys::open_device(host.path("macvtap"))
}

/// A frame from the guest's address, since a macvtap keeps those for its own to itself.
fn outbound(number: u64) -> Vec<u8> {
    let mut frame = frame::build(1, number, 1000);
    frame[..12].rotate_left(6);
    frame
}

fn a_macvtap_carries_frames(host: &Host) {
    let backend = Backend::start_on_queues(host, [&macvtap(host)], "");
    backend.expect_log("macvtap has no IFF_BACKPRESSURE");
    assert_eq!(backend.stats().0["modes"]["aqm"], "fq-codel");
    let (wire, mut guest) = (Wire::duplex("peer"), Guest::connect(&backend));
    wire.send_flow(1, 0..200, 1000);
    guest.rx[0].expect(&mut Checker::default(), 200);
    let frame = outbound(0);
    guest.tx[0].send(&frame);
    assert_eq!(wire.receive(), frame);
}

/// A backend on a macvtap whose send buffer fills. Frames stay charged to it while they wait in
/// the shaper below, which segments those that are larger than its burst.
pub fn with_small_send_buffer(host: &Host, options: &str) -> Backend {
    let queue = macvtap(host);
    sys::set_tap_send_buffer(&queue, 20_000);
    host.sh("tc qdisc add dev lower root tbf rate 20mbit burst 1600 limit 10m");
    // A veth keeps the order only of what one CPU sends, and the shaper's timer follows the writer.
    Backend::start_on_queues(host, [&queue], &format!("--cpus 0 {options}"))
}

fn a_full_send_buffer_loses_nothing(host: &Host) {
    let backend = with_small_send_buffer(host, "");
    let (wire, mut guest) = (Wire::duplex("peer"), Guest::connect(&backend));
    let frames: Vec<_> = (0..500).map(outbound).collect();
    frames.iter().for_each(|frame| guest.tx[0].push([0; 10], frame));
    guest.tx[0].drain();
    assert!(frames.iter().all(|frame| wire.receive() == *frame));
    assert!(backend.stats().sum("tx/batches") > 20, "the macvtap never ran out of room");
}

fn a_persistent_tap_needs_no_root(host: &Host) {
    host.sh(&format!("ip tuntap add tap0 mode tap multi_queue user {NOBODY}; ip link set tap0 up"));
    let (mut command, socket) = with_socket(host, as_nobody(host));
    let backend = Backend::spawn(host, command.args(["--tap", TAP, "--queue-pairs", "2"]), &socket);
    let (wire, mut guest) =
        (Wire::duplex(TAP), Guest::with(&backend, Driver { pairs: 2, ..Driver::default() }));
    guest.enable(1);
    guest.exchange(&wire, 1000);
    assert_eq!(
        backend.stats().0["modes"]["backpressure"],
        rig::KernelFeature::Backpressure.is_present()
    );
}

fn an_inherited_socket_may_listen(host: &Host) {
    let (socket, mut command) = (host.path("vhost.sock"), Backend::command());
    let listener = UnixListener::bind(&socket).unwrap();
    let number = sys::pass(&mut command, &listener);
    let backend =
        Backend::spawn(host, command.args([&format!("--fd={number}"), "--tap", TAP]), &socket);
    for _ in 0..2 {
        Guest::connect(&backend).exchange(&Wire::duplex(TAP), 100);
    }
    drop(backend);
    assert!(socket.exists(), "the socket belongs to whoever made it");
}

fn an_inherited_connection_is_served_once(host: &Host) {
    let ((ours, theirs), mut command) = (UnixStream::pair().unwrap(), Backend::command());
    let number = sys::pass(&mut command, &theirs);
    command.args(["--fd", &number, "--tap", TAP, "--stats-socket"]).arg(host.path("pair.stats"));
    let mut backend = Backend::spawn(host, &mut command, &host.path("pair"));
    Guest::over(FrontEnd::new(ours), Driver::default()).exchange(&Wire::duplex(TAP), 100);
    assert_eq!(backend.wait().code(), Some(0));
}

fn a_client_retries_until_the_front_end_listens(host: &Host) {
    let backend = Backend::start(host, "--client");
    for _ in 0..2 {
        // Such is the socket of a QEMU that runs as another user.
        let listener = UnixListener::bind(&backend.socket).unwrap();
        host.sh(&format!("chown {NOBODY} tap0.sock; chmod 700 tap0.sock"));
        let front_end = FrontEnd::new(listener.accept().unwrap().0);
        fs::remove_file(&backend.socket).unwrap();
        Guest::over(front_end, Driver::default()).exchange(&Wire::duplex(TAP), 100);
    }
}

fn the_sandbox_covers_every_thread(host: &Host) {
    let backend = Backend::start(host, "--queue-pairs 2");
    let threads = backend.threads("status");
    // The pager is there only where the kernel has userfaultfd.
    assert_eq!(threads.iter().filter(|status| !status.contains("vut-pager")).count(), 4);
    for status in threads {
        for field in ["Seccomp:\t2", "NoNewPrivs:\t1"] {
            assert!(status.contains(field), "{status}");
        }
        assert_eq!(
            status
                .lines()
                .filter(|line| line.starts_with("Cap") && line.ends_with("\t0000000000000000"))
                .count(),
            5
        );
    }
    let open = Backend::start_on(host, "tap1", "--sandbox off");
    assert_ne!(open.status("CapEff"), "0000000000000000");
    assert!(open.status("Seccomp_filters") < backend.status("Seccomp_filters"));
}

fn sockets_are_closed_to_others_unless_their_group_is_admitted(host: &Host) {
    for (options, mode, group, code) in
        [("", 0o600, 0, 1), ("--socket-group 65534", 0o660, NOBODY, 0)]
    {
        let backend = Backend::start(host, options);
        for name in ["tap0.sock", "tap0.sock.stats"] {
            let file = fs::metadata(host.path(name)).unwrap();
            assert_eq!((file.mode() & 0o777, file.gid()), (mode, group));
        }
        assert_eq!(fs::metadata(host.path("tap0.sock.admin")).unwrap().mode() & 0o777, 0o600);
        let stats = format!("stats --socket-path {}", backend.socket.display());
        assert_eq!(crate::support::common::run(&mut as_nobody(host), &stats).0, code);
    }
}

fn plain_io_is_chosen_where_io_uring_is_forbidden(host: &Host) {
    let (mut command, socket) = with_socket(host, Backend::command());
    sys::forbid(&mut command, libc::SYS_io_uring_setup);
    let backend = Backend::spawn(host, command.args(["--tap", TAP]), &socket);
    backend.expect_log("io_uring cannot be used");
    assert_eq!(backend.stats().0["modes"]["io"], "plain");
    Guest::connect(&backend).exchange(&Wire::duplex(TAP), 100);
}
