//! Finds a frame's IP header, behind VLAN tags and PPPoE.
//!
//! `ecn` and `layout` both start from it. A header that it returns lies wholly within the frame.

use etherparse::{
    EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice,
    SingleVlanHeaderSlice,
};

/// The tags of IEEE 802.1Q and 802.1ad.
pub const VLAN: [EtherType; 2] = [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING];
/// RFC 2516, section 6. etherparse lacks it. Its header ends with PPP's number for the payload.
pub const PPPOE_SESSION: EtherType = EtherType(0x8864);
pub const PPPOE_LEN: u8 = 8;
/// RFC 1332 and RFC 5072.
pub const PPP_IPV4: u8 = 0x21;
pub const PPP_IPV6: u8 = 0x57;
/// The IPv6 extension headers that only have to be skipped (RFC 8200, section 4).
pub const IPV6_EXTENSIONS: [IpNumber; 3] = [
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];

pub enum IpHeader<'f> {
    V4(Ipv4HeaderSlice<'f>),
    V6(Ipv6HeaderSlice<'f>),
}

pub struct Network<'f> {
    pub header: IpHeader<'f>,
    /// Where that starts in the frame.
    pub at: usize,
    pub in_pppoe: bool,
}

impl<'f> Network<'f> {
    #[inline]
    pub fn of(frame: &'f [u8]) -> Option<Self> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).ok()?;
        let (mut kind, mut at) = (ethernet.ether_type(), ethernet.slice().len());
        while VLAN.contains(&kind) {
            let tag = SingleVlanHeaderSlice::from_slice(&frame[at..]).ok()?;
            (kind, at) = (tag.ether_type(), at + tag.slice().len());
        }
        let in_pppoe = kind == PPPOE_SESSION;
        if in_pppoe {
            at += usize::from(PPPOE_LEN);
            kind = match frame.get(..at)? {
                [.., 0, PPP_IPV4] => EtherType::IPV4,
                [.., 0, PPP_IPV6] => EtherType::IPV6,
                _ => return None,
            };
        }
        let header = match kind {
            EtherType::IPV4 => IpHeader::V4(Ipv4HeaderSlice::from_slice(&frame[at..]).ok()?),
            EtherType::IPV6 => IpHeader::V6(Ipv6HeaderSlice::from_slice(&frame[at..]).ok()?),
            _ => return None,
        };
        Some(Self { header, at, in_pppoe })
    }
}
