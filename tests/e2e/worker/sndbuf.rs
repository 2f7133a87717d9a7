//! Backpressure from the guest, with `--sndbuf`.

use std::thread;
use std::time::{Duration, Instant};

use rig::KernelFeature::{Backpressure, Uso};
use rig::frame::{self, Checker};
use rig::packet::Packet;
use rig::{Backend, Driver, Guest, Host, TAP, Tx, bridge, lab};

use crate::cli::check::check;
use crate::support::common::{lossless, without_buffers};

on_both_engines!(
    a_fast_guest_loses_nothing_on_its_way_to_a_slow_one[Backpressure],
    nothing_is_lost_with_coalescing[Backpressure, Uso],
    frames_that_the_host_segments_are_not_lost[Backpressure, Uso],
    frames_wait_in_the_guests_ring_over_a_pause_and_a_take_over[Backpressure],
    two_guests_that_flood_each_other_both_finish[Backpressure],
);
once!(
    a_dead_or_crawling_receiver_releases_the_sender[Backpressure],
    a_successor_without_the_option_lifts_it[Backpressure],
    check_names_the_paths_that_defeat_it,
);

const SNDBUF: &str = "--sndbuf 256kb";
/// More than the receiver's qdisc and rings hold.
const FRAMES: u64 = 12_000;

/// The backends of `tap0` and `tap1`, on a bridge.
fn bridged(host: &Host, options: [&str; 2]) -> [Backend; 2] {
    let backends = [0, 1].map(|n| Backend::start_on(host, &format!("tap{n}"), options[n]));
    bridge(host, &[TAP, "tap1"]);
    backends
}

fn connect(backend: &Backend, driver: Driver) -> Guest {
    let guest = Guest::with(backend, driver);
    backend.wait_until("its port forwards", |stats| {
        stats.0["tap"]["link"]["port_state"] == "forwarding"
    });
    guest
}

fn sender_and_receiver(host: &Host, options: &str, driver: Driver) -> ([Backend; 2], [Guest; 2]) {
    let backends = bridged(host, [&lossless(&format!("{SNDBUF} {options}")), &lossless("")]);
    let guests = [connect(&backends[0], Driver::default()), connect(&backends[1], driver)];
    (backends, guests)
}

fn send(tx: &mut Tx, numbers: std::ops::Range<u64>) {
    let len = |number: u64| [60, 1514, 576, 60, 1000][usize::try_from(number / 100 % 5).unwrap()];
    numbers.for_each(|number| tx.push([0; 10], &frame::build(1, number, len(number))));
    tx.drain();
}

fn await_waits(backend: &Backend, count: u64) {
    backend.wait_until("the send buffer is full", |stats| stats.sum("tx/sndbuf_waits") >= count);
}

fn a_fast_guest_loses_nothing_on_its_way_to_a_slow_one(host: &Host) {
    let (backends, [mut fast, mut slow]) = sender_and_receiver(host, "", Driver::default());
    let mut checker = Checker::default();
    thread::scope(|scope| {
        scope.spawn(|| send(&mut fast.tx[0], 0..FRAMES));
        await_waits(&backends[0], 1);
        // RX goes on meanwhile.
        rig::Wire::sender(TAP).send_flow(2, 0..100, 60);
        fast.rx[0].expect(&mut Checker::default(), 100);
        backends[0].expect_asleep();
        slow.rx[0].expect(&mut checker, FRAMES);
    });
    assert_eq!((checker.gaps, backends[1].stats().losses()), (0, 0));
    assert!(backends[0].stats().sum("tx/sndbuf_wait_ns") > 200_000_000);
    assert!(crate::cli::stats::stats(&backends[0], "").contains("s: sndbuf, "));
}

fn nothing_is_lost_with_coalescing(host: &Host) {
    let (backends, [mut fast, mut slow]) =
        sender_and_receiver(host, "--coalesce on", Driver::default());
    let payload = |number: u64| number.to_le_bytes().repeat(100);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..FRAMES {
                let flow = u16::from(number % 50 < 7);
                let (header, frame) =
                    Packet { flow, payload: payload(number), ..Packet::default() }.build();
                fast.tx[0].push(header, &frame);
            }
            fast.tx[0].drain();
        });
        await_waits(&backends[0], 1);
        (0..FRAMES)
            .for_each(|number| assert_eq!(slow.rx[0].receive().frame()[42..], payload(number)));
    });
    assert!(backends[0].stats().sum("tx/trips") < FRAMES / 2);
}

/// Each is then charged some thirty times its length.
fn frames_that_the_host_segments_are_not_lost(host: &Host) {
    let (backends, [mut fast, mut slow]) = sender_and_receiver(host, "", without_buffers());
    host.sh("tc qdisc replace dev tap1 root tbf rate 1gbit burst 300 limit 10m");
    let large = Packet { segment: Some(20), payload: vec![1; 1200], ..Packet::default() };
    let (header, frame) = large.build();
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..100).for_each(|_| fast.tx[0].push(header, &frame));
            fast.tx[0].drain();
        });
        await_waits(&backends[0], 1);
        assert_eq!(backends[0].stats().sum("tx/drops"), 0);
        slow.rx[0].refill();
        (0..6000).for_each(|_| assert_eq!(slow.rx[0].receive().frame()[42..], [1; 20]));
    });
}

fn frames_wait_in_the_guests_ring_over_a_pause_and_a_take_over(host: &Host) {
    let ([mut ours, _theirs], [mut fast, mut slow]) =
        sender_and_receiver(host, "", without_buffers());
    // With the receiver's 130 or so, these are more than the buffer holds and fewer than the ring.
    let (mut checker, mut sent) = (Checker::default(), 0);
    while ours.stats().sum("tx/sndbuf_waits") == 0 {
        (sent..sent + 50).for_each(|number| fast.tx[0].send(&frame::build(1, number, 1514)));
        sent += 50;
        ours.wait_until("they are sent, or wait", |stats| {
            stats.sum("tx/frames") == sent || stats.sum("tx/sndbuf_waits") > 0
        });
    }
    fast.pause();
    fast.resume();
    ours.upgrade(host, &lossless(SNDBUF));
    ours.expect_asleep();
    assert!(ours.stats().sum("tx/frames") < sent && ours.stats().sum("tx/sndbuf_waits") > 1);
    slow.rx[0].refill();
    slow.rx[0].expect(&mut checker, sent);
    assert_eq!((checker.gaps, ours.stats().sum("tx/frames")), (0, sent));
}

fn two_guests_that_flood_each_other_both_finish(host: &Host) {
    let options = lossless("--sndbuf 64kb");
    let backends = bridged(host, [&options, &options]);
    // Both send from the same address, so the bridge must not learn where that is.
    host.sh("for tap in tap0 tap1; do bridge link set dev $tap learning off; done");
    let mut guests = backends.each_ref().map(|backend| connect(backend, Driver::default()));
    thread::scope(|scope| {
        for Guest { rx, tx, .. } in &mut guests {
            scope.spawn(|| send(&mut tx[0], 0..FRAMES));
            scope.spawn(|| {
                backends.iter().for_each(|backend| await_waits(backend, 1));
                let mut checker = Checker::default();
                rx[0].expect(&mut checker, FRAMES);
                assert_eq!(checker.gaps, 0);
            });
        }
    });
}

/// `benches/run bridge` has the time that this takes.
fn a_dead_or_crawling_receiver_releases_the_sender(host: &Host) {
    let backends = bridged(host, [SNDBUF, "--stall-timeout 300ms"]);
    let mut sender = connect(&backends[0], Driver::default());
    for (pause, counter) in
        [(Duration::MAX, "rx/stalls"), (Duration::from_millis(20), "rx/slow_spells")]
    {
        let mut receiver = connect(&backends[1], Driver { refill_at: 1, ..Driver::default() });
        thread::scope(|scope| {
            let sending = scope.spawn(|| send(&mut sender.tx[0], 0..lab::scaled(100_000)));
            let mut woke = Instant::now();
            rig::wait_until("the sender is done", || {
                if woke.elapsed() >= pause {
                    (woke, _) = (Instant::now(), receiver.rx[0].try_receive());
                }
                sending.is_finished()
            });
        });
        assert!(
            backends[1].stats().sum(counter) > 0 && backends[0].stats().sum("tx/sndbuf_waits") > 0
        );
        backends[1].distrust_guests();
        drop(receiver);
        backends[1].wait_until("it has gone", |stats| stats.0["front_end"].is_null());
    }
}

fn a_successor_without_the_option_lifts_it(host: &Host) {
    let ([mut ours, _theirs], [mut fast, _slow]) = sender_and_receiver(host, "", without_buffers());
    thread::scope(|scope| {
        scope.spawn(|| send(&mut fast.tx[0], 0..1500));
        await_waits(&ours, 1);
        ours.upgrade(host, "");
    });
}

fn check_names_the_paths_that_defeat_it(host: &Host) {
    let _backend = Backend::start(host, SNDBUF);
    let finding =
        || check(Backend::command(), TAP).1.into_iter().find(|(id, _)| id.starts_with("sndbuf"));
    assert_eq!(finding().unwrap().0, "sndbuf_routed");
    bridge(host, &[TAP]);
    assert_eq!(finding(), None);
    // A kernel without br_netfilter loaded has no such setting, so this is a copy.
    host.sh("mount -t tmpfs none /proc/sys/net; mkdir /proc/sys/net/bridge; echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables");
    let (id, fix) = finding().unwrap();
    assert!(
        id == "sndbuf_br_netfilter" && fix.ends_with("sysctl net.bridge.bridge-nf-call-iptables=0")
    );
}
