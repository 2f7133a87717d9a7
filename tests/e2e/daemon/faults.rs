//! A guest that is stuck, and a host that misbehaves.

use std::thread;
use std::time::Duration;

use nix::sys::signal::SIGCONT;
use rig::KernelFeature::Backpressure;
use rig::frame::{self, Checker};
use rig::protocol::{FrontEnd, Request};
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

use crate::support::common::{plug, without_buffers};

on_both_engines!(
    a_stuck_guest_releases_a_shared_socket[Backpressure],
    a_stall_costs_nothing_and_ends_by_itself,
    a_stall_on_one_pair_spares_the_others,
    only_a_guest_that_has_run_is_warned_about,
    a_shorter_pause_loses_nothing,
    buffers_left_by_a_hung_guest_do_not_end_its_stall,
    a_backend_killed_during_a_stall_leaves_a_working_tap,
    a_link_that_is_down_costs_only_frames,
    a_deleted_tap_ends_the_backend,
    a_deleted_tap_is_noticed_while_intake_is_stopped,
    running_out_of_descriptors_costs_a_connection,
    sigstop_and_sigcont_lose_nothing,
);

fn a_stuck_guest_releases_a_shared_socket(host: &Host) {
    // The default timeout.
    let (stuck, healthy) = (Backend::start(host, ""), Backend::start_on(host, "tap1", ""));
    let (_stuck_guest, mut healthy_guest) =
        (Guest::with(&stuck, without_buffers()), Guest::connect(&healthy));
    host.sh("ip address add 192.0.2.1/24 dev tap0; ip neighbour add 192.0.2.2 lladdr 52:54:00:00:00:02 dev tap0
             ip address add 198.51.100.1/24 dev tap1; ip neighbour add 198.51.100.2 lladdr 52:54:00:00:00:03 dev tap1");
    let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.set_nonblocking(true).unwrap();
    let to_healthy = || socket.send_to(&[0; 100], "198.51.100.2:9").is_ok();
    let sent =
        (0..2000).take_while(|_| socket.send_to(&[0; 100], "192.0.2.2:9").is_ok()).count() as u64;
    assert!(sent < 2000, "the sender was never held back");

    stuck.wait_until("all is discarded and counted", |stats| {
        stats.sum("rx/drops/stalled") + stats.get("/tap/shed") == sent
    });
    stuck.expect_log("the guest takes no frames on pair 0");
    assert!(to_healthy());
    assert_eq!(healthy_guest.rx[0].receive().frame().len(), 142);
}

fn only_a_guest_that_has_run_is_warned_about(host: &Host) {
    let backend = Backend::start(host, "--stall-timeout 100ms");
    let (front_end, wire) = (FrontEnd::connect(&backend.socket), Wire::duplex(TAP));
    // The carrier comes on after the first message has been answered.
    (0..2).for_each(|_| front_end.sync());
    wire.send_flow(1, 0..1, 60);
    backend.expect_log("discarding frames until the guest's driver starts");
    let mut guest = Guest::over(front_end, Driver::default());
    backend.wait_until("it resumes", |stats| !stats.is_stalled());
    guest.exchange(&wire, 100);
    assert!(!backend.log().contains("the guest takes"), "{}", backend.log());

    guest.stop();
    wire.send_flow(1, 0..1, 60);
    backend.expect_log("warn: tap0: the guest takes no frames on pair 0");
    guest.start();
    backend.expect_log("warn: tap0: the guest takes frames on pair 0 again");
}

fn a_stall_costs_nothing_and_ends_by_itself(host: &Host) {
    for options in ["", "--backpressure off --aqm fq-codel"] {
        let (backend, wire, mut guest) =
            plug(host, &format!("--stall-timeout 100ms {options}"), without_buffers());
        for stall in 1..=2 {
            wire.send_flow(1, 0..10, 60);
            backend.wait_until("it stalls", rig::Stats::is_stalled);
            backend.expect_asleep();
            let (cpu, shed) = (backend.cpu_time(), backend.stats().get("/tap/shed"));
            wire.send_flow(1, 0..100_000, 60);
            assert!(backend.cpu_time() - cpu < Duration::from_millis(20));
            let stats = backend.stats();
            assert_eq!((stats.get("/tap/shed") - shed, stats.sum("rx/stalls")), (100_000, stall));
            assert_eq!(stats.sum("rx/drops/stalled"), 10 * stall);

            // The first time it gets buffers; the second time its rings are started again.
            if stall == 1 {
                guest.rx[0].refill()
            } else {
                guest.start()
            }
            backend.wait_until("it resumes", |stats| !stats.is_stalled());
            guest.exchange(&wire, 100);
            guest.stop();
        }
        backend.expect_log("the kernel discarded 100000");
    }
}

fn a_stall_on_one_pair_spares_the_others(host: &Host) {
    let (backend, wire, mut guest) = plug(
        host,
        "--queue-pairs 3 --stall-timeout 1s --txqueuelen 1000",
        Driver { pairs: 3, ..Driver::default() },
    );
    // This leaves the kernel's queues in another order than the pairs.
    for enabled in [0, 1] {
        guest.front_end.set(Request::SetVringEnable, &[rig::protocol::state(2, enabled)], &[]);
    }
    guest.front_end.sync();
    let flows = crate::vhost::multiqueue::flows(&wire, &mut guest);
    wire.send_flow(flows[1], 0..400, 60);
    let stats = backend.wait_until("it stalls", rig::Stats::is_stalled);
    assert_eq!(stats.0["tap"]["stalled_pairs"], serde_json::json!([1]));
    for pair in [0, 2] {
        wire.send_flow(flows[pair], 0..200, 60);
        guest.rx[pair].expect(&mut Checker::default(), 200);
    }
    wire.send_flow(flows[1], 0..50, 60);
    assert_eq!(backend.stats().get("/tap/shed"), 50);
}

fn buffers_left_by_a_hung_guest_do_not_end_its_stall(host: &Host) {
    // Two frames fill six buffers of the eight.
    let (backend, wire, mut guest) = plug(
        host,
        "--stall-timeout 500ms",
        Driver { ring_size: 8, rx_layout: vec![500], refill_at: 1, ..Driver::default() },
    );
    wire.send_flow(1, 0..3, 1400);
    backend.wait_until("it stalls", rig::Stats::is_stalled);
    backend.expect_asleep();
    assert!(backend.stats().is_stalled());
    guest.rx[0].expect(&mut Checker::default(), 2);
    backend.wait_until("it resumes", |stats| !stats.is_stalled());
    guest.exchange(&wire, 1400);
}

fn a_shorter_pause_loses_nothing(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--stall-timeout 1min --txqueuelen 1000", without_buffers());
    wire.send_flow(1, 0..500, 60);
    backend.expect_asleep();
    guest.rx[0].refill();
    guest.rx[0].expect(&mut Checker::default(), 500);
    assert_eq!(backend.stats().sum("rx/stalls"), 0);
}

fn a_backend_killed_during_a_stall_leaves_a_working_tap(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap multi_queue");
    let (mut backend, wire, guest) =
        plug(host, "--stall-timeout 10ms --queue-pairs 2", without_buffers());
    wire.send_flow(1, 0..1, 60);
    backend.wait_until("it stalls", rig::Stats::is_stalled);
    backend.kill();
    drop(guest);
    let (_backend, wire, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..Driver::default() });
    assert_eq!(crate::vhost::multiqueue::flows(&wire, &mut guest).len(), 2);
}

fn a_link_that_is_down_costs_only_frames(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    host.sh("ip link set tap0 down");
    (0..1000).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
    guest.tx[0].drain();
    backend.expect_asleep();
    assert_eq!(backend.stats().sum("tx/drops/link_down"), 1000);
    assert_eq!(backend.log().matches("from the guest: link_down").count(), 10);
    host.sh("ip link set tap0 up");
    assert_eq!(wire.try_receive(&mut [0; 60]), None);

    // A checksum beyond the frame's end, between two good frames of the same batch.
    let frame = frame::build(1, 0, 60);
    for header in [[0; 10], [1, 0, 0, 0, 0, 0, 200, 0, 0, 0], [0; 10]] {
        guest.tx[0].push(header, &frame);
    }
    guest.tx[0].drain();
    assert_eq!([wire.receive(), wire.receive()], [frame.clone(), frame]);
    assert_eq!(backend.stats().sum("tx/drops/refused"), 1);
    guest.exchange(&wire, 60);
}

fn a_deleted_tap_ends_the_backend(host: &Host) {
    let (mut backend, _, guest) = plug(host, "--queue-pairs 2", Driver::default());
    host.sh("ip link del tap0");
    assert_eq!(backend.wait().code(), Some(1));
    assert!(backend.log().contains("the TAP was deleted") && !backend.socket.exists());
    guest.front_end.expect_close();
}

fn a_deleted_tap_is_noticed_while_intake_is_stopped(host: &Host) {
    let (mut backend, wire, _guest) = plug(host, "", without_buffers());
    wire.send_flow(1, 0..100, 60);
    backend.wait_until("intake has stopped", |stats| stats.sum("rx/stops") == 1);
    backend.expect_asleep();
    host.sh("ip link del tap0");
    assert_eq!(backend.wait().code(), Some(1));
    assert!(backend.log().contains("the TAP was deleted"));
}

fn running_out_of_descriptors_costs_a_connection(host: &Host) {
    let backend = Backend::start(host, "");
    let limit = |count| host.sh(&format!("prlimit --pid {} --nofile={count}:", backend.pid()));

    limit(8);
    let front_end = FrontEnd::connect(&backend.socket);
    backend.expect_log("Too many open files");
    limit(1000);
    front_end.sync();
    limit(8);
    let event = nix::sys::eventfd::EventFd::new().unwrap();
    front_end.send(Request::SetVringCall, &[0], &[std::os::fd::AsFd::as_fd(&event)]);
    front_end.expect_close();
    backend.expect_log("ulimit -n");

    limit(1000);
    Guest::connect(&backend).exchange(&Wire::duplex(TAP), 60);
}

fn sigstop_and_sigcont_lose_nothing(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--txqueuelen 30000", Driver::default());
    thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..30_000, 60));
        let mut checker = Checker::default();
        for _ in 0..50 {
            guest.rx[0].expect(&mut checker, 600);
            backend.freeze();
            backend.signal(SIGCONT);
        }
    });
    guest.exchange(&wire, 60);
}
