//! Each kind of frame that a tenant may and may not send, from a software guest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rig::KernelFeature::{Nftables, Uso};
use rig::frame::GUEST_MAC;
use rig::packet::Packet;
use rig::protocol::Request;
use rig::{Backend, Guest, Host, Wire, bridge};

use super::{ADDRESSES, prepare, refused};
use crate::support::tools::Tool::Nft;

once!(
    own_frames_pass_and_each_forged_one_is_counted[Nftables, Nft],
    a_checksum_cannot_rewrite_what_the_filter_has_read[Nftables, Nft],
    merged_frames_are_filtered[Nftables, Nft, Uso],
    new_addresses_hold_at_once_and_the_counters_go_on[Nftables, Nft],
);

const OTHER_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 3];
const LINK_LOCAL: &str = "fe80::5054:ff:fe00:2";
const ICMP: u8 = 1;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const FRAGMENT: u8 = 44;
const OPTIONS: u8 = 60;

fn ethernet(kind: u16, payload: &[u8]) -> Vec<u8> {
    [&[0xff; 6], &GUEST_MAC[..], &kind.to_be_bytes(), payload].concat()
}

fn with(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

fn tagged(mut frame: Vec<u8>, tags: &[u8]) -> Vec<u8> {
    frame.splice(12..12, tags.iter().copied());
    frame
}

fn ip(source: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let len = |more| u16::try_from(payload.len() + more).unwrap().to_be_bytes();
    match source.parse().unwrap() {
        IpAddr::V4(source) => {
            let start = [[0x45, 0], len(20), [0; 2], [0; 2], [64, protocol], [0; 2]].concat();
            ethernet(0x0800, &[&start[..], &source.octets(), &[0xff; 4], payload].concat())
        }
        IpAddr::V6(source) => {
            let start = [[0x60, 0], [0; 2], len(0), [protocol, 255]].concat();
            ethernet(0x86dd, &[&start[..], &source.octets(), &octets("ff02::1"), payload].concat())
        }
    }
}

/// With a hop limit that neighbour discovery would not accept.
fn far(frame: Vec<u8>) -> Vec<u8> {
    with(frame, 21, &[64])
}

fn octets(address: &str) -> [u8; 16] {
    address.parse::<Ipv6Addr>().unwrap().octets()
}

/// As DHCP would have it, `client` is 28 bytes into the payload.
fn udp(from: u16, to: u16, client: [u8; 6]) -> Vec<u8> {
    [&[from, to, 42, 0].map(u16::to_be_bytes).concat()[..], &[0; 28], &client].concat()
}

fn arp(operation: u8, mac: [u8; 6], address: &str) -> Vec<u8> {
    let address = address.parse::<Ipv4Addr>().unwrap().octets();
    ethernet(0x0806, &[&[0, 1, 8, 0, 6, 4, 0, operation][..], &mac, &address, &[0; 10]].concat())
}

/// A message of neighbour discovery, with the link-layer addresses of its target.
fn discovery(kind: u8, target: &str, macs: &[[u8; 6]]) -> Vec<u8> {
    let options = macs.iter().flat_map(|mac| [&[2, 1], &mac[..]].concat());
    [kind, 0, 0, 0, 0, 0, 0, 0].into_iter().chain(octets(target)).chain(options).collect()
}

fn allowed() -> Vec<Vec<u8>> {
    let data = &udp(1000, 1000, GUEST_MAC);
    let first_fragment = [&[UDP, 0, 0, 1, 0, 0, 0, 1], &data[..]].concat();
    vec![
        ip("192.0.2.2", UDP, data),
        ip("198.51.100.15", UDP, data),
        with(ip("192.0.2.2", UDP, data), 20, &[0x20, 0]),
        with(ip("192.0.2.2", UDP, &udp(67, 68, GUEST_MAC)), 20, &[0, 100]),
        ip("0.0.0.0", UDP, &udp(68, 67, GUEST_MAC)),
        arp(2, GUEST_MAC, "192.0.2.2"),
        with(arp(1, GUEST_MAC, "0.0.0.0"), 38, &[192, 0, 2, 2]),
        with(ip(LINK_LOCAL, ICMPV6, &discovery(135, "2001:db8::1", &[GUEST_MAC])), 78, &[1]),
        ip("2001:db8::2", UDP, data),
        ip("2001:db8:0:1::77", UDP, data),
        far(ip("2001:db8::2", FRAGMENT, &first_fragment)),
        far(ip("2001:db8::2", FRAGMENT, &with(first_fragment, 2, &[1, 0]))),
        ip(LINK_LOCAL, UDP, &udp(546, 547, GUEST_MAC)),
        ip(LINK_LOCAL, ICMPV6, &discovery(135, "2001:db8::1", &[])),
        ip(LINK_LOCAL, ICMPV6, &discovery(136, "2001:db8:0:1::5", &[GUEST_MAC])),
        ip(LINK_LOCAL, ICMPV6, &discovery(136, LINK_LOCAL, &[])),
        ip("::", ICMPV6, &discovery(135, "2001:db8::2", &[])),
        ip("::", ICMPV6, &discovery(133, "::", &[])),
    ]
}

fn forged() -> Vec<(&'static str, Vec<u8>)> {
    let (data, offer) = (&udp(1000, 1000, GUEST_MAC), &udp(67, 68, OTHER_MAC));
    let (other, advertisement) = (ip("192.0.2.3", UDP, data), &discovery(134, "::", &[]));
    let behind_options = |next, rest: &[u8]| [&[next, 0, 1, 4, 0, 0, 0, 0], rest].concat();
    let hidden_ports = [&[OPTIONS, 0, 0, 1, 0, 0, 0, 1], &behind_options(UDP, &[])[..]].concat();
    vec![
        ("forged_mac", with(ip("192.0.2.2", UDP, data), 6, &OTHER_MAC)),
        ("forged_ipv4", other.clone()),
        ("forged_ipv4", ip("198.51.100.16", UDP, data)),
        ("forged_ipv4", ip("0.0.0.0", UDP, data)),
        ("forged_ipv4", ip("0.0.0.0", UDP, &udp(68, 67, OTHER_MAC))),
        ("forged_ipv4", ip("192.0.2.2", UDP, &udp(68, 67, OTHER_MAC))),
        ("forged_arp", with(arp(1, GUEST_MAC, "0.0.0.0"), 38, &[192, 0, 2, 3])),
        (
            "forged_neighbour",
            with(ip(LINK_LOCAL, ICMPV6, &discovery(135, "2001:db8::1", &[OTHER_MAC])), 78, &[1]),
        ),
        // Segmentation would mend these lengths.
        ("other_protocol", with(ip("192.0.2.2", UDP, offer), 16, &[0xff; 2])),
        ("other_protocol", with(ip(LINK_LOCAL, UDP, &udp(547, 546, OTHER_MAC)), 18, &[0xff; 2])),
        ("forged_arp", arp(2, GUEST_MAC, "192.0.2.1")),
        ("forged_arp", arp(2, OTHER_MAC, "192.0.2.2")),
        ("forged_arp", with(arp(2, GUEST_MAC, "192.0.2.2"), 18, &[8])),
        ("forged_ipv6", ip("2001:db8::3", UDP, data)),
        ("forged_ipv6", ip("fe80::1", UDP, data)),
        ("forged_ipv6", ip("::", ICMPV6, &discovery(135, "2001:db8::3", &[]))),
        ("forged_neighbour", ip(LINK_LOCAL, ICMPV6, &discovery(136, "2001:db8::1", &[GUEST_MAC]))),
        ("forged_neighbour", ip(LINK_LOCAL, ICMPV6, &discovery(136, LINK_LOCAL, &[OTHER_MAC]))),
        (
            "forged_neighbour",
            ip(LINK_LOCAL, ICMPV6, &discovery(136, LINK_LOCAL, &[GUEST_MAC, OTHER_MAC])),
        ),
        ("router", ip(LINK_LOCAL, ICMPV6, advertisement)),
        ("router", ip(LINK_LOCAL, ICMPV6, &discovery(137, "2001:db8::1", &[]))),
        ("router", ip("192.0.2.2", ICMP, &[5; 36])),
        ("dhcp_server", ip("192.0.2.2", UDP, offer)),
        ("dhcp_server", ip(LINK_LOCAL, UDP, &udp(547, 546, OTHER_MAC))),
        (
            "dhcp_server",
            far(ip(LINK_LOCAL, OPTIONS, &behind_options(UDP, &udp(547, 546, OTHER_MAC)))),
        ),
        ("other_protocol", ip(LINK_LOCAL, OPTIONS, &behind_options(ICMPV6, advertisement))),
        ("other_protocol", far(ip(LINK_LOCAL, FRAGMENT, &hidden_ports))),
        ("other_protocol", with(ip("192.0.2.2", UDP, &[]), 20, &[0x20, 0])),
        ("other_protocol", tagged(other.clone(), &[0x81, 0, 0, 7])),
        ("other_protocol", tagged(other, &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0])),
        ("other_protocol", tagged(ip("192.0.2.2", UDP, offer), &[0x81, 0, 0, 0])),
        ("other_protocol", tagged(ip(LINK_LOCAL, ICMPV6, advertisement), &[0x81, 0, 0, 0])),
        ("other_protocol", ethernet(38, &[0x42; 46])),
    ]
}

/// A tenant, and the far end of another port of its bridge.
struct Network {
    guest: Guest,
    backend: Backend,
    far_end: Wire,
}

impl Network {
    fn new(host: &Host, options: &str) -> Self {
        host.sh("ip link add port up type veth peer far; ip link set far up");
        bridge(host, &["port"]);
        prepare(ADDRESSES);
        // A veth keeps the order only of what one CPU sends.
        let backend = Backend::start(host, &format!("--cpus 0 {options}"));
        let guest = Guest::connect(&backend);
        backend.wait_until("it forwards", |stats| {
            stats.0["tap"]["link"]["port_state"] == "forwarding"
        });
        Self { guest, backend, far_end: Wire::duplex("far") }
    }

    fn passes(&mut self, frame: &[u8]) -> bool {
        let last = ethernet(0x8035, &[7; 46]);
        self.guest.tx[0].send(frame);
        self.guest.tx[0].send(&last);
        std::iter::repeat_with(|| self.far_end.receive()).take_while(|seen| *seen != last).count()
            > 0
    }
}

fn own_frames_pass_and_each_forged_one_is_counted(host: &Host) {
    let mut network = Network::new(host, "");
    for frame in allowed() {
        assert!(network.passes(&frame), "{:?}: {frame:02x?}", refused(host));
    }
    let mac = u64::from_le_bytes([&GUEST_MAC[..], &[0; 2]].concat().try_into().unwrap());
    network.guest.front_end.set(Request::SendRarp, &[mac], &[]);
    assert_eq!(network.far_end.receive()[12..14], [0x80, 0x35]);
    for (counter, frame) in forged() {
        assert!(!network.passes(&frame), "{frame:02x?}");
        assert_eq!(refused(host), [(counter.into(), 1)], "{frame:02x?}");
        host.sh("nft reset counters");
    }
}

fn a_checksum_cannot_rewrite_what_the_filter_has_read(host: &Host) {
    let mut network = Network::new(host, "");
    let datagram = ip("192.0.2.2", UDP, &[&udp(9, 9, GUEST_MAC)[..], &[0; 50]].concat());
    let (ping, tunnel) = (ip(LINK_LOCAL, ICMPV6, &[128; 60]), ip("192.0.2.2", 47, &[0; 60]));
    for (frame, start, offset, passes) in [
        (&datagram, 34, 6, true),
        (&datagram, 84, 6, true),
        (&tunnel, 58, 16, true),
        (&datagram, 34, 0, false),
        (&datagram, 64, 6, false),
        (&ping, 54, 0, false),
        (&tunnel, 20, 6, false),
    ] {
        let before = network.backend.stats().sum("tx/drops/offload");
        network.guest.tx[0].push([1, 0, 0, 0, 0, 0, start, 0, offset, 0], frame);
        network.guest.tx[0].drain();
        let dropped = network.backend.stats().sum("tx/drops/offload") - before;
        assert_eq!(dropped, u64::from(!passes), "at {start} + {offset}");
        assert!(!passes || network.far_end.receive() == *frame);
    }
}

fn merged_frames_are_filtered(host: &Host) {
    let mut network = Network::new(host, "--coalesce on");
    let run = Packet { from_guest: true, payload: vec![0; 100], ..Packet::default() };
    prepare("192.0.2.9");
    for packet in [&run, &Packet { vlans: 1, ..run.clone() }] {
        let (header, frame) = packet.build();
        (0..20).for_each(|_| network.guest.tx[0].push(header, &frame));
        network.guest.tx[0].drain();
    }
    assert_eq!(refused(host), [("forged_ipv4".into(), 1), ("other_protocol".into(), 1)]);
    assert!(!network.passes(&run.build().1));
}

fn new_addresses_hold_at_once_and_the_counters_go_on(host: &Host) {
    let mut network = Network::new(host, "");
    let [old, new] =
        ["192.0.2.2", "192.0.2.9"].map(|source| ip(source, UDP, &udp(9, 9, GUEST_MAC)));
    for (addresses, passing, count) in [
        (ADDRESSES, [true, false], 1),
        ("192.0.2.9", [false, true], 2),
        ("2001:db8::2", [false; 2], 4),
    ] {
        prepare(addresses);
        assert_eq!([&old, &new].map(|frame| network.passes(frame)), passing);
        assert_eq!(refused(host), [("forged_ipv4".into(), count)]);
    }
    prepare("any");
    assert!(network.passes(&old) && host.sh("nft list ruleset").is_empty());
}
