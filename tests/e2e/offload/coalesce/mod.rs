//! `--coalesce`. Wherever it can, the kernel's own segmentation says what is right.

mod auto;
mod merge;
mod split;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use fastrand::Rng;
use rig::packet::Packet;
use rig::{Guest, frame};

const ON: &str = "--coalesce on";
const OFF: &str = "--coalesce off";

/// The same dice on every run, unless `PROPTEST_RNG_SEED` is set.
fn dice() -> Rng {
    Rng::with_seed(std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// True once in `odds` times.
fn rarely(dice: &mut Rng, odds: u32) -> bool {
    dice.u32(..odds) == 0
}

fn bytes(dice: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    dice.fill(&mut bytes);
    bytes
}

/// A packet with any headers, and no payload. Its numbers may be about to wrap.
fn any_packet(dice: &mut Rng) -> Packet {
    Packet {
        vlans: [0, 0, 1, 2][dice.usize(..4)],
        pppoe: rarely(dice, 12),
        ipv6: dice.bool(),
        ip_options: rarely(dice, 8),
        id: dice.u16(..200).wrapping_sub(100),
        may_fragment: dice.bool(),
        tcp: dice.bool(),
        flow: dice.u16(..),
        sequence: dice.u32(..200_000).wrapping_sub(100_000),
        tcp_options: vec![1; [0, 12, 40][dice.usize(..3)]],
        ..Packet::default()
    }
}

/// A frame that is no IP, and marks the end of a series.
fn marker() -> Vec<u8> {
    [&frame::GUEST_MAC[..], &frame::HOST_MAC, &[0x88, 0xb5], &[0; 46]].concat()
}

/// The headers and frames that come before the next marker.
fn until_marker(guest: &mut Guest) -> Vec<(Vec<u8>, Vec<u8>)> {
    let next = || {
        let received = guest.rx[0].receive();
        (received.frame() != marker()).then(|| (received.header().into(), received.frame().into()))
    };
    std::iter::from_fn(next).collect()
}

/// Where the IPv4 header of a frame is if it has DF, and where its TCP header is.
fn offsets(frame: &[u8]) -> (Option<usize>, Option<usize>) {
    let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else { return (None, None) };
    let at = |part: &[u8]| part.as_ptr().addr() - frame.as_ptr().addr();
    let atomic = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) if ip.header().dont_fragment() => Some(at(ip.header().slice())),
        _ => None,
    };
    let tcp = match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => Some(at(tcp.slice())),
        _ => None,
    };
    (atomic, tcp)
}

/// Linux itself makes either form of a TCP checksum of zero.
fn settle_tcp_checksum(frame: &mut [u8]) {
    if let (_, Some(tcp)) = offsets(frame)
        && frame[tcp + 16..][..2] == [0xff; 2]
    {
        frame[tcp + 16..][..2].fill(0);
    }
}
