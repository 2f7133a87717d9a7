//! Upgrades in place.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rig::KernelFeature::{Backpressure, Uso};
use rig::features::*;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::packet::Packet;
use rig::protocol::{FrontEnd, Request, header};
use rig::{Backend, Driver, Guest, Halt, Host, Process, TAP, Wire};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, lossless, plug, run, without_buffers};
use crate::support::tools::Tool::{FirstRelease, LastRelease};
use crate::support::tools::{FIRST_RELEASE, LAST_RELEASE, fetched};

on_both_engines!(
    a_hundred_upgrades_lose_repeat_and_reorder_nothing[Backpressure],
    waiting_frames_and_counters_pass_on,
    the_old_backend_carries_on_whatever_step_fails,
);

once!(
    the_first_release_hands_over_under_traffic[Backpressure, FirstRelease],
    the_last_release_hands_over_under_traffic[Backpressure, LastRelease],
    the_first_release_hands_over_a_pause[FirstRelease],
    a_frame_that_is_half_segmented_passes_on[Uso],
    large_frames_pass_on_to_a_successor_that_does_not_coalesce,
    a_stalled_guest_recovers_under_the_successor,
    half_a_message_is_finished_under_the_successor,
    a_client_without_a_front_end_is_replaced,
    limits_pass_on_unless_they_are_given,
    what_set_chose_outlives_an_upgrade_with_the_same_option,
    a_successor_that_does_not_fit_is_refused,
    a_successor_outlives_an_ioctl_that_fails_after_go,
    detach_returns_when_the_successor_serves,
    the_successor_commits_in_its_third_message,
    an_interrupted_successor_leaves_the_old_backend_running,
);
register!(
    the_first_release_hands_over_the_mtu,
    "",
    "auto",
    [FirstRelease],
    the_first_release_hands_over_the_mtu,
    Crosvm
);
register!(a_drivers_settings_pass_on, "", "auto", [], a_drivers_settings_pass_on, Crosvm);

fn a_hundred_upgrades_lose_repeat_and_reorder_nothing(host: &Host) {
    let options = lossless("--queue-pairs 2");
    upgrade_under_traffic(host, Backend::start(host, &options), &options, scaled(100));
}

pub fn first_release(host: &Host, options: &str) -> Backend {
    Backend::start_as(Command::new(fetched(FIRST_RELEASE)), host, TAP, options)
}

fn the_first_release_hands_over_under_traffic(host: &Host) {
    let options = lossless("--queue-pairs 2");
    upgrade_under_traffic(host, first_release(host, &options), &options, 1);
}

fn the_last_release_hands_over_under_traffic(host: &Host) {
    let options = lossless("--queue-pairs 2");
    let backend = Backend::start_as(Command::new(fetched(LAST_RELEASE)), host, TAP, &options);
    upgrade_under_traffic(host, backend, &options, 1);
}

/// The first release keeps the frames of a pause only if the rings were stopped.
fn the_first_release_hands_over_a_pause(host: &Host) {
    let options = lossless("--queue-pairs 2");
    for (how, waiting) in [(Halt::Stop, 200), (Halt::Disable, 0)] {
        let mut backend = first_release(host, &options);
        let mut guest = Guest::with(&backend, Driver { pairs: 2, ..Driver::default() });
        let wire = Wire::duplex(TAP);
        let flows = crate::vhost::multiqueue::flows(&wire, &mut guest);
        (0..4).for_each(|ring| guest.halt_ring(ring, how));
        flows
            .iter()
            .for_each(|flow| Wire::sender(TAP).unlimited().send_flow(*flow, 0..waiting, 60));
        let frame = frame::build(2000, 0, 60);
        guest.tx[1].send(&frame);

        backend.upgrade(host, &options);
        match how {
            Halt::Stop => guest.start(),
            _ => guest.enable(2),
        }
        guest.rx.iter_mut().for_each(|rx| rx.expect(&mut Checker::default(), waiting));
        assert_eq!(wire.receive(), frame);
        crate::vhost::multiqueue::flows(&wire, &mut guest);
        assert_eq!(backend.stats().losses(), 0);
    }
}

fn the_first_release_hands_over_the_mtu(host: &Host) {
    let mut backend = first_release(host, "");
    let (mut guest, wire) = (Guest::connect(&backend), Wire::duplex(TAP));
    backend.upgrade(host, "");
    host.sh("ip link set tap0 mtu 9000");
    wire.send_flow(1, 0..1, 9014);
    guest.exchange(&wire, 1514);
    assert_eq!(backend.stats().sum("rx/drops/too_big"), 1);
}

fn upgrade_under_traffic(host: &Host, mut backend: Backend, options: &str, upgrades: u64) {
    let mut guest = Guest::with(&backend, Driver { pairs: 2, ..Driver::default() });
    let wire = Wire::duplex(TAP);
    let flow = crate::vhost::multiqueue::flows(&wire, &mut guest)[1];
    let (changes, done) = (host.link(TAP, "carrier_changes"), AtomicBool::new(false));
    let (rx, tx) = (&mut guest.rx[1], &mut guest.tx[0]);
    // A longer frame ends each stream.
    let stream = |send: &mut dyn FnMut(&[u8])| {
        let numbers = (0..50_000_000).take_while(|_| !done.load(Relaxed));
        let count = numbers.map(|number| send(&frame::build(flow, number, 100))).count();
        send(&frame::build(flow, count as u64, 101));
    };
    let check = |receive: &mut dyn FnMut() -> Vec<u8>| {
        let mut checker = Checker::default();
        while Some(receive())
            .inspect(|frame| checker.check(frame))
            .is_some_and(|frame| frame.len() == 100)
        {}
        assert_eq!(checker.gaps, 0);
    };
    thread::scope(|scope| {
        scope.spawn(|| stream(&mut |frame| wire.send(frame)));
        scope.spawn(|| check(&mut || rx.receive().frame().into()));
        // The host's end has no backpressure, so the guest sends no more than that can hold.
        scope.spawn(|| {
            let mut checker = Checker::default();
            while !done.load(Relaxed) {
                (checker.frames..checker.frames + 1000)
                    .for_each(|number| tx.send(&frame::build(2000, number, 100)));
                (0..1000).for_each(|_| checker.check(&wire.receive()));
                assert_eq!(checker.gaps, 0);
            }
        });
        let upgraded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            backend.wait_until("frames flow both ways", |stats| {
                stats.sum("rx/frames") > 1000 && stats.sum("tx/frames") > 1000
            });
            (0..upgrades).for_each(|_| backend.upgrade(host, options));
        }));
        done.store(true, Relaxed);
        upgraded.unwrap();
    });
    let stats = backend.stats();
    assert_eq!(
        [stats.get("/control/take_overs"), stats.get("/control/connections")],
        [upgrades, 1]
    );
    assert_eq!((stats.losses(), host.link(TAP, "carrier_changes")), (0, changes));
    assert!(backend.threads("status").iter().all(|status| status.contains("Seccomp:\t2")));
}

fn waiting_frames_and_counters_pass_on(host: &Host) {
    let lossless = lossless("");
    let fair = "--aqm fq-codel --stall-timeout off --txqueuelen 1000";
    for (old, new) in [
        (&*lossless, &*lossless),
        (fair, &lossless),
        (&lossless, "--batch 4 --aqm off --stall-timeout off"),
    ] {
        let mut backend = Backend::start(host, old);
        let (mut guest, wire) = (Guest::with(&backend, without_buffers()), Wire::duplex(TAP));
        guest.tx[0].send(&[0; 5]);
        wire.send_flow(1, 0..200, 60);
        backend.expect_asleep();
        let before = backend.stats();
        assert!(before.sum("rx/held") >= 64);
        backend.upgrade(host, new);
        let after = backend.stats();
        for path in ["rx/held", "rx/taken", "rx/batches", "tx/drops/runt"] {
            assert_eq!(after.sum(path), before.sum(path), "{path}");
        }
        guest.rx[0].refill();
        guest.rx[0].expect(&mut Checker::default(), 200);
    }
}

fn a_frame_that_is_half_segmented_passes_on(host: &Host) {
    let driver = Driver { rx_buffers: 8, refill_at: 1, ..Driver::default() };
    let (mut backend, _, mut guest) = plug(host, "--coalesce on", driver);
    let payload = Vec::from_iter((0..40).flat_map(|segment| [segment; 1000]));
    let large = Packet { segment: Some(1000), payload, ..Packet::default() };
    Wire::sender(TAP).with_offloads().send(&large.with_header());
    backend.wait_until("a part has gone", |stats| stats.sum("rx/frames") == 8);
    backend.upgrade(host, &lossless("--coalesce on"));
    for segment in 0..40 {
        assert_eq!(guest.rx[0].receive().frame()[42..], [segment; 1000]);
    }
}

fn large_frames_pass_on_to_a_successor_that_does_not_coalesce(host: &Host) {
    let (mut backend, _, mut guest) = plug(host, "--coalesce on", without_buffers());
    let payload = Vec::from_iter((0..10).flat_map(|segment| [segment; 1000]));
    let large = Packet { tcp: true, segment: Some(1000), payload, ..Packet::default() };
    let wire = Wire::sender(TAP).with_offloads().unlimited();
    (0..20).for_each(|_| wire.send(&large.with_header()));
    backend.wait_until("some have been read", |stats| stats.sum("rx/held") > 0);
    backend.upgrade(host, &lossless("--coalesce off"));
    guest.rx[0].refill();
    for segment in (0..10).cycle().take(200) {
        assert_eq!(guest.rx[0].receive().frame()[54..], [segment; 1000]);
    }
}

/// Passes on one message, with its descriptors.
fn relay(mut from: &UnixStream, mut to: &UnixStream) -> Vec<u8> {
    let mut header = [[0; 4]; 2];
    from.read_exact(header.as_flattened_mut()).unwrap();
    let [len, descriptors] = header.map(u32::from_le_bytes);
    let mut value = vec![0; len as usize];
    from.read_exact(&mut value).unwrap();
    to.write_all(&[header.as_flattened(), &value].concat()).unwrap();
    for _ in 0..descriptors.div_ceil(32) {
        let (mut bytes, mut spaces) = ([0; 32], [[MaybeUninit::uninit(); 256]; 2]);
        let [incoming, outgoing] = &mut spaces;
        let (mut incoming, mut outgoing) =
            (RecvAncillaryBuffer::new(incoming), SendAncillaryBuffer::new(outgoing));
        let len = recvmsg(
            from,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut incoming,
            RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap()
        .bytes;
        let Some(RecvAncillaryMessage::ScmRights(files)) = incoming.drain().next() else {
            panic!("no descriptors")
        };
        let files = Vec::from_iter(files);
        let borrowed = Vec::from_iter(files.iter().map(AsFd::as_fd));
        outgoing.push(SendAncillaryMessage::ScmRights(&borrowed));
        sendmsg(to, &[IoSlice::new(&bytes[..len])], &mut outgoing, SendFlags::empty()).unwrap();
    }
    value
}

/// Starts a successor whose talk goes through the test. Returns the sockets to it and to the old
/// one.
fn relayed_successor(
    host: &Host,
    listener: &UnixListener,
    options: &str,
) -> (Process, [UnixStream; 2]) {
    let mut command = Backend::command();
    command
        .args(["--take-over", "--tap", TAP, "--queue-pairs", "2", "--socket-path"])
        .arg(host.path("relay"))
        .args(options.split_whitespace());
    let successor = Process::spawn(&mut command, host.path("successor.log"));
    let new = listener.accept().unwrap().0;
    (successor, [new, UnixStream::connect(host.path("tap0.sock.admin")).unwrap()])
}

/// Returns the values of the messages, in CBOR.
fn relay_steps(new: &UnixStream, old: &UnixStream, steps: usize) -> Vec<u8> {
    let turns = [(new, old), (old, new)].into_iter().cycle().take(steps);
    turns.flat_map(|(from, to)| relay(from, to)).collect()
}

/// `VHOST_USER_TAP_SAMPLE` names a file for the messages, as `tests/samples` has them.
fn the_successor_commits_in_its_third_message(host: &Host) {
    let card = crate::tenant::card(host, "MAC=52:54:00:00:00:02\nADDRESSES=dhcp\nMTU=1400");
    let options = format!("--queue-pairs 2 --rate-to-guest 1gbit {card}");
    let (mut backend, wire, _guest) = plug(host, &options, without_buffers());
    wire.send_flow(1, 0..3, 60);
    wire.send(&crate::tenant::frames::ack("192.0.2.50", 60));
    backend.wait_until("frames wait", |stats| stats.sum("rx/held") == 4);
    let listener = UnixListener::bind(host.path("relay.admin")).unwrap();
    let (successor, [new, old]) = relayed_successor(host, &listener, &card);
    let messages = relay_steps(&new, &old, 5);
    assert_eq!(backend.wait().code(), Some(0));
    relay(&old, &new);
    successor.expect_log("info: ready");
    if let Some(path) = std::env::var_os("VHOST_USER_TAP_SAMPLE") {
        const ARRAY_OF_FIVE: u8 = 0x85;
        std::fs::write(path, [&[ARRAY_OF_FIVE], &messages[..]].concat()).unwrap();
    }
}

fn an_interrupted_successor_leaves_the_old_backend_running(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--queue-pairs 2", Driver::default());
    let listener = UnixListener::bind(host.path("relay.admin")).unwrap();
    let (mut successor, [mut new, old]) = relayed_successor(host, &listener, "");
    successor.signal(nix::sys::signal::SIGINT);
    relay_steps(&new, &old, 4);
    assert_eq!((new.read(&mut [0]).unwrap(), successor.wait().code()), (0, Some(1)));
    drop(old);
    guest.exchange(&wire, 60);
}

/// A relay between the two passes on so many messages. Then the successor is killed, or hangs.
fn the_old_backend_carries_on_whatever_step_fails(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--queue-pairs 2", Driver { refill_at: 1, rx_buffers: 8, ..Driver::default() });
    let (listener, mut checker) =
        (UnixListener::bind(host.path("relay.admin")).unwrap(), Checker::default());
    let failures = (0..5).map(|steps| (steps, true)).chain([(2, false), (4, false)]);
    for ((steps, killed), round) in failures.zip(0..) {
        wire.send_flow(1, 100 * round..100 * (round + 1), 60);
        let (successor, [new, old]) = relayed_successor(host, &listener, "");
        relay_steps(&new, &old, steps);
        if killed {
            drop((successor, old));
        }
        rig::wait_until("it has given up", || {
            backend.log().matches("carrying on").count() as u64 > round
        });
        guest.rx[0].expect(&mut checker, 100);
        let frame = frame::build(2, round, 60);
        guest.tx[0].send(&frame);
        assert_eq!(wire.receive(), frame);
    }
    assert!(backend.socket.exists() && backend.stats().get("/control/take_overs") == 0);
}

fn a_stalled_guest_recovers_under_the_successor(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "--stall-timeout 50ms", without_buffers());
    wire.send_flow(1, 0..1, 60);
    backend.wait_until("it stalls", rig::Stats::is_stalled);
    wire.send_flow(1, 0..100, 60);
    backend.upgrade(host, "--stall-timeout 50ms");
    backend.wait_until("the successor knows of the stall", rig::Stats::is_stalled);
    wire.send_flow(1, 0..100, 60);
    guest.rx[0].refill();
    let stats = backend.wait_until("it recovers", |stats| !stats.is_stalled());
    guest.exchange(&wire, 60);
    assert_eq!((stats.get("/tap/shed"), stats.sum("rx/stalls")), (200, 1));
}

fn half_a_message_is_finished_under_the_successor(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "", Driver::default());
    let message = header(Request::GetQueueNum as u32, 1, 0);
    guest.front_end.send_bytes(&message[..5], &[]).unwrap();
    backend.upgrade(host, "");
    guest.front_end.send_bytes(&message[5..], &[]).unwrap();
    assert_eq!(guest.front_end.reply(Request::GetQueueNum), 128);
    guest.reset(Driver::default());
    guest.exchange(&wire, 60);
}

fn a_drivers_settings_pass_on(host: &Host) {
    let driver =
        Driver { pairs: 3, features: MODERN | GUEST_CSUM | GUEST_TSO4, ..Driver::default() };
    let (mut backend, _, mut guest) = plug(host, "--queue-pairs 3 --mac 02:00:00:00:00:07", driver);
    guest.enable(2);
    let config = guest.front_end.config::<12>(0);
    backend.upgrade(host, "--queue-pairs 3 --offloads none");
    assert_eq!((backend.stats().active_pairs(), guest.front_end.config(0)), (2, config));
    guest.enable(3);
    assert_eq!(
        crate::vhost::multiqueue::spray(&Wire::sender(TAP).unlimited(), &mut guest, 0),
        [0, 1, 2]
    );
}

fn a_client_without_a_front_end_is_replaced(host: &Host) {
    let mut backend = Backend::start(host, "--client");
    backend.upgrade(host, "--client");
    let front_end = FrontEnd::new(UnixListener::bind(&backend.socket).unwrap().accept().unwrap().0);
    Guest::over(front_end, Driver::default()).exchange(&Wire::duplex(TAP), 60);
    drop(backend);
    assert!(!host.path("tap0.sock.admin").exists() && !host.path("tap0.sock.stats").exists());
}

fn limits_pass_on_unless_they_are_given(host: &Host) {
    let mut backend = Backend::start(host, "--rate-to-guest 1mbit");
    backend.set("--rate-from-guest 5kpps:50");
    backend.upgrade(host, "--rate-to-guest off");
    let modes = &backend.stats().0["modes"];
    assert_eq!(
        [modes["rate_to_guest"].as_str(), modes["rate_from_guest"].as_str()],
        [None, Some("5kpps:10ms")]
    );
}

fn what_set_chose_outlives_an_upgrade_with_the_same_option(host: &Host) {
    let mut backend = Backend::start(host, "--rate-to-guest 100mbit");
    backend.set("--rate-to-guest 10mbit,1kpps");
    for (option, in_force, words) in [
        ("100mbit", "10mbit:10ms,1kpps:10ms", "from `set` stays"),
        ("100Mbit:10ms", "10mbit:10ms,1kpps:10ms", "from `set` stays"),
        ("50mbit", "50mbit:10ms", "is new, and replaces the limit 10mbit"),
    ] {
        backend.upgrade(host, &format!("--rate-to-guest {option}"));
        assert_eq!(backend.stats().0["modes"]["rate_to_guest"], in_force);
        assert!(backend.log().contains(words), "{}", backend.log());
    }
}

fn a_successor_that_does_not_fit_is_refused(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--socket-group 65534", Driver::default());
    let args = |rest: &str| format!("--take-over --socket-path tap0.sock {rest}");
    for (rest, words) in [
        ("--tap tap1", "has tap0 with 1 queue pair(s)"),
        ("--tap tap0 --queue-pairs 2 --detach", "has tap0 with 1 queue pair(s)"),
        ("--tap tap0 --cpus 1023", "CPU 1023"),
    ] {
        refuses(host, &mut Backend::command(), &args(rest), 1, &[words]);
    }
    refuses(
        host,
        &mut Backend::command(),
        "--take-over --socket-path s --tap tap0",
        1,
        &["no backend runs"],
    );
    host.sh("chmod 666 tap0.sock.admin");
    refuses(host, &mut as_nobody(host), &args("--tap tap0"), 1, &["own user and root"]);
    host.sh("rm tap0.sock.admin");
    refuses(host, &mut Backend::command(), &args("--tap tap0"), 1, &["none with an admin socket"]);
    guest.exchange(&wire, 60);
}

fn detach_returns_when_the_successor_serves(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "", Driver::default());
    let mut command = backend.successor(host, "--detach");
    let (code, pid) = run(command.stderr(std::process::Stdio::null()), "");
    let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert_eq!((code, backend.wait().code()), (0, Some(0)));
        guest.exchange(&wire, 60);
    }));
    host.sh(&format!("kill {pid}"));
    served.unwrap();
}

/// A successor makes none of these before `Go`.
fn a_successor_outlives_an_ioctl_that_fails_after_go(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "", Driver::default());
    for request in
        [libc::TUNSETSNDBUF, libc::TUNDETACHFILTER, libc::TUNSETOFFLOAD, libc::TUNSETCARRIER]
    {
        let mut successor = backend.successor(host, "");
        rig::sys::forbid_ioctl(&mut successor, request);
        backend.upgrade_to(host, &mut successor);
        rig::wait_until("it has tried twice", || {
            backend.log().matches("will try again").count() > 1
        });
        guest.exchange(&wire, 60);
    }
}
