//! Addresses and leases. `tests/e2e/tenant` has each kind of frame, on a real TAP.

use std::time::Duration;

use etherparse::PacketBuilder;

use super::fuzz::{MAC, tenant};
use super::*;
use crate::packet::{Header, Offloads, Segmentation};

const SERVER: [u8; 4] = [192, 0, 2, 1];
const OFFERED: [u8; 4] = [192, 0, 2, 50];
const ALL: [u8; 4] = [0xff; 4];
const ONE_MINUTE: [u8; 9] = [53, 1, 5, 51, 4, 0, 0, 0, 60];

fn message(op: u8, options: &[u8]) -> Vec<u8> {
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&[op, 1, 6]);
    message[16..20].copy_from_slice(&OFFERED);
    message[28..34].copy_from_slice(&MAC);
    [&message[..], &[99, 130, 83, 99], options].concat()
}

fn datagram(macs: [Mac; 2], addresses: [[u8; 4]; 2], ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let ip = PacketBuilder::ethernet2(macs[0], macs[1]).ipv4(addresses[0], addresses[1], 64);
    let mut frame = Vec::new();
    ip.udp(ports[0], ports[1]).write(&mut frame, payload).unwrap();
    frame
}

fn reply(to_mac: Mac, to: [u8; 4], options: &[u8]) -> Option<Lease> {
    lease_in(&datagram([[2; 6], to_mac], [SERVER, to], [67, 68], &message(2, options)))
}

fn request(header: Header, options: &[u8]) -> Verdict {
    let head = &datagram([MAC, [0xff; 6]], [[0; 4], ALL], [68, 67], &message(1, options));
    tenant().judge(Frame { header, head, len: head.len() }, &[])
}

#[test]
fn an_ack_to_the_client_or_to_all_is_a_lease() {
    let lease = Lease { client: MAC, address: OFFERED.into(), time: Duration::from_secs(60) };
    assert_eq!(reply(MAC, OFFERED, &ONE_MINUTE), Some(lease));
    assert_eq!(
        reply([0xff; 6], ALL, &[&[0, 0, 1, 2, 7, 7], &ONE_MINUTE[..]].concat()),
        Some(lease)
    );
}

#[test]
fn nothing_else_is() {
    // From beyond a router, to an address that the guest has, or to that of another guest.
    assert_eq!(reply(MAC, [192, 0, 2, 2], &ONE_MINUTE), None);
    assert_eq!(reply([4; 6], OFFERED, &ONE_MINUTE), None);
    // An offer, the answer to an INFORM, and options that are cut short.
    assert_eq!(reply(MAC, OFFERED, &[53, 1, 2, 51, 4, 0, 0, 0, 60]), None);
    assert_eq!(reply(MAC, OFFERED, &ONE_MINUTE[..3]), None);
    assert_eq!(reply(MAC, OFFERED, &ONE_MINUTE[..8]), None);
}

#[test]
fn a_request_bounds_the_lease() {
    let bounds = |options: &[u8], address: Option<[u8; 4]>, seconds| {
        let bound = LeaseBound { client: MAC, address: address.map(Into::into), seconds };
        assert_eq!(
            request(Header::default(), options),
            Ok(Pass::DhcpRequest(bound)),
            "{options:?}"
        );
    };
    for kind in [1, 3, 8] {
        bounds(&[53, 1, kind, 255], None, u32::MAX);
    }
    bounds(&[53, 1, 3, 50, 4, 192, 0, 2, 50, 51, 4, 0, 0, 0, 120], Some(OFFERED), 120);
    // Whatever may be a release, and options that servers read in different ways.
    for options in [
        &[53, 1, 7][..],
        &[53, 1, 4],
        &[53, 1, 3, 53, 1, 7],
        &[52, 1, 1, 53, 1, 3],
        &[53, 1, 3, 51, 2, 0, 0, 51, 2, 0, 9],
        &[53, 1, 3, 50, 5, 192, 0, 2, 50, 0],
        &[],
    ] {
        bounds(options, None, 0);
    }
}

#[test]
fn a_tenant_is_no_relay_agent() {
    let mut relayed = message(1, &[53, 1, 3]);
    relayed[24..28].copy_from_slice(&OFFERED);
    let head = &datagram([MAC, [0xff; 6]], [[0; 4], ALL], [68, 67], &relayed);
    let frame = Frame { header: Header::default(), head, len: head.len() };
    assert_eq!(tenant().judge(frame, &[]), refuse(DropReason::DhcpServer));
}

/// Each segment would be a request with a client of its own.
#[test]
fn a_request_is_not_segmented() {
    let header =
        Header::default().with_segmentation(Segmentation { offload: Offloads::USO, size: 60 }, 42);
    assert_eq!(request(header, &[53, 1, 1]), refuse(DropReason::Offload));
}

#[test]
fn each_of_many_addresses_is_found_and_none_between_them() {
    let address = |number: u32| Ipv4Addr::from_bits(0x0a00_0000 + number);
    let networks =
        Vec::from_iter((0..1500).rev().map(|n| std::net::IpAddr::from(address(2 * n + 1)).into()));
    let macs = Vec::from_iter((0..100).map(|n| [2, 0, 0, 0, 0, 2 * n]));
    let guard = Guard::new(&macs, Some(Addresses::new(&networks, &macs, false)));
    for number in 0..=3000 {
        assert_eq!(guard.allows(Address::Ipv4(address(number)), &[]), number % 2 == 1);
    }
    for last in 0..=u8::MAX {
        assert_eq!(
            guard.allows(Address::Mac([2, 0, 0, 0, 0, last]), &[]),
            last % 2 == 0 && last < 200
        );
    }
    assert!(guard.allows(Address::Ipv6("fe80::ff:fe00:4".parse().unwrap()), &[]));
}
