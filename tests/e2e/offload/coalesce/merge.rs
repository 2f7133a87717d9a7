//! From the guest.

use std::collections::BTreeMap;
use std::net::UdpSocket;

use fastrand::Rng;
use rig::KernelFeature::Uso;
use rig::features::*;
use rig::packet::{Checksum, Packet, tcp};
use rig::{Backend, Driver, Guest, Host, TAP, TIMEOUT, Wire, frame, lab};

use super::*;
use crate::daemon::attach::with_small_send_buffer;
use crate::support::common::plug;

on_both_engines!(
    the_kernel_gives_back_the_frames_that_were_merged,
    interleaved_flows_take_one_trip_each[Uso],
    a_run_ends_before_it_is_too_long,
    a_full_send_buffer_loses_nothing,
);

type Sent = ([u8; 10], Vec<u8>);

/// Where a frame carries the number of its flow, which damage spares: in its source address.
const TAG: usize = 11;

/// The next frame of `flow`: mostly one that continues it, and sometimes any other.
fn next_frame(dice: &mut Rng, flow: &mut Packet) -> Sent {
    let len = flow.payload.len();
    let mut packet = Packet { payload: bytes(dice, len), ..flow.clone() };
    match dice.u8(..100) {
        0..3 => packet.payload.truncate(dice.usize(..=len)),
        3 => packet.payload.push(0),
        4..7 => {
            packet.flags = [tcp::PSH, tcp::FIN, tcp::CWR, tcp::ECE, dice.u8(..)][dice.usize(..5)]
        }
        7 => packet.id = dice.u16(..),
        8 => packet.checksum = [Checksum::Absent, Checksum::Complete][dice.usize(..2)],
        9 => packet.sequence ^= 1,
        10 if len > 16 => packet.segment = Some(16),
        _ => {}
    }
    flow.id = flow.id.wrapping_add(1);
    flow.sequence = flow.sequence.wrapping_add(packet.payload.len().try_into().unwrap());
    let (header, mut frame) = packet.build();
    let headers = frame.len() - packet.payload.len();
    match dice.u8(..100) {
        0..5 => frame[dice.usize(TAG + 1..headers)] ^= 1 << dice.u8(..8),
        5 => *frame.last_mut().unwrap() ^= 1,
        6 => frame.push(0),
        _ => {}
    }
    (header, frame)
}

/// Up to 64 frames of a few flows. Some are twins, which differ in their ports alone.
fn batch(dice: &mut Rng) -> Vec<Sent> {
    let mut flows: Vec<Packet> = Vec::new();
    for _ in 0..dice.usize(1..5) {
        let len = [1, 7, 8, 64, 333, 1300][dice.usize(..6)];
        let checksum = [Checksum::Partial, Checksum::Complete][dice.usize(..2)];
        let fresh = Packet { payload: vec![0; len], checksum, ..any_packet(dice) };
        let twin = flows.last().filter(|_| rarely(dice, 3));
        flows.push(twin.map_or(fresh, |twin| Packet { flow: twin.flow ^ 1, ..twin.clone() }));
    }
    let frame = |_| {
        let flow = dice.usize(..flows.len());
        let (header, mut frame) = next_frame(dice, &mut flows[flow]);
        frame[TAG] = 10 + u8::try_from(flow).unwrap();
        (header, frame)
    };
    (0..63).map(frame).collect()
}

/// The frames of each flow in order. With `any_id`, one with DF and a sound IP header loses its ID.
fn by_flow(frames: Vec<(Vec<u8>, Vec<u8>)>, any_id: bool) -> BTreeMap<(u8, Vec<u8>), Vec<Vec<u8>>> {
    let mut flows = BTreeMap::<_, Vec<_>>::new();
    for (_, mut frame) in frames {
        settle_tcp_checksum(&mut frame);
        if let (Some(ip), _) = offsets(&frame)
            && any_id
            && frame::checksum(&frame[ip..][..20]) == 0
        {
            [4, 10].iter().for_each(|field| frame[ip + field..][..2].fill(0));
        }
        flows.entry((frame[TAG], endpoints(&frame))).or_default().push(frame);
    }
    flows
}

/// The addresses and ports, since damage to those makes another flow.
fn endpoints(frame: &[u8]) -> Vec<u8> {
    let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else { return Vec::new() };
    let (addresses, payload) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => (&ip.header().slice()[12..20], ip.payload().payload),
        Some(LaxNetSlice::Ipv6(ip)) => (&ip.header().slice()[8..], ip.payload().payload),
        _ => return Vec::new(),
    };
    [addresses, payload.get(..4).unwrap_or_default()].concat()
}

fn the_kernel_gives_back_the_frames_that_were_merged(host: &Host) {
    let other = Backend::start_on(
        host,
        "tap1",
        &crate::support::common::lossless("--txqueuelen 10000 --coalesce off"),
    );
    let mut receiver = Guest::connect(&other);
    host.sh("ip link add br0 up type bridge mcast_snooping 0; ip link set tap1 master br0");
    let drivers = [
        Driver { features: MODERN | CSUM, ..Driver::default() },
        Driver {
            features: PROTOCOL_FEATURES | CSUM,
            tx_cuts: vec![4, 10, 33, 70],
            ..Driver::default()
        },
    ];
    let mut dice = dice();
    for (driver, mode) in itertools::iproduct!(drivers, [ON, ""]) {
        let batches = Vec::from_iter((0..lab::scaled(150)).map(|_| batch(&mut dice)));
        let [(expected, _), (merged, share)] = [OFF, mode].map(|options| {
            let (backend, _, mut guest) = plug(host, options, driver.clone());
            host.sh("ip link set tap0 master br0");
            let outcome = |batch: &Vec<Sent>| {
                batch.iter().for_each(|(header, frame)| guest.tx[0].push(*header, frame));
                guest.tx[0].send(&marker());
                by_flow(until_marker(&mut receiver), mode == ON)
            };
            let (outcomes, stats) = (Vec::from_iter(batches.iter().map(outcome)), backend.stats());
            (outcomes, 100 * stats.sum("tx/trips") / stats.sum("tx/frames"))
        });
        for (index, (expected, merged)) in expected.iter().zip(&merged).enumerate() {
            let mut pairs = expected.values().flatten().zip(merged.values().flatten());
            assert_eq!(pairs.find(|(expected, merged)| expected != merged), None, "batch {index}");
            assert!(expected == merged && expected.values().flatten().count() > 40);
        }
        assert!(share < if Uso.is_present() { 90 } else { 98 }, "{share}% of frames were trips");
    }
}

fn interleaved_flows_take_one_trip_each(host: &Host) {
    let (backend, _, mut guest) = plug(host, ON, Driver::default());
    qemu_guest::address_host(host, TAP);
    let socket = UdpSocket::bind(("192.0.2.1", frame::PORT)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let datagram = |flow, number| {
        let packet =
            Packet { from_guest: true, flow, payload: vec![number; 100], ..Packet::default() };
        Packet { checksum: Checksum::Complete, ..packet }.build().1
    };
    (0..16).for_each(|number| {
        (1..=4).for_each(|flow| guest.tx[0].push([0; 10], &datagram(flow, number)))
    });
    guest.tx[0].drain();
    for (flow, number) in itertools::iproduct!(1..=4, 0..16) {
        let mut buffer = [0; 200];
        let (len, from) = socket.recv_from(&mut buffer).unwrap();
        assert_eq!((from.port(), &buffer[..len]), (flow, &[number; 100][..]));
    }
    backend.wait_until("all are counted", |stats| stats.sum("tx/frames") == 64);
    assert_eq!((backend.stats().sum("tx/trips"), host.link(TAP, "statistics/rx_packets")), (4, 4));
}

/// Segment `number` of a TCP stream from the guest.
fn segment(flow: u16, number: u16, len: u16) -> Packet {
    Packet {
        from_guest: true,
        tcp: true,
        flow,
        id: number,
        sequence: u32::from(number) * u32::from(len),
        checksum: Checksum::Complete,
        payload: vec![number.to_le_bytes()[0]; len.into()],
        ..Packet::default()
    }
}

fn a_run_ends_before_it_is_too_long(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, ON, Driver::default());
    (0..64).for_each(|number| guest.tx[0].push([0; 10], &segment(1, number, 1460).build().1));
    guest.tx[0].drain();
    assert_eq!(
        [wire.receive().len(), wire.receive().len()],
        [44, 20].map(|count| 54 + count * 1460)
    );
}

fn a_full_send_buffer_loses_nothing(host: &Host) {
    let backend = with_small_send_buffer(host, ON);
    let (wire, mut guest) = (Wire::duplex("peer"), Guest::connect(&backend));
    let sent = Vec::from_iter((0..600).map(|n| segment(n / 3 % 2, n / 6 * 3 + n % 3, 1000)));
    sent.iter().for_each(|packet| guest.tx[0].push([0; 10], &packet.build().1));
    guest.tx[0].drain();
    for packet in sent {
        let frame = wire.receive();
        assert_eq!((frame::flow(&frame), &frame[54..]), (packet.flow, &packet.payload[..]));
    }
    assert!(backend.stats().sum("tx/trips") < 300);
}
