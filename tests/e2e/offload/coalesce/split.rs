//! To the guest.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rig::KernelFeature::{Backpressure, Uso};
use rig::features::*;
use rig::packet::{Packet, tcp};
use rig::{Driver, Host, Stats, TAP, Wire, lab, wait_until};

use super::*;
use crate::support::common::{plug, without_buffers};

on_both_engines!(
    the_segments_are_those_of_the_kernel,
    a_backlog_is_segmented_for_a_guest_that_declines,
    a_frame_that_was_read_into_the_guest_is_segmented_after_all,
    intake_stops_for_the_segments_of_one_frame,
    the_fair_queue_counts_segments,
    a_frame_of_too_many_segments_is_dropped,
);

once!(a_slow_guest_leaves_segmentation_to_the_kernel[Backpressure]);

fn any_large_packet(dice: &mut Rng) -> Packet {
    let (packet, size) = (any_packet(dice), [8, 9, 100, 1001, 1300][dice.usize(..5)]);
    let segments = [1, 2, 3, 44][dice.usize(..4)];
    let len = usize::from(size) * segments - [0, 1, usize::from(size) - 1][dice.usize(..3)];
    Packet {
        flags: dice.u8(..) & (tcp::FIN | tcp::PSH | tcp::ECE | tcp::CWR),
        segment: (segments > 1 && (packet.tcp || Uso.is_present())).then_some(size),
        payload: bytes(dice, if packet.tcp || Uso.is_present() { len } else { len.min(1300) }),
        // Only recent kernels cut these, and others refuse them.
        pppoe: packet.pppoe && segments == 1,
        ..packet
    }
}

fn the_segments_are_those_of_the_kernel(host: &Host) {
    let mut dice = dice();
    for features in [MODERN, MODERN | GUEST_CSUM, PROTOCOL_FEATURES] {
        let packets = Vec::from_iter((0..lab::scaled(600)).map(|_| any_large_packet(&mut dice)));
        let [(expected, _), (cut, trips)] = ["", ON].map(|options| {
            let options = format!("{options} --txqueuelen 1000");
            let (backend, wire, mut guest) =
                plug(host, &options, Driver { features, ..Driver::default() });
            let (offloading, mut received) =
                (Wire::sender(TAP).with_offloads().unlimited(), Vec::new());
            for burst in packets.chunks(5) {
                burst.iter().for_each(|packet| offloading.send(&packet.with_header()));
                wire.send(&marker());
                received.extend(until_marker(&mut guest));
            }
            received.iter_mut().for_each(|(_, frame)| settle_tcp_checksum(frame));
            (received, backend.stats().sum("rx/trips"))
        });
        assert_eq!(expected.iter().zip(&cut).find(|(expected, cut)| expected != cut), None);
        assert_eq!(expected.len(), cut.len());
        assert!(trips < cut.len() as u64 / 2, "{trips} trips for {} frames", cut.len());
    }
}

/// A TCP frame of `segments` times 1,000 bytes.
fn large(segments: usize) -> Packet {
    let payload = bytes(&mut dice(), 1000 * segments);
    Packet { tcp: true, flow: 1, segment: Some(1000), payload, ..Packet::default() }
}

fn expect_segments(guest: &mut Guest, packet: &Packet) {
    for payload in packet.payload.chunks(1000) {
        assert!(guest.rx[0].receive().frame()[54..] == *payload);
    }
}

fn a_backlog_is_segmented_for_a_guest_that_declines(host: &Host) {
    for aqm in ["off", "fq-codel"] {
        let accepting = Driver { features: MODERN | GUEST_CSUM | GUEST_TSO4, ..Driver::default() };
        let (backend, _, mut guest) =
            plug(host, &format!("{ON} --txqueuelen 1000 --aqm {aqm}"), accepting);
        let wire = Wire::sender(TAP).with_offloads().unlimited();
        guest.stop();
        (0..80).for_each(|_| wire.send(&large(3).with_header()));
        backend.wait_until("some have been read", |stats| stats.sum("rx/held") > 0);
        guest.reset(Driver::default());
        (0..80).for_each(|_| expect_segments(&mut guest, &large(3)));
        assert_eq!(backend.stats().losses(), 0);
    }
}

fn a_frame_that_was_read_into_the_guest_is_segmented_after_all(host: &Host) {
    let features = MODERN | GUEST_CSUM | GUEST_TSO6;
    // The second has less room than the frame needs.
    let drivers = [
        Driver { features, ..Driver::default() },
        Driver { features: features - MRG_RXBUF, rx_layout: vec![12, 21_000], ..Driver::default() },
    ];
    for driver in drivers {
        let (backend, _, mut guest) = plug(host, ON, driver);
        let (wire, whole) = (Wire::sender(TAP).with_offloads(), Packet { ipv6: true, ..large(20) });
        wait_until("frames go straight to the guest", || {
            wire.send(&whole.with_header());
            assert!(guest.rx[0].receive().frame() == whole.build().1);
            backend.stats().sum("rx/direct_frames") > 0
        });
        wire.send(&large(40).with_header());
        expect_segments(&mut guest, &large(40));
    }
}

fn intake_stops_for_the_segments_of_one_frame(host: &Host) {
    let (backend, _, mut guest) = plug(host, &format!("{ON} --rx-limit 10"), without_buffers());
    let wire = Wire::sender(TAP).with_offloads().unlimited();
    (0..20).for_each(|_| wire.send(&large(40).with_header()));
    let stats = backend.wait_until("intake has stopped", |stats| stats.sum("rx/stops") > 0);
    assert_eq!(["rx/trips", "rx/held"].map(|path| stats.sum(path)), [1, 40]);
    guest.rx[0].refill();
    (0..20).for_each(|_| expect_segments(&mut guest, &large(40)));
    let stats = backend.wait_until("all are counted", |stats| stats.sum("rx/frames") == 800);
    assert_eq!(stats.sum("rx/taken"), 800);
}

fn the_fair_queue_counts_segments(host: &Host) {
    let (backend, wire, mut guest) = plug(host, &format!("{ON} --aqm fq-codel"), without_buffers());
    Wire::sender(TAP).with_offloads().send(&large(60).with_header());
    // One flow in a thousand shares the other's queue, so there are three.
    (2..5).for_each(|flow| wire.send_flow(flow, 0..1, 60));
    backend.wait_until("all wait", |stats| stats.sum("rx/held") == 63);
    guest.rx[0].refill();
    assert!((0..8).any(|_| frame::flow(guest.rx[0].receive().frame()) != 1));
}

fn a_frame_of_too_many_segments_is_dropped(host: &Host) {
    let (backend, _, mut guest) = plug(host, ON, Driver::default());
    for segments in [2049, 2048] {
        let packet = Packet { segment: Some(8), payload: vec![7; 8 * segments], ..large(1) };
        Wire::sender(TAP).with_offloads().send(&packet.with_header());
    }
    (0..2048).for_each(|_| assert_eq!(guest.rx[0].receive().frame()[54..], [7; 8]));
    assert_eq!(backend.stats().sum("rx/drops/offload"), 1);
}

fn a_slow_guest_leaves_segmentation_to_the_kernel(host: &Host) {
    let (backend, _, mut guest) = plug(host, ON, Driver::default());
    let (wire, packet) = (Wire::sender(TAP).with_offloads().unlimited(), large(40));
    let paused = |stats: &Stats| stats.0["tap"]["coalescing_paused"] == true;
    let trips_for_one = |guest: &mut Guest| {
        let before = backend.stats().sum("rx/trips");
        wire.send(&packet.with_header());
        expect_segments(guest, &packet);
        backend.stats().sum("rx/trips") - before
    };
    assert_eq!(trips_for_one(&mut guest), 1);
    (0..200).for_each(|_| wire.send(&packet.with_header()));
    let mut seen = false;
    for _ in 0..200 {
        expect_segments(&mut guest, &packet);
        thread::sleep(Duration::from_millis(1));
        seen |= paused(&backend.stats());
    }
    assert!(seen && backend.stats().sum("rx/trips") > 1000);
    backend.wait_until("the pause is over", |stats| !paused(stats));
    assert_eq!(trips_for_one(&mut guest), 1);
}
