//! DHCP (RFC 2131, with the options of RFC 2132): what a client may ask, and what a server has leased.
//!
//! Invariant: only a server's ACK gives a lease. The guest's own frames can only shorten one.

use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::{LinkSlice, NetSlice, SlicedPacket, TransportSlice};

use super::addresses::{Address, Mac, Own};
use super::offloads;
use super::types::{Bytes, LeaseBound, Pass, Refusal, TRANSPORT_START, Verdict, field, refuse};
use crate::packet::Header;
use crate::stats::DropReason::{DhcpServer, ForgedIpv4, OtherProtocol};

pub(super) const SERVER_PORT: u16 = 67;
pub(super) const CLIENT_PORT: u16 = 68;

/// Section 2: a message up to the end of `chaddr`'s first six bytes, and where some fields are.
const START_LEN: usize = 34;
const YOUR_ADDRESS: usize = 16;
const RELAY_ADDRESS: usize = 24;
const CLIENT_MAC: usize = 28;
/// `op` of a reply, and the `htype` and `hlen` of Ethernet that follow it.
const REPLY: u8 = 2;
const ETHERNET: [u8; 2] = [1, 6];
/// Section 3: the options follow the magic cookie.
const COOKIE_AT: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];

const PAD: u8 = 0;
const REQUESTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const OVERLOAD: u8 = 52;
const MESSAGE_TYPE: u8 = 53;
const END: u8 = 255;
const DISCOVER: u8 = 1;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const INFORM: u8 = 8;

/// What a server's ACK says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub client: Mac,
    pub address: Ipv4Addr,
    /// One that never ends has 136 years.
    pub time: Duration,
}

/// The code and the value of each option, as far as they are whole. A BOOTP message has none.
fn options(message: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let rest = message.get(COOKIE_AT..).and_then(|rest| rest.strip_prefix(&COOKIE));
    let mut rest = rest.unwrap_or_default();
    std::iter::from_fn(move || {
        while let [PAD, more @ ..] = rest {
            rest = more;
        }
        let ([code, len], more) = rest.split_first_chunk()?;
        if *code == END {
            return None;
        }
        let (value, more) = more.split_at_checked((*len).into())?;
        rest = more;
        Some((*code, value))
    })
}

/// What is surely left of a client's lease once a server has read its message. The guest can keep
/// the answer from the backend, so that cannot be waited for. Nothing is left after what a server
/// might read as a RELEASE or a DECLINE, or in two ways.
fn bound(client: Mac, message: &[u8]) -> LeaseBound {
    let only = |wanted| {
        let mut values = options(message).filter(move |(code, _)| *code == wanted);
        let first = values.next().map(|(_, value)| value);
        values.next().is_none().then_some(first)
    };
    let word = |code| only(code)?.map(<[u8; 4]>::try_from).transpose().ok();
    let keeps_lease = matches!(only(MESSAGE_TYPE), Some(Some([DISCOVER | REQUEST | INFORM])))
        && only(OVERLOAD) == Some(None);
    match (word(REQUESTED_ADDRESS), word(LEASE_TIME)) {
        (Some(address), Some(time)) if keeps_lease => LeaseBound {
            client,
            address: address.map(Ipv4Addr::from),
            seconds: time.map_or(u32::MAX, u32::from_be_bytes),
        },
        _ => LeaseBound { client, address: None, seconds: 0 },
    }
}

/// A client may ask only for itself.
#[cold]
pub(super) fn judge_request(
    header: Header,
    datagram: Bytes<'_>,
    is_fragment: bool,
    own: Own<'_>,
) -> Verdict {
    offloads::of_whole_datagram(header, datagram)?;
    let message = datagram.after(TRANSPORT_START).and_then(Bytes::whole).unwrap_or_default();
    let Some(start) = message.first_chunk::<START_LEN>() else { return refuse(OtherProtocol) };
    let client = field(start, CLIENT_MAC);
    if !own.has_mac(client) {
        return Err(Refusal::of(ForgedIpv4, Address::Mac(client)));
    }
    if is_fragment || field(start, 1) != ETHERNET {
        return refuse(OtherProtocol);
    }
    // Section 4.1: as a relay agent it would have a server lease addresses of any network.
    if field(start, RELAY_ADDRESS) != [0; 4] {
        return refuse(DhcpServer);
    }
    Ok(Pass::DhcpRequest(bound(client, message)))
}

/// The lease that a frame for the guest grants, if it is a server's ACK.
///
/// It must be sent to the leased address, or to all on this link (section 4.1). Otherwise any host
/// that can reach the guest through a router could grant it any address.
#[inline]
pub fn lease_in(frame: &[u8]) -> Option<Lease> {
    // Nearly all frames fail this: IPv4 without options, UDP, and the two ports.
    let start = frame.first_chunk::<38>()?;
    if field(start, 34) != [0, 67, 0, 68] || field(start, 12) != [8, 0, 0x45] {
        return None;
    }
    read_ack(frame)
}

#[cold]
fn read_ack(frame: &[u8]) -> Option<Lease> {
    let SlicedPacket {
        link: Some(LinkSlice::Ethernet2(ethernet)),
        net: Some(NetSlice::Ipv4(ip)),
        transport: Some(TransportSlice::Udp(udp)),
        ..
    } = SlicedPacket::from_ethernet(frame).ok()?
    else {
        return None;
    };
    let message = udp.payload();
    let start = message.first_chunk::<START_LEN>()?;
    let option =
        |wanted| options(message).find(|(code, _)| *code == wanted).map(|(_, value)| value);
    if start[0] != REPLY || field(start, 1) != ETHERNET || option(MESSAGE_TYPE)? != [ACK] {
        return None;
    }
    let (client, address) =
        (field(start, CLIENT_MAC), Ipv4Addr::from(field::<4, _>(start, YOUR_ADDRESS)));
    let is_for_client = [client, [0xff; 6]].contains(&ethernet.destination())
        && [address, Ipv4Addr::BROADCAST].contains(&ip.header().destination_addr());
    if !is_for_client || address.is_unspecified() {
        return None;
    }
    let seconds = u32::from_be_bytes(option(LEASE_TIME)?.try_into().ok()?);
    Some(Lease { client, address, time: Duration::from_secs(seconds.into()) })
}
