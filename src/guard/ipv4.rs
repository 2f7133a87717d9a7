//! The rules for IPv4 (RFC 791, section 3.1) and ARP (RFC 826).

use std::net::Ipv4Addr;

use etherparse::IpNumber;

use super::addresses::{Address, Own};
use super::types::{Bytes, Pass, Refusal, TRANSPORT_START, Verdict, field, refuse};
use super::{dhcp, offloads};
use crate::packet::{Header, Offloads};
use crate::stats::DropReason::{DhcpServer, ForgedArp, ForgedIpv4, OtherProtocol, Router};

const HEADER_LEN: usize = 20;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;
/// No protocol has this number.
pub(super) const RESERVED: IpNumber = IpNumber(255);
/// RFC 792 and RFC 1256.
const ICMP_REDIRECT: u8 = 5;
const ICMP_ROUTER_ADVERTISEMENT: u8 = 9;

/// Ethernet, IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_LEN: usize = 28;

#[inline(always)]
pub(super) fn judge(header: Header, packet: Bytes<'_>, own: Own<'_>) -> Verdict {
    let Some(ip) = packet.first::<HEADER_LEN>() else { return refuse(OtherProtocol) };
    let (source, protocol) = (Ipv4Addr::from(field::<4, _>(ip, 12)), IpNumber(ip[9]));
    let is_own = own.has_ipv4(source);
    if !is_own && !source.is_unspecified() {
        return Err(Refusal::of(ForgedIpv4, Address::Ipv4(source)));
    }
    let header_len = 4 * usize::from(ip[0] & 0xf);
    let packet = packet.up_to(u16::from_be_bytes(field(ip, 2)).into());
    let Some(payload) = packet.and_then(|packet| packet.after(header_len)) else {
        return refuse(OtherProtocol);
    };
    if ip[0] >> 4 != 4 || header_len < HEADER_LEN || protocol == RESERVED {
        return refuse(OtherProtocol);
    }

    let fragment = u16::from_be_bytes(field(ip, 6)) & (MORE_FRAGMENTS | FRAGMENT_OFFSET);
    if fragment == 0 {
        offloads::of_payload(header, protocol, payload, Offloads::TSO4)?;
    } else {
        offloads::none(header)?;
    }
    // Only the first fragment has what the other rules read.
    if fragment & FRAGMENT_OFFSET == 0 {
        match (protocol, payload.first::<TRANSPORT_START>()) {
            (IpNumber::UDP, Some(udp)) => {
                let [from, to] = [0, 2].map(|at| u16::from_be_bytes(field(udp, at)));
                if from == dhcp::SERVER_PORT || to == dhcp::CLIENT_PORT {
                    return refuse(DhcpServer);
                }
                // RFC 2131, section 4.1: a client has no address at first.
                if to == dhcp::SERVER_PORT && (is_own || from == dhcp::CLIENT_PORT) {
                    return dhcp::judge_request(header, payload, fragment != 0, own);
                }
            }
            (IpNumber::ICMP, Some([ICMP_REDIRECT | ICMP_ROUTER_ADVERTISEMENT, ..])) => {
                return refuse(Router);
            }
            (IpNumber::UDP | IpNumber::ICMP, None) => return refuse(OtherProtocol),
            (_, None) if fragment != 0 => return refuse(OtherProtocol),
            _ => {}
        }
    }
    if is_own {
        Ok(Pass::Ipv4)
    } else if protocol == IpNumber::IGMP {
        // RFC 3376, section 4.2.13: it may join groups before it has an address.
        Ok(Pass::Ethernet)
    } else {
        refuse(ForgedIpv4)
    }
}

pub(super) fn judge_arp(packet: Bytes<'_>, own: Own<'_>) -> Verdict {
    let Some(arp) = packet.first::<ARP_LEN>() else { return refuse(ForgedArp) };
    if field(arp, 0) != ARP_FORMAT {
        return refuse(ForgedArp);
    }
    let mac = field(arp, 8);
    if !own.has_mac(mac) {
        return Err(Refusal::of(ForgedArp, Address::Mac(mac)));
    }
    let [sender, target] = [14, 24].map(|at| Ipv4Addr::from(field::<4, _>(arp, at)));
    // RFC 5227, section 2.1.1: a probe for another's address would make that give it up.
    let is_probe = sender.is_unspecified() && field(arp, 6) == ARP_REQUEST;
    if own.has_ipv4(sender) || (is_probe && own.has_ipv4(target)) {
        return Ok(Pass::Ipv4);
    }
    Err(Refusal::of(ForgedArp, Address::Ipv4(if is_probe { target } else { sender })))
}
