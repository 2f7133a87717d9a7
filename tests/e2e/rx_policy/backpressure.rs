//! A slow guest holds its senders back, and loses nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rig::KernelFeature::{Backpressure, FqCodel};
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::{Backend, Driver, Guest, Host, Stats, TAP, Wire};

use crate::support::common::{plug, without_buffers};

on_both_engines!(
    one_sender_loses_nothing [Backpressure],
    without_backpressure_the_same_flood_loses_frames,
    with_two_senders_every_loss_is_counted [Backpressure],
    a_guest_without_buffers_is_awaited_asleep [Backpressure],
    stopped_rings_keep_their_frames [Backpressure],
    stop_and_start_under_load_lose_and_repeat_nothing [Backpressure],
    the_kernels_corner_cases_leave_nothing_stuck [Backpressure],
    growing_a_full_ring_loses_nothing [Backpressure],
    htb_classes_share_by_priority_only_with_backpressure [Backpressure],
    with_the_default_qdisc_only_the_qdisc_drops [Backpressure, FqCodel],
);

const FRAMES: u64 = 20_000;

/// Floods a guest that takes nothing until the flood has backed up or is over, and is then slow.
/// Returns what it received, the longest backlog seen in the qdisc, and the final statistics.
fn flood(host: &Host, options: &str, senders: u16) -> (Checker, u64, Stats) {
    let (backend, _, mut guest) = plug(host, options, Driver::default());
    let (mut checker, mut backlog) = (Checker::default(), 0);
    thread::scope(|scope| {
        let send = |flow| scope.spawn(move || Wire::sender(TAP).send_flow(flow, 0..FRAMES, 200));
        let threads: Vec<_> = (0..senders).map(send).collect();
        let sent = || threads.iter().all(|thread| thread.is_finished());
        backend.wait_until("the flood backs up", |stats| {
            stats.get("/tap/qdisc/backlog_frames") > 100 || sent()
        });
        loop {
            let stats = backend.stats();
            backlog = backlog.max(stats.get("/tap/qdisc/backlog_frames"));
            if checker.frames + stats.losses() == FRAMES * u64::from(senders) {
                return (checker, backlog, stats);
            }
            backend.wait_until("a frame comes or the last is lost", |now| {
                guest.collect(&mut checker) > 0 || now.losses() > stats.losses()
            });
        }
    })
}

fn one_sender_loses_nothing(host: &Host) {
    let (checker, backlog, stats) = flood(host, "--backpressure on", 1);
    assert_eq!((checker.frames, checker.gaps, stats.losses()), (FRAMES, 0, 0));
    assert!(backlog > 100);
    assert!(
        stats.sum("rx/stops") > 0 && stats.sum("rx/wakes") > 0 && stats.sum("rx/stopped_ns") > 0
    );
}

fn without_backpressure_the_same_flood_loses_frames(host: &Host) {
    let (checker, _, stats) = flood(host, "--backpressure off", 1);
    assert!(checker.frames < FRAMES / 2);
    assert_eq!(stats.get("/tap/tx_dropped"), FRAMES - checker.frames);
}

fn with_two_senders_every_loss_is_counted(host: &Host) {
    let (checker, _, stats) = flood(host, "--backpressure on", 2);
    assert_eq!(
        stats.get("/tap/tx_dropped") + stats.get("/tap/qdisc/drops"),
        2 * FRAMES - checker.frames
    );
    assert!(checker.frames > 2 * FRAMES * 99 / 100);
}

/// Sends 5,000 frames that the guest does not take, and has the backend sleep on them.
fn pile_up(host: &Host, backend: &Backend) {
    host.sh("tc qdisc replace dev tap0 root pfifo limit 10000");
    Wire::sender(TAP).unlimited().send_flow(1, 0..5000, 100);
    backend.expect_asleep();
    assert!(backend.stats().get("/tap/qdisc/backlog_frames") > 4000);
}

fn a_guest_without_buffers_is_awaited_asleep(host: &Host) {
    let (backend, _, mut guest) = plug(host, "", without_buffers());
    backend.expect_asleep();
    pile_up(host, &backend);
    guest.rx[0].refill();
    guest.rx[0].expect(&mut Checker::default(), 5000);
    backend.expect_asleep();
}

fn stopped_rings_keep_their_frames(host: &Host) {
    let (backend, _, mut guest) = plug(host, "", Driver::default());
    guest.stop();
    pile_up(host, &backend);
    assert_eq!(guest.rx[0].queue.used_index(), 0);
    guest.start();
    guest.rx[0].expect(&mut Checker::default(), 5000);
}

fn stop_and_start_under_load_lose_and_repeat_nothing(host: &Host) {
    // Each frame takes four of the 62 buffers, so a stop finds two taken and not yet used.
    let (backend, wire, mut guest) = plug(
        host,
        "",
        Driver { rx_layout: vec![400], rx_buffers: 62, refill_at: 7, ..Driver::default() },
    );
    let (mut received, mut sent) = (Checker::default(), Checker::default());
    let frames = scaled(FRAMES);
    thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..frames, 1400));
        for round in 0..frames / 100 {
            guest.rx[0].expect(&mut received, 100);
            (100 * round..100 * (round + 1))
                .for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
            backend.wait_until("the guest is out of buffers", |stats| {
                stats.sum("rx/held") > 0 || stats.sum("rx/frames") == frames
            });
            guest.stop();
            guest.start();
        }
    });
    (0..frames).for_each(|_| sent.check(&wire.receive()));
    assert_eq!(sent.gaps, 0);
}

fn the_kernels_corner_cases_leave_nothing_stuck(host: &Host) {
    let changes = [
        "ip link set tap0 txqueuelen 500",
        "ip link set tap0 txqueuelen 1",
        "ip link set tap0 txqueuelen 0; ip link set tap0 txqueuelen 64",
        "tc qdisc replace dev tap0 root noqueue",
        "tc qdisc replace dev tap0 root pfifo limit 1000",
        "tc qdisc replace dev tap0 root tbf rate 1gbit burst 64k limit 1m",
        "ip link set tap0 down; ip link set tap0 up",
        "tc qdisc del dev tap0 root",
    ];
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let (mut checker, done) = (Checker::default(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let bursts = (0..10_000_000).step_by(64).take_while(|_| !done.load(Relaxed));
            bursts.for_each(|start| wire.send_flow(1, start..start + 64, 60));
        });
        // Each change is made while the queue is stopped. Frames sent after it must arrive.
        for change in changes {
            backend.wait_until("the TAP is full", |stats| {
                stats.get("/tap/qdisc/backlog_frames") > 0
                    || stats.0["tap"]["qdisc"]["kind"] == "noqueue"
            });
            host.sh(change);
            let changed = frame::now();
            while {
                let frame = guest.rx[0].receive().frame();
                checker.check(frame);
                frame::age(frame) > frame::now() - changed
            } {}
        }
        done.store(true, Relaxed);
        while let Some(received) = guest.rx[0].receive_within(Duration::from_millis(300)) {
            checker.check(received.frame());
        }
    });
}

fn growing_a_full_ring_loses_nothing(host: &Host) {
    let (backend, _, mut guest) = plug(host, "", without_buffers());
    pile_up(host, &backend);
    host.sh("ip link set tap0 txqueuelen 1000");
    backend
        .wait_until("the queue has woken", |stats| stats.get("/tap/qdisc/backlog_frames") < 4000);
    guest.rx[0].refill();
    guest.rx[0].expect(&mut Checker::default(), 5000);
}

fn htb_classes_share_by_priority_only_with_backpressure(host: &Host) {
    const EACH: u64 = 3000;
    let [with, without] = ["--backpressure on", "--backpressure off"].map(|options| {
        let (backend, _, mut guest) = plug(host, options, without_buffers());
        qemu_guest::traffic::prioritise(host, TAP);
        let wires =
            [0x20, 0x10].map(|class| (class, Wire::sender(TAP).unlimited().in_class(class)));
        for number in 0..EACH {
            wires.iter().for_each(|(class, wire)| wire.send_flow(*class, number..number + 1, 60));
        }
        guest.rx[0].refill();
        // The share of the urgent class in the first half of what arrives.
        let half = (2 * EACH - backend.stats().losses()) / 2;
        let urgent = (0..half).filter(|_| frame::flow(guest.rx[0].receive().frame()) == 0x10);
        100 * urgent.count() as u64 / half
    });
    assert!(with >= 90 && (40..=60).contains(&without), "{with}% with, {without}% without");
}

fn with_the_default_qdisc_only_the_qdisc_drops(host: &Host) {
    const FLOOD: u64 = 3000;
    let backend = Backend::start(host, "--stall-timeout off");
    let mut guest = Guest::with(&backend, without_buffers());
    let wire = Wire::sender(TAP).unlimited();
    wire.send_flow(1, 0..FLOOD, 60);
    // One flow in a thousand shares the flood's queue, so there are three.
    (2..5).for_each(|flow| wire.send_flow(flow, 0..1, 60));
    guest.rx[0].refill();
    let (mut checker, mut first_sparse) = (Checker::default(), u64::MAX);
    backend.wait_until("every frame has come or is counted", |stats| {
        while let Some(received) = guest.rx[0].try_receive() {
            checker.check(received.frame());
            if frame::flow(received.frame()) != 1 {
                first_sparse = first_sparse.min(checker.frames);
            }
            // A guest that is slow for certain, so that CoDel has to act.
            if checker.gaps == 0 {
                thread::sleep(Duration::from_micros(500));
            }
        }
        checker.frames + stats.losses() == FLOOD + 3
    });
    let stats = backend.stats();
    assert_eq!(stats.0["tap"]["qdisc"]["kind"], "fq_codel");
    assert!(checker.gaps > 0 && first_sparse < 300, "{checker:?} {first_sparse}");
    assert_eq!(stats.get("/tap/qdisc/drops"), stats.losses());
}
