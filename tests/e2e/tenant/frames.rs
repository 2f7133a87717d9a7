//! Each kind of frame that a tenant with [`ADDRESSES`](super::ADDRESSES) may and may not send.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rig::frame::GUEST_MAC;

pub const OTHER_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 3];
pub const LINK_LOCAL: &str = "fe80::5054:ff:fe00:2";
pub const ICMP: u8 = 1;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const FRAGMENT: u8 = 44;
pub const OPTIONS: u8 = 60;

pub fn ethernet(kind: u16, payload: &[u8]) -> Vec<u8> {
    [&[0xff; 6], &GUEST_MAC[..], &kind.to_be_bytes(), payload].concat()
}

pub fn with(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

pub fn tagged(mut frame: Vec<u8>, tags: &[u8]) -> Vec<u8> {
    frame.splice(12..12, tags.iter().copied());
    frame
}

pub fn ip(source: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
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
pub fn far(frame: Vec<u8>) -> Vec<u8> {
    with(frame, 21, &[64])
}

pub fn octets(address: &str) -> [u8; 16] {
    address.parse::<Ipv6Addr>().unwrap().octets()
}

/// As DHCP would have it, the payload starts as a request on Ethernet, and `client` is 28 bytes into it.
pub fn udp(from: u16, to: u16, client: [u8; 6]) -> Vec<u8> {
    [&[from, to, 42, 0].map(u16::to_be_bytes).concat()[..], &[1, 1, 6], &[0; 25], &client].concat()
}

pub fn arp(operation: u8, mac: [u8; 6], address: &str) -> Vec<u8> {
    let address = address.parse::<Ipv4Addr>().unwrap().octets();
    ethernet(0x0806, &[&[0, 1, 8, 0, 6, 4, 0, operation][..], &mac, &address, &[0; 10]].concat())
}

/// A message of neighbour discovery, with the link-layer addresses of its target.
pub fn discovery(kind: u8, target: &str, macs: &[[u8; 6]]) -> Vec<u8> {
    let options = macs.iter().flat_map(|mac| [&[2, 1], &mac[..]].concat());
    [kind, 0, 0, 0, 0, 0, 0, 0].into_iter().chain(octets(target)).chain(options).collect()
}

pub fn allowed() -> Vec<Vec<u8>> {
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
        far(ip("2001:db8::2", FRAGMENT, &with(first_fragment.clone(), 2, &[1, 0]))),
        ip("2001:db8::2", FRAGMENT, &first_fragment),
        ip("2001:db8::2", FRAGMENT, &with(first_fragment, 0, &[ICMPV6, 0, 1, 0])),
        ip(LINK_LOCAL, UDP, &udp(546, 547, GUEST_MAC)),
        ip(LINK_LOCAL, ICMPV6, &discovery(135, "2001:db8::1", &[])),
        ip(LINK_LOCAL, ICMPV6, &discovery(136, "2001:db8:0:1::5", &[GUEST_MAC])),
        ip(LINK_LOCAL, ICMPV6, &discovery(136, LINK_LOCAL, &[])),
        ip("::", ICMPV6, &discovery(135, "2001:db8::2", &[])),
        ip("::", ICMPV6, &discovery(133, "::", &[])),
    ]
}

pub fn forged() -> Vec<(&'static str, Vec<u8>)> {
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
        (
            "router",
            ip(
                LINK_LOCAL,
                FRAGMENT,
                &[&[ICMPV6, 0, 0, 1, 0, 0, 0, 1], &advertisement[..]].concat(),
            ),
        ),
        (
            "other_protocol",
            ip(
                LINK_LOCAL,
                FRAGMENT,
                &[&[OPTIONS, 0, 0, 8, 0, 0, 0, 1], &advertisement[..]].concat(),
            ),
        ),
        ("other_protocol", with(ip("192.0.2.2", UDP, &[]), 20, &[0x20, 0])),
        ("other_protocol", tagged(other.clone(), &[0x81, 0, 0, 7])),
        ("other_protocol", tagged(other, &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0])),
        ("other_protocol", tagged(ip("192.0.2.2", UDP, offer), &[0x81, 0, 0, 0])),
        ("other_protocol", tagged(ip(LINK_LOCAL, ICMPV6, advertisement), &[0x81, 0, 0, 0])),
        ("other_protocol", ethernet(38, &[0x42; 46])),
    ]
}

/// A datagram of `len` bytes that only its source can make wrong.
pub fn datagram(source: &str, len: usize) -> Vec<u8> {
    let mut payload = udp(9, 9, GUEST_MAC);
    payload.resize(len - 34, 0);
    ip(source, UDP, &with(payload, 4, &u16::try_from(len - 34).unwrap().to_be_bytes()))
}

fn dhcp(source: &str, ports: [u16; 2], operation: u8, address: &str, options: &[u8]) -> Vec<u8> {
    let mut message = with(vec![0; 236], 0, &[operation, 1, 6]);
    message =
        with(with(message, 16, &address.parse::<Ipv4Addr>().unwrap().octets()), 28, &GUEST_MAC);
    message.extend([&[99, 130, 83, 99], options, &[255]].concat());
    let header = [ports[0], ports[1], u16::try_from(8 + message.len()).unwrap(), 0];
    ip(source, UDP, &[header.map(u16::to_be_bytes).as_flattened(), &message].concat())
}

/// A server's ACK for the guest.
pub fn ack(address: &str, seconds: u32) -> Vec<u8> {
    let options = [&[53, 1, 5, 51, 4], &seconds.to_be_bytes()[..]].concat();
    dhcp("192.0.2.1", [67, 68], 2, address, &options)
}

pub fn release(address: &str) -> Vec<u8> {
    dhcp(address, [68, 67], 1, "0.0.0.0", &[53, 1, 7])
}

/// The guest asks for `address`, for so many `seconds`.
pub fn request(address: &str, seconds: u32) -> Vec<u8> {
    let address = address.parse::<Ipv4Addr>().unwrap().octets();
    let options = [&[53, 1, 3, 50, 4], &address[..], &[51, 4], &seconds.to_be_bytes()].concat();
    dhcp("0.0.0.0", [68, 67], 1, "0.0.0.0", &options)
}
