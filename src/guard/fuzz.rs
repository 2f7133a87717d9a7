//! The fuzz target `guard`: whatever passes must be harmless when etherparse reads it, after the
//! kernel has filled in its checksum.

use std::net::Ipv4Addr;

use arbitrary::Unstructured;
use etherparse::{LaxNetSlice, LaxSlicedPacket, LinkSlice, TransportSlice};

use super::{Address, Addresses, Frame, Guard, Mac, lease_in};
use crate::fuzzing::next;
use crate::packet::Header;

pub const MAC: Mac = [0x52, 0x54, 0, 0, 0, 2];
pub const LEASED: [Ipv4Addr; 1] = [Ipv4Addr::new(192, 0, 2, 77)];

pub fn tenant() -> Guard {
    let networks = ["192.0.2.2/32", "2001:db8::/64"].map(|text| text.parse().unwrap());
    Guard::new(&[MAC], Some(Addresses::new(&networks, &[MAC], true)))
}

/// A fuzzer seldom finds the tenant's own addresses, so a frame starts with those.
fn frame(input: &mut Unstructured<'_>) -> Vec<u8> {
    const PROTOCOLS: [u8; 8] = [17, 58, 1, 6, 44, 60, 0, 47];
    const STARTS: [[u8; 4]; 8] = [
        [0, 68, 0, 67],
        [0, 67, 0, 68],
        [2, 35, 2, 34],
        [134, 0, 0, 0],
        [136, 0, 0, 0],
        [58, 0, 0, 0],
        [17, 0, 0, 1],
        [9; 4],
    ];
    let protocol = PROTOCOLS[next::<usize>(input) % PROTOCOLS.len()];
    let mut payload = Vec::new();
    for _ in 0..next::<u8>(input) % 8 {
        payload.extend(STARTS[usize::from(next::<u8>(input)) % STARTS.len()]);
        payload.extend([0; 4]);
    }
    let len = u8::try_from(payload.len()).unwrap();
    let mut frame = [[0xff; 6], MAC].concat();
    if next(input) {
        frame.extend([8, 0, 0x45, 0, 0, 20 + len, 0, 0, 0, 0, 64, protocol, 0, 0, 192, 0, 2, 2]);
        frame.extend([0xff; 4]);
    } else {
        frame.extend([
            0x86,
            0xdd,
            0x60,
            0,
            0,
            0,
            0,
            len,
            protocol,
            if next(input) { 255 } else { 64 },
        ]);
        frame.extend([0x2001_0db8_u128 << 96; 2].map(u128::to_be_bytes).as_flattened());
    }
    frame.extend(payload);
    for _ in 0..next::<u8>(input) % 4 {
        let at = usize::from(next::<u8>(input)) % frame.len();
        frame[at] = next(input);
    }
    frame
}

/// Judges frames with any header, of which it may see only the start.
pub fn guard(input: &[u8]) {
    let (guard, input) = (tenant(), &mut Unstructured::new(input));
    lease_in(input.peek_bytes(input.len()).unwrap_or_default());
    while !input.is_empty() {
        let mut frame = if next::<u8>(input) < 16 { next(input) } else { frame(input) };
        let mut header = Header::default();
        if next(input) {
            header.0 = [
                1,
                next::<u8>(input) % 2,
                0,
                0,
                8,
                0,
                next(input),
                0,
                next::<u8>(input) % 20,
                0,
                0,
                0,
            ];
        }
        let seen =
            if next(input) { frame.len() } else { frame.len().min(next::<u8>(input).into()) };
        lease_in(&frame);
        if guard.judge(Frame { header, head: &frame[..seen], len: frame.len() }, &LEASED).is_err() {
            continue;
        }
        // The guest may rewrite what has not been seen, and choose the sum that is filled in.
        frame[seen..].iter_mut().for_each(|byte| *byte = next(input));
        let place = header.partial_checksum().and_then(|it| frame.get_mut(it.at()..it.at() + 2));
        place
            .into_iter()
            .flatten()
            .for_each(|byte| *byte = [134, 0, 67, 5][next::<usize>(input) % 4]);
        assert_harmless(&guard, &frame);
    }
}

fn assert_harmless(guard: &Guard, frame: &[u8]) {
    let packet = LaxSlicedPacket::from_ethernet(frame).unwrap();
    let Some(LinkSlice::Ethernet2(ethernet)) = &packet.link else { panic!("{frame:02x?}") };
    assert!(ethernet.source() == MAC && packet.link_exts.is_empty(), "{frame:02x?}");
    let (source, servers) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => (Address::Ipv4(ip.header().source_addr()), [67, 68]),
        Some(LaxNetSlice::Ipv6(ip)) => (Address::Ipv6(ip.header().source_addr()), [547, 546]),
        _ => return,
    };
    let is_unspecified = ["0.0.0.0", "::"].contains(&&*source.to_string());
    assert!(guard.allows(source, &LEASED) || is_unspecified, "{frame:02x?}");
    // The guard does not look behind an authentication header, and nor does a host without its key.
    if frame[if servers[0] == 67 { 23 } else { 20 }] == 51 {
        return;
    }
    let harmless = match (packet.transport, source) {
        (Some(TransportSlice::Udp(udp)), _) => {
            udp.source_port() != servers[0] && udp.destination_port() != servers[1]
        }
        (Some(TransportSlice::Icmpv4(icmp)), Address::Ipv4(_)) => ![5, 9].contains(&icmp.type_u8()),
        (Some(TransportSlice::Icmpv6(icmp)), Address::Ipv6(_)) => {
            ![134, 137].contains(&icmp.type_u8()) || frame[21] != 255
        }
        _ => true,
    };
    assert!(harmless, "{frame:02x?}");
}
