//! Checksums and segmentation, in both directions.

use rig::KernelFeature::Uso;
use rig::features::*;
use rig::frame;
use rig::packet::{Packet, tcp};
use rig::{Driver, Guest, Host, TAP, Wire};

use crate::support::common::plug;

on_both_engines!(
    the_tap_follows_what_the_guest_accepts,
    the_guest_sends_with_each_offload,
    udp_segmentation_works_both_ways[Uso],
    a_backlog_is_segmented_for_a_guest_that_declines,
);

const PAYLOAD: usize = 4000;
const SEGMENT: u16 = 1000;

struct Kind {
    gso_type: u8,
    ipv6: bool,
    tcp: bool,
    guest: u64,
    host: u64,
}

const KINDS: [Kind; 6] = [
    Kind { gso_type: 1, ipv6: false, tcp: true, guest: GUEST_TSO4, host: HOST_TSO4 },
    Kind { gso_type: 4, ipv6: true, tcp: true, guest: GUEST_TSO6, host: HOST_TSO6 },
    Kind {
        gso_type: 0x81,
        ipv6: false,
        tcp: true,
        guest: GUEST_TSO4 | GUEST_ECN,
        host: HOST_TSO4 | HOST_ECN,
    },
    Kind { gso_type: 5, ipv6: false, tcp: false, guest: GUEST_USO, host: HOST_USO },
    Kind { gso_type: 5, ipv6: true, tcp: false, guest: GUEST_USO, host: HOST_USO },
    Kind { gso_type: 3, ipv6: false, tcp: false, guest: GUEST_UFO, host: HOST_UFO },
];
const UFO: u8 = 3;

/// Those of UDP segmentation, which not every kernel has, or the others.
fn kinds(uso: bool) -> impl Iterator<Item = &'static Kind> {
    KINDS.iter().filter(move |kind| (kind.guest == GUEST_USO) == uso)
}

impl Kind {
    /// A header that asks for a checksum and for segments, and its frame.
    fn frame(&self) -> ([u8; 10], Vec<u8>) {
        let packet = Packet {
            ipv6: self.ipv6,
            may_fragment: true,
            tcp: self.tcp,
            flags: self.gso_type & tcp::CWR,
            segment: Some(SEGMENT),
            payload: vec![7; PAYLOAD],
            ..Packet::default()
        };
        let (mut header, frame) = packet.build();
        header[1] = self.gso_type;
        (header, frame)
    }

    fn send(&self, wire: &Wire) {
        let (header, frame) = self.frame();
        wire.send(&[&header[..], &frame].concat());
    }
}

fn driver(features: u64) -> Driver {
    Driver { features: MODERN | features, tx_len: 5000, ..Driver::default() }
}

/// Expects the payload in frames that fit the MTU and ask for nothing.
fn expect_segments(guest: &mut Guest) {
    let mut payload = 0;
    while payload < PAYLOAD {
        let received = guest.rx[0].receive();
        assert!(
            received.frame().len() <= 1514
                && received.header()[0] & 1 == 0
                && received.header()[1] == 0
        );
        payload += received.frame().iter().rev().take_while(|byte| **byte == 7).count();
    }
}

pub fn the_tap_follows_what_the_guest_accepts(host: &Host) {
    receive_each_kind(host, false);
}

pub fn the_guest_sends_with_each_offload(host: &Host) {
    send_each_kind(host, false);
}

fn udp_segmentation_works_both_ways(host: &Host) {
    receive_each_kind(host, true);
    send_each_kind(host, true);
}

fn receive_each_kind(host: &Host, uso: bool) {
    let (backend, _, mut guest) = plug(host, "", Driver::default());
    let wire = Wire::sender(TAP).with_offloads();
    for kind in kinds(uso) {
        guest.reset(driver(GUEST_CSUM | kind.guest));
        kind.send(&wire);
        if kind.gso_type == UFO {
            // Linux accepts the offload, and fragments such frames itself all the same.
            expect_segments(&mut guest);
        } else {
            let ((header, frame), received) = (kind.frame(), guest.rx[0].receive());
            assert!(received.frame() == frame);
            // The kernel chooses hdr_len.
            assert_eq!(
                (&received.header()[..2], &received.header()[4..10]),
                (&header[..2], &header[4..])
            );
        }
        guest.reset(driver(0));
        kind.send(&wire);
        expect_segments(&mut guest);
    }
    assert_eq!(backend.stats().losses(), 0);
}

fn send_each_kind(host: &Host, uso: bool) {
    let (backend, _, mut guest) = plug(host, "", Driver::default());
    // A second TAP without offloads shows what the host makes of the frames.
    let other = rig::Backend::start_on(host, "tap1", "");
    let mut receiver = Guest::connect(&other);
    host.sh("ip link add bridge0 type bridge mcast_snooping 0; for d in tap0 tap1; do ip link set $d master bridge0; done; ip link set bridge0 up");
    for kind in kinds(uso) {
        for features in [MODERN, PROTOCOL_FEATURES] {
            guest.reset(Driver { features: features | CSUM | kind.host, ..driver(0) });
            let (header, frame) = kind.frame();
            guest.tx[0].push(header, &frame);
            guest.tx[0].drain();
            expect_segments(&mut receiver);
        }
    }
    assert_eq!(backend.stats().sum("tx/drops"), 0);
}

fn a_backlog_is_segmented_for_a_guest_that_declines(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--txqueuelen 1000", driver(GUEST_CSUM | GUEST_TSO4));
    let offloading = Wire::sender(TAP).with_offloads();
    guest.stop();
    for number in 0..100 {
        KINDS[0].send(&offloading);
        wire.send_flow(1, number..number + 1, 100);
    }
    guest.reset(driver(0));
    let mut checker = frame::Checker::default();
    for _ in 0..100 {
        expect_segments(&mut guest);
        guest.rx[0].expect(&mut checker, 1);
    }
    assert_eq!(backend.stats().losses(), 0);
}
