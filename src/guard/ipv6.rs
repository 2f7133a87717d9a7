//! The rules for IPv6 (RFC 8200) and neighbour discovery (RFC 4861).

use std::net::Ipv6Addr;

use etherparse::IpNumber;

use super::addresses::{Address, Own};
use super::ipv4::RESERVED;
use super::offloads;
use super::types::{Bytes, Pass, Refusal, TRANSPORT_START, Verdict, field, refuse};
use crate::packet::{Header, Offloads};
use crate::stats::DropReason::{DhcpServer, ForgedIpv6, ForgedNeighbour, OtherProtocol, Router};

const HEADER_LEN: usize = 40;
/// Section 4.5. Each other extension header is a multiple of this too.
const FRAGMENT_LEN: usize = 8;
const FRAGMENT: IpNumber = IpNumber::IPV6_FRAGMENTATION_HEADER;
/// Those that only have to be skipped.
const SKIPPED: [IpNumber; 3] = [
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];

/// RFC 8415, section 7.2.
const DHCP_CLIENT_PORT: u16 = 546;
const DHCP_SERVER_PORT: u16 = 547;

/// A receiver takes neighbour discovery only with this hop limit.
const DISCOVERY_HOP_LIMIT: u8 = 255;
const LISTENER_REPORT: u8 = 131;
const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const LISTENER_REPORT_V2: u8 = 143;
/// RFC 4861, section 4.6.1: the type and the length of an option with a link-layer address.
const SOURCE_OPTION: [u8; 2] = [1, 1];
const TARGET_OPTION: [u8; 2] = [2, 1];
/// Where the target is in a neighbour solicitation or advertisement, and where that ends.
const TARGET: usize = 8;
const NEIGHBOUR_LEN: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Whole,
    FirstFragment,
    LaterFragment,
}

/// What follows the extension headers.
struct Payload<'h> {
    protocol: IpNumber,
    bytes: Bytes<'h>,
    part: Part,
    extensions: usize,
}

impl<'h> Payload<'h> {
    /// Returns `None` if a header is cut short, or if there are two fragment headers.
    #[inline]
    fn find(protocol: IpNumber, bytes: Bytes<'h>) -> Option<Self> {
        let mut payload = Self { protocol, bytes, part: Part::Whole, extensions: 0 };
        while payload.part != Part::LaterFragment {
            let is_fragment = payload.protocol == FRAGMENT;
            if !is_fragment && !SKIPPED.contains(&payload.protocol) {
                break;
            }
            let header = payload.bytes.first::<FRAGMENT_LEN>()?;
            let mut len = FRAGMENT_LEN;
            if !is_fragment {
                len += FRAGMENT_LEN * usize::from(header[1]);
            } else if payload.part != Part::Whole {
                return None;
            } else if u16::from_be_bytes(field(header, 2)) >> 3 == 0 {
                payload.part = Part::FirstFragment;
            } else {
                payload.part = Part::LaterFragment;
            }
            payload.protocol = IpNumber(header[0]);
            payload.bytes = payload.bytes.after(len)?;
            payload.extensions += 1;
        }
        Some(payload)
    }

    /// RFC 7113, section 2: extension headers can hide neighbour discovery. A lone fragment header
    /// cannot, since no later fragment reaches the first 8 bytes, which have the type.
    fn may_hide_discovery(&self) -> bool {
        let is_extension = SKIPPED.contains(&self.protocol)
            || [FRAGMENT, IpNumber::AUTHENTICATION_HEADER].contains(&self.protocol);
        is_extension || self.extensions > usize::from(self.part != Part::Whole)
    }
}

#[inline]
pub(super) fn judge(header: Header, packet: Bytes<'_>, own: Own<'_>) -> Verdict {
    let Some(ip) = packet.first::<HEADER_LEN>() else { return refuse(OtherProtocol) };
    let source = Ipv6Addr::from(field::<16, _>(ip, 8));
    if !source.is_unspecified() && !own.has_ipv6(source) {
        return Err(Refusal::of(ForgedIpv6, Address::Ipv6(source)));
    }
    let len = u16::from_be_bytes(field(ip, 4)).into();
    let bytes = packet.after(HEADER_LEN).and_then(|rest| rest.up_to(len));
    let Some(payload) = bytes.and_then(|bytes| Payload::find(IpNumber(ip[6]), bytes)) else {
        return refuse(OtherProtocol);
    };
    let hides_discovery = ip[7] == DISCOVERY_HOP_LIMIT && payload.may_hide_discovery();
    if ip[0] >> 4 != 6 || payload.protocol == RESERVED || hides_discovery {
        return refuse(OtherProtocol);
    }
    if payload.part == Part::Whole {
        offloads::of_payload(header, payload.protocol, payload.bytes, Offloads::TSO6)?;
    } else {
        offloads::none(header)?;
    }
    if source.is_unspecified() {
        return judge_unspecified(&payload, own);
    }
    if payload.part == Part::LaterFragment {
        return Ok(Pass::Ipv6);
    }
    match (payload.protocol, payload.bytes.first::<TRANSPORT_START>()) {
        (IpNumber::UDP, Some(udp)) => {
            let [from, to] = [0, 2].map(|at| u16::from_be_bytes(field(udp, at)));
            if from == DHCP_SERVER_PORT || to == DHCP_CLIENT_PORT {
                return refuse(DhcpServer);
            }
        }
        (IpNumber::IPV6_ICMP, Some([kind, ..])) => judge_icmp(*kind, &payload, own)?,
        (IpNumber::UDP | IpNumber::IPV6_ICMP, None) => return refuse(OtherProtocol),
        // RFC 7112: a first fragment must hold the header of its protocol.
        (_, None) if payload.part == Part::FirstFragment => return refuse(OtherProtocol),
        _ => {}
    }
    Ok(Pass::Ipv6)
}

/// RFC 4861, sections 4.1 to 4.5. A message has no option, or one with its own link-layer address.
fn judge_icmp(kind: u8, payload: &Payload<'_>, own: Own<'_>) -> Result<(), Refusal> {
    let (fixed_len, option) = match kind {
        ROUTER_ADVERTISEMENT | REDIRECT => return refuse(Router),
        ROUTER_SOLICITATION => (TRANSPORT_START, SOURCE_OPTION),
        NEIGHBOUR_SOLICITATION => (NEIGHBOUR_LEN, SOURCE_OPTION),
        NEIGHBOUR_ADVERTISEMENT => (NEIGHBOUR_LEN, TARGET_OPTION),
        _ => return Ok(()),
    };
    let options = payload.bytes.whole().and_then(|message| message.get(fixed_len..));
    let Some(options) = options else { return refuse(ForgedNeighbour) };
    if payload.extensions > 0 {
        return refuse(ForgedNeighbour);
    }
    if kind == NEIGHBOUR_ADVERTISEMENT {
        let Some(target) = target(payload) else { return refuse(ForgedNeighbour) };
        if !own.has_ipv6(target) {
            return Err(Refusal::of(ForgedNeighbour, Address::Ipv6(target)));
        }
    }
    if options.is_empty() {
        return Ok(());
    }
    match options.strip_prefix(&option).map(<[u8; 6]>::try_from) {
        Some(Ok(mac)) if own.has_mac(mac) => Ok(()),
        Some(Ok(mac)) => Err(Refusal::of(ForgedNeighbour, Address::Mac(mac))),
        _ => refuse(ForgedNeighbour),
    }
}

/// What a guest sends before it has an address (RFC 4862, section 5.4; RFC 3590). Duplicate address
/// detection for another's address would make that give it up.
fn judge_unspecified(payload: &Payload<'_>, own: Own<'_>) -> Verdict {
    if payload.protocol != IpNumber::IPV6_ICMP || payload.part != Part::Whole {
        return refuse(ForgedIpv6);
    }
    match (payload.bytes.first::<TRANSPORT_START>(), target(payload)) {
        (Some([NEIGHBOUR_SOLICITATION, ..]), Some(target)) => {
            if own.has_ipv6(target) {
                return Ok(Pass::Ipv6);
            }
            Err(Refusal::of(ForgedIpv6, Address::Ipv6(target)))
        }
        (Some([ROUTER_SOLICITATION | LISTENER_REPORT | LISTENER_REPORT_V2, ..]), _) => {
            Ok(Pass::Ethernet)
        }
        _ => refuse(ForgedIpv6),
    }
}

fn target(payload: &Payload<'_>) -> Option<Ipv6Addr> {
    Some(field::<16, _>(payload.bytes.first::<NEIGHBOUR_LEN>()?, TARGET).into())
}
