//! Limits on rates. A busy machine can only be slower, so the tests bound the time from below, and
//! leave accuracy to `benches/run rate`.

use std::time::{Duration, Instant};

use rig::KernelFeature::Backpressure;
use rig::features::{GUEST_CSUM, GUEST_TSO4, MODERN};
use rig::frame::{self, Checker};
use rig::packet::Packet;
use rig::{Backend, Descriptor, Driver, Guest, Host, TAP, Wire, wait_until};

use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, lossless, plug};
use crate::vhost::multiqueue::flows;

on_both_engines!(
    a_limit_holds_for_all_pairs_together_and_loses_nothing,
    frames_wait_in_the_qdisc_and_in_the_guests_ring_until_a_limit_is_lifted[Backpressure],
    large_frames_are_paid_for,
    each_segment_is_paid_for_and_arrives_as_it_was_sent,
);

once!(
    a_trickle_goes_on_with_nothing_else_to_wake_the_worker,
    a_limit_releases_the_senders_and_blames_nobody,
    a_sparse_flow_passes_the_backlog_of_a_limit,
    the_kernel_segments_for_as_long_as_the_rate_is_low,
    messages_of_the_front_end_cost_none_of_the_rate,
    a_debt_outlives_a_take_over,
    a_refused_chain_costs_no_more_than_a_frame,
    a_debt_outlives_a_reconnection_and_not_its_front_end,
    reading_statistics_gives_no_right_to_set
);

fn a_limit_holds_for_all_pairs_together_and_loses_nothing(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..Driver::default() });
    let (flows, sender) = (flows(&wire, &mut guest), Wire::sender(TAP).unlimited());
    // Either way, 2,000 frames of 1,000 bytes take half a second.
    for rate in ["32Mbit", "4kpps", "1gbit,4kseg", "32mbit,1mpps"] {
        let least = Duration::from_millis(480);
        backend.set(&format!("--rate-to-guest {rate} --rate-from-guest {rate}"));
        let (start, mut checker) = (Instant::now(), Checker::default());
        flows.iter().for_each(|flow| sender.send_flow(*flow, 0..1000, 1000));
        wait_until("all has arrived", || {
            guest.collect(&mut checker);
            checker.frames == 2000
        });
        assert!(start.elapsed() > least && checker.gaps == 0, "{rate} to the guest");

        let (start, mut checker) = (Instant::now(), Checker::default());
        for number in 0..1000 {
            guest
                .tx
                .iter_mut()
                .zip(1..)
                .for_each(|(tx, flow)| tx.send(&frame::build(flow, number, 1000)));
        }
        (0..2000).for_each(|_| checker.check(&wire.receive()));
        assert!(start.elapsed() > least && checker.gaps == 0, "{rate} from the guest");
    }
    backend.expect_asleep();
}

fn frames_wait_in_the_qdisc_and_in_the_guests_ring_until_a_limit_is_lifted(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--rate-to-guest 1bit --rate-from-guest 1bit", Driver::default());
    wire.send_flow(1, 0..200, 60);
    (0..200).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
    backend.expect_asleep();
    let stats = backend.stats();
    assert!(
        stats.get("/tap/qdisc/backlog_frames") > 100 && stats.sum("tx/taken") <= 1,
        "{}",
        stats.0
    );
    assert_eq!(stats.0["modes"]["rate_to_guest"], "1bit:10ms");

    backend.set("--rate-to-guest off");
    guest.rx[0].expect(&mut Checker::default(), 200);
    assert!(backend.stats().sum("tx/taken") <= 1);
    backend.set("--rate-from-guest off");
    let mut checker = Checker::default();
    (0..200).for_each(|_| checker.check(&wire.receive()));
    assert_eq!(checker.gaps, 0);
}

/// They are read straight into the guest, and each costs more than a burst.
fn large_frames_are_paid_for(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--rate-to-guest 40mbit", Driver::default());
    host.sh("ip link set tap0 mtu 65521");
    let start = Instant::now();
    wire.unlimited().send_flow(1, 0..41, 62_500);
    guest.rx[0].expect(&mut Checker::default(), 41);
    assert!(start.elapsed() > Duration::from_millis(480));
}

/// Either way, 800 frames of 40 segments take half a second.
fn each_segment_is_paid_for_and_arrives_as_it_was_sent(host: &Host) {
    let driver =
        Driver { features: MODERN | GUEST_CSUM | GUEST_TSO4, tx_len: 21_000, ..Driver::default() };
    let (backend, _, mut guest) =
        plug(host, "--rate-to-guest 64kseg --rate-from-guest 64kseg", driver);
    let payload = Vec::from_iter((0..=199).cycle().take(20_000));
    let large = Packet { tcp: true, segment: Some(500), payload, ..Packet::default() };
    let (wire, (mut header, frame)) =
        (Wire::duplex(TAP).with_offloads().unlimited(), large.build());

    let start = Instant::now();
    (0..800).for_each(|_| wire.send(&large.with_header()));
    (0..800).for_each(|_| assert_eq!(guest.rx[0].receive().frame(), frame));
    assert!(
        start.elapsed() > Duration::from_millis(480) && backend.stats().sum("rx/direct_frames") > 0
    );

    // The guest claims that nearly all of it is headers.
    header[2..4].copy_from_slice(&19_900_u16.to_le_bytes());
    let start = Instant::now();
    (0..800).for_each(|_| guest.tx[0].push(header, &frame));
    guest.tx[0].drain();
    assert!(start.elapsed() > Duration::from_millis(480));
    (0..800).for_each(|_| assert_eq!(wire.receive()[10..], frame));
}

/// At this rate the longest frame takes half a second, and the chain would take two minutes.
fn a_refused_chain_costs_no_more_than_a_frame(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--rate-from-guest 1mbit", Driver::default());
    backend.distrust_guests();
    let (address, queue) = (guest.memory.allocate(16 << 20), &mut guest.tx[0].queue);
    Descriptor { address, len: 16 << 20, flags: 0, next: 0 }.store(&guest.memory, queue.table, 0);
    queue.offer(0);
    queue.publish();
    backend.wait_until("it is refused", |stats| stats.sum("tx/drops/too_big") == 1);
    guest.reset(Driver::default());
    guest.exchange(&wire, 60);
}

fn a_debt_outlives_a_reconnection_and_not_its_front_end(host: &Host) {
    let backend = Backend::start(host, &lossless("--rate-to-guest 1bit --rate-from-guest 1bit"));
    let wire = Wire::duplex(TAP);
    Guest::connect(&backend).exchange(&wire, 60);
    let mut again = Guest::connect(&backend);
    again.tx[0].send(&frame::build(1, 0, 60));
    backend.expect_asleep();
    assert_eq!(backend.stats().sum("tx/frames"), 1);
    drop(again);
    // This connects to the front ends' socket from another process.
    host.sh("ln -s tap0.sock other.admin");
    refuses(host, &mut Backend::command(), "set --socket-path other --rate-to-guest off", 1, &[]);
    Guest::connect(&backend).exchange(&wire, 60);
}

fn a_limit_releases_the_senders_and_blames_nobody(host: &Host) {
    let backend = Backend::start(host, "--rate-to-guest 1kbit --stall-timeout 200ms");
    let _guest = Guest::connect(&backend);
    let logged = backend.wait_until("it runs", |stats| stats.active_pairs() == 1);
    let log = backend.log();
    Wire::sender(TAP).send_flow(1, 0..2000, 60);
    let stats = backend.wait_until("many timeouts have passed", |stats| {
        stats.sum("rx/stop_reasons_ns/rate_limit") > 1_400_000_000
    });
    assert_eq!(stats.sum("rx/stop_reasons_ns"), stats.sum("rx/stop_reasons_ns/rate_limit"));
    assert_eq!((stats.sum("rx/slow_spells"), stats.sum("rx/stalls")), (0, 0));
    assert!(!backend.log()[log.len()..].contains(": warn: "), "{}", backend.log());
    assert!(logged.0["modes"]["aqm"] == "fq-codel" && log.contains("aqm fq-codel"), "{log}");
    assert!(crate::cli::stats::stats(&backend, "").contains("s: rate_limit"));
}

fn a_sparse_flow_passes_the_backlog_of_a_limit(host: &Host) {
    for backpressure in ["auto", "off"] {
        let options = format!("--rate-to-guest 1mbit --backpressure {backpressure}");
        let backend = Backend::start(host, &options);
        let (mut guest, wire) = (Guest::connect(&backend), Wire::sender(TAP).unlimited());
        host.sh("ip link set tap0 mtu 65521");
        // Each takes half a second. One flow in a thousand shares their queue, so there are three.
        wire.send_flow(1, 0..60, 62_500);
        (2..5).for_each(|flow| wire.send_flow(flow, 0..1, 60));
        assert!((0..5).any(|_| frame::flow(guest.rx[0].receive().frame()) != 1));
        backend.set("--rate-to-guest off");
        wait_until("the rest has gone", || {
            while guest.rx[0].try_receive().is_some() {}
            backend.stats().sum("rx/held") == 0
        });
        while guest.rx[0].try_receive().is_some() {}
    }
}

fn the_kernel_segments_for_as_long_as_the_rate_is_low(host: &Host) {
    let driver = Driver { features: MODERN | GUEST_CSUM | GUEST_TSO4, ..Driver::default() };
    let (backend, _, mut guest) = plug(host, "", driver);
    let payload = vec![7; 10_000];
    let large = Packet { tcp: true, segment: Some(1000), payload, ..Packet::default() };
    let wire = Wire::sender(TAP).with_offloads();
    for (rate, parts) in [("100mbit", 10), ("1gbit", 1), ("10mbit", 10), ("off", 1)] {
        backend.set(&format!("--rate-to-guest {rate}"));
        wait_until("the TAP has followed", || {
            wire.send(&large.with_header());
            let count = 10_000 / (guest.rx[0].receive().frame().len() - 54);
            (1..count).for_each(|_| _ = guest.rx[0].receive());
            count == parts
        });
    }
    assert_eq!(backend.stats().sum("rx/segments_added"), 0);
}

fn messages_of_the_front_end_cost_none_of_the_rate(host: &Host) {
    let options = "--queue-pairs 16 --rate-to-guest 1gbit --rate-from-guest 1gbit";
    let (backend, wire, mut guest) = plug(host, options, Driver { pairs: 16, ..Driver::default() });
    (0..64).for_each(|_| guest.share_memory(&[]));
    guest.enable(1);
    guest.exchange(&wire, 60);
    assert_eq!(backend.stats().sum("rx/stop_reasons_ns/rate_limit"), 0);
}

fn a_debt_outlives_a_take_over(host: &Host) {
    let rates = "--rate-to-guest 1bit --rate-from-guest 1bit";
    let (mut backend, wire, mut guest) = plug(host, rates, Driver::default());
    guest.exchange(&wire, 60);
    wire.send_flow(1, 0..1, 60);
    guest.tx[0].send(&frame::build(1, 0, 60));
    for options in ["", rates] {
        backend.upgrade(host, &lossless(options));
        backend.expect_asleep();
        let stats = backend.stats();
        assert_eq!([stats.sum("rx/frames"), stats.sum("tx/frames")], [1, 1]);
    }
    backend.upgrade(host, &lossless("--rate-to-guest 2bit --rate-from-guest 2bit"));
    guest.rx[0].receive();
    wire.receive();
}

fn reading_statistics_gives_no_right_to_set(host: &Host) {
    let (backend, ..) = plug(host, "--socket-group 65534 --rate-to-guest 1mbit", Driver::default());
    let args = "set --socket-path tap0.sock --rate-to-guest off";
    refuses(host, &mut as_nobody(host), args, 1, &["own user and root"]);
    host.sh("chmod 666 tap0.sock.admin");
    refuses(host, &mut as_nobody(host), args, 1, &["own user and root"]);
    assert_eq!(backend.stats().0["modes"]["rate_to_guest"], "1mbit:10ms");
}

fn a_trickle_goes_on_with_nothing_else_to_wake_the_worker(host: &Host) {
    let (_backend, wire, mut guest) =
        plug(host, "--rate-to-guest 4pps --aqm off --stall-timeout off", Driver::default());
    wire.send_flow(1, 0..4, 60);
    guest.rx[0].expect(&mut Checker::default(), 4);
}
