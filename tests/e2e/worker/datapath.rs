//! Frames cross whole and in order, whatever the driver looks like.

use std::thread;

use rig::KernelFeature::Backpressure;
use rig::features::*;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::protocol::Request;
use rig::{Driver, Guest, Host};

use crate::support::common::{plug, plug_with_mtu, without_buffers};

on_both_engines!(
    every_frame_size_crosses_exactly,
    every_mix_of_features_and_layouts_works,
    every_ring_size_works,
    heavy_traffic_both_ways_survives_index_wraps[Backpressure],
    a_guest_that_only_sends_gets_its_buffers_back,
    a_batch_has_at_most_one_interrupt,
    a_flood_from_the_guest_does_not_starve_rx,
    a_modern_driver_follows_a_legacy_one,
    the_largest_frames_cross_in_any_buffers,
    a_frame_that_can_never_fit_is_dropped_and_not_cut,
    the_negotiated_mtu_is_enforced,
    busy_polling_is_bounded,
    adaptive_polling_follows_the_traffic,
);

pub fn every_frame_size_crosses_exactly(host: &Host) {
    let driver = Driver { tx_len: 9014, ..Driver::default() };
    let (_backend, wire, mut guest) = plug_with_mtu(host, "", driver, Some(9000));
    for len in 60..=9014 {
        guest.exchange(&wire, len);
    }
}

fn every_mix_of_features_and_layouts_works(host: &Host) {
    let (backend, wire, guest) = plug(host, "--txqueuelen 1000", Driver::default());
    drop(guest);
    let layouts = [
        (vec![1600], vec![]),
        (vec![12, 1600], vec![10]),
        (vec![1, 0, 8, 2, 700, 900], vec![1, 1, 11, 12, 13, 59, 700]),
    ];
    for mix in 0..32 {
        let optional = [VERSION_1, MRG_RXBUF, EVENT_IDX, INDIRECT_DESC, PROTOCOL_FEATURES];
        let features =
            (0..5).filter(|bit| mix >> bit & 1 == 1).map(|bit| optional[bit]).sum::<u64>();
        for (rx_layout, tx_cuts) in layouts.clone() {
            let driver =
                Driver { features: features | ANY_LAYOUT, rx_layout, tx_cuts, ..Driver::default() };
            let mut guest = Guest::with(&backend, driver);
            for len in [60, 61, 709, 1514] {
                guest.exchange(&wire, len);
            }
            burst(&wire, &mut guest, 300, 1000);
        }
    }
}

/// Sends `count` frames to the guest, and then as many from it.
fn burst(wire: &rig::Wire, guest: &mut Guest, count: u64, len: usize) {
    thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..count, len));
        guest.rx[0].expect(&mut Checker::default(), count);
    });
    let mut checker = Checker::default();
    (0..count).for_each(|number| guest.tx[0].push([0; 10], &frame::build(1, number, len)));
    guest.tx[0].drain();
    (0..count).for_each(|_| checker.check(&wire.receive()));
    assert_eq!(checker.gaps, 0);
}

pub fn every_ring_size_works(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--txqueuelen 32000", Driver::default());
    for ring_size in (0..16).map(|power| 1 << power) {
        guest.reset(Driver { ring_size, rx_layout: vec![128], tx_len: 100, ..Driver::default() });
        (0..3).for_each(|_| burst(&wire, &mut guest, u64::from(ring_size) + 100, 100));
    }
}

pub fn heavy_traffic_both_ways_survives_index_wraps(host: &Host) {
    let frames = scaled(5 << 16).max(70_000);
    let (_backend, wire, mut guest) = plug(host, "", Driver { ring_size: 64, ..Driver::default() });
    let (rx, tx) = (&mut guest.rx[0], &mut guest.tx[0]);
    thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..frames, 60));
        scope.spawn(|| (0..frames).for_each(|number| tx.send(&frame::build(2, number, 60))));
        scope.spawn(|| rx.expect(&mut Checker::default(), frames));
        let mut checker = Checker::default();
        (0..frames).for_each(|_| checker.check(&wire.receive()));
        assert_eq!(checker.gaps, 0);
    });
}

fn a_guest_that_only_sends_gets_its_buffers_back(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", without_buffers());
    drop(wire);
    let frame = frame::build(1, 0, 60);
    let frames = scaled(300_000);
    (0..frames).for_each(|_| guest.tx[0].send(&frame));
    guest.tx[0].drain();
    assert_eq!(backend.stats().sum("tx/frames"), frames);
}

fn a_batch_has_at_most_one_interrupt(host: &Host) {
    // Without EVENT_IDX, and with interrupts left on, the guest asks for all that it can get.
    let driver = Driver { features: MODERN - EVENT_IDX, ring_size: 1024, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--txqueuelen 1000 --rx-limit off", driver);
    for queue in [&guest.rx[0].queue, &guest.tx[0].queue] {
        guest.memory.write(queue.avail, &[0, 0]);
    }
    backend.freeze();
    wire.send_flow(1, 0..640, 60);
    (0..640).for_each(|number| guest.tx[0].push([0; 10], &frame::build(1, number, 60)));
    guest.tx[0].queue.publish();
    backend.signal(nix::sys::signal::SIGCONT);

    backend.wait_until("all has crossed", |stats| {
        stats.sum("rx/frames") + stats.sum("tx/frames") == 1280
    });
    backend.expect_asleep();
    let stats = backend.stats();
    assert_eq!((stats.sum("tx/batches"), stats.sum("tx/interrupts")), (10, 10));
    // The batches grow from 1 to 64 frames.
    assert_eq!((stats.sum("rx/batches"), stats.sum("rx/interrupts")), (16, 16));
    assert_eq!((stats.sum("rx/bytes"), stats.sum("tx/bytes")), (640 * 60, 640 * 60));
}

fn a_flood_from_the_guest_does_not_starve_rx(host: &Host) {
    // The guest sends one buffer over and over, and receives into the same. So the frames that it
    // sends show when RX had its turn.
    let driver = Driver { ring_size: 4096, prefilled: false, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "", driver);
    backend.distrust_guests();
    let shared = guest.memory.allocate(100);
    guest.memory.write(shared + 12, &frame::build(1, 0, 60));
    let descriptor = |flags| rig::Descriptor { address: shared, len: 72, flags, next: 0 };
    backend.freeze();
    for (queue, flags, count) in
        [(&mut guest.rx[0].queue, rig::Descriptor::WRITE, 1), (&mut guest.tx[0].queue, 0, 4096)]
    {
        descriptor(flags).store(&guest.memory, queue.table, 0);
        (0..count).for_each(|_| queue.offer(0));
        queue.publish();
    }
    wire.send(&frame::build(1, 1, 60));
    backend.signal(nix::sys::signal::SIGCONT);
    let before_rx = (0..4096).filter(|_| frame::number(&wire.receive()) == 0).count();
    assert!(before_rx <= 512, "{before_rx} frames were sent first");
}

fn a_modern_driver_follows_a_legacy_one(host: &Host) {
    let legacy = Driver { features: PROTOCOL_FEATURES, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "", legacy.clone());
    for (driver, header_len) in [(Driver::default(), 12), (legacy, 10)] {
        guest.exchange(&wire, 100);
        // This one is read before the change, and delivered after it.
        guest.stop();
        wire.send_flow(1, 0..1, 200);
        backend.wait_until("it waits", |stats| stats.sum("rx/held") == 1);
        guest.reset(driver);
        let received = guest.rx[0].receive();
        assert_eq!(received.header().len(), header_len);
        Checker::default().check(received.frame());
    }
}

fn the_largest_frames_cross_in_any_buffers(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--txqueuelen 1000", Driver::default());
    host.sh("ip link set tap0 mtu 65521");
    for (features, rx_layout, buffers) in [
        (MODERN, vec![1536], 43),
        (MODERN, vec![65_562], 1),
        (MODERN - MRG_RXBUF, [vec![12], vec![4096; 16]].concat(), 1),
        (PROTOCOL_FEATURES | INDIRECT_DESC, vec![3, 65_560], 1),
    ] {
        guest.reset(Driver {
            features,
            rx_layout,
            tx_len: 65_535,
            refill_at: 1,
            ..Driver::default()
        });
        let direct = backend.stats().sum("rx/direct_frames");
        wire.send_flow(1, 0..1, 65_535);
        assert_eq!(guest.rx[0].receive().buffers, buffers);
        burst(&wire, &mut guest, 100, 65_535);
        for len in [60, 65_535, 1524, 1525, 30_000, 60] {
            guest.exchange(&wire, len);
        }
        assert!(backend.stats().sum("rx/direct_frames") > direct, "bulk frames were copied twice");
    }
}

pub fn a_frame_that_can_never_fit_is_dropped_and_not_cut(host: &Host) {
    let (backend, wire, mut guest) = plug_with_mtu(host, "", Driver::default(), Some(65_521));
    let one_buffer =
        Driver { features: MODERN - MRG_RXBUF, rx_layout: vec![20_012], ..Driver::default() };
    let whole_ring =
        Driver { ring_size: 4, rx_layout: vec![5003], refill_at: 1, ..Driver::default() };
    for driver in [one_buffer, whole_ring] {
        guest.reset(driver);
        // The first few are staged, and the rest read directly.
        for _ in 0..10 {
            wire.send_flow(1, 0..1, 20_001);
            wire.send_flow(1, 0..1, 20_000);
            assert_eq!(guest.rx[0].receive().frame().len(), 20_000);
        }
    }
    assert_eq!(backend.stats().sum("rx/drops/too_big"), 20);
}

fn the_negotiated_mtu_is_enforced(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "", Driver { features: MODERN | MTU, ..Driver::default() });
    guest.front_end.set(Request::NetSetMtu, &[1000], &[]);
    backend.expect_log("ip link set tap0 mtu 1000");
    wire.send_flow(1, 0..1, 1023);
    guest.exchange(&wire, 1022);
    assert_eq!(backend.stats().sum("rx/drops/too_big"), 1);
}

fn busy_polling_is_bounded(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--busy-poll 1s --cpus 0", Driver::default());
    guest.exchange(&wire, 60);
    let worker = || {
        backend.threads("status").into_iter().find(|status| status.contains("vut-pair-0")).unwrap()
    };
    assert!(worker().contains("Cpus_allowed_list:\t0\n"));
    rig::wait_until("a frame is sent without a kick", || {
        let kicks = backend.stats().sum("tx/kicks");
        guest.exchange(&wire, 60);
        backend.stats().sum("tx/kicks") == kicks
    });
    backend.expect_asleep();
    guest.exchange(&wire, 60);
}

fn adaptive_polling_follows_the_traffic(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let polls = || backend.stats().sum("busy_poll");
    for _ in 0..2 {
        let before = polls();
        // Frames that follow each other this closely open the window even on a slow host.
        rig::wait_until("the worker polls", || {
            burst(&wire, &mut guest, 20, 60);
            (0..100).for_each(|_| guest.exchange(&wire, 60));
            polls() > before
        });
        backend.expect_asleep();
    }
}
