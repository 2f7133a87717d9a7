//! Where the headers of a TCP or UDP frame lie, and the fields in which its segments differ.
//!
//! Merging and splitting share [`Layout::write_headers`], so a frame is merged only if segmenting
//! would give it back.

use etherparse::{
    IpNumber, Ipv4Header, Ipv6Header, Ipv6RawExtHeaderSlice, TcpHeaderSlice, UdpHeaderSlice,
};

use super::checksum::Sum;
use super::network::{IPV6_EXTENSIONS, IpHeader, Network};
use super::virtio_header::{Offloads, PartialChecksum};

const IPV4_LEN: usize = Ipv4Header::MIN_LEN;
const IPV6_LEN: usize = Ipv6Header::LEN;
/// RFC 791, section 3.1: in the seventh byte of the header.
const DONT_FRAGMENT: u8 = 0x40;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct TcpFlags: u8 {
        const FIN = 0x01;
        const PSH = 0x08;
        const ACK = 0x10;
        const ECE = 0x40;
        const CWR = 0x80;
        /// Those that only the last segment of a frame keeps.
        const LAST = Self::FIN.bits() | Self::PSH.bits();
        const _ = !0;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ip {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

/// The fields that number a segment. Those that its protocols lack are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentFields {
    pub id: u16,
    pub sequence: u32,
    pub flags: TcpFlags,
}

impl SegmentFields {
    /// The fields of the next segment, after one with `len` bytes of payload.
    pub fn after(self, len: usize) -> Self {
        let sequence = self.sequence.wrapping_add(low_16(len).into());
        Self { id: self.id.wrapping_add(1), sequence, flags: self.flags - TcpFlags::CWR }
    }
}

/// Its offsets count from the Ethernet header. Its methods take headers of this layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    ip: Ip,
    pub transport: Transport,
    pppoe: bool,
    network_at: usize,
    transport_at: usize,
    /// The length of all headers.
    pub len: usize,
}

impl Layout {
    /// Returns `None` unless `frame` holds all headers of a TCP or UDP packet that is no fragment.
    pub fn of(frame: &[u8]) -> Option<Self> {
        let Network { header, at: network_at, in_pppoe: pppoe } = Network::of(frame)?;
        let (ip, protocol, transport_at) = match header {
            IpHeader::V4(header) if header.is_fragmenting_payload() => return None,
            IpHeader::V4(header) => (Ip::V4, header.protocol(), network_at + header.slice().len()),
            IpHeader::V6(header) => {
                let (mut next, mut at) = (header.next_header(), network_at + IPV6_LEN);
                while IPV6_EXTENSIONS.contains(&next) {
                    let extension = Ipv6RawExtHeaderSlice::from_slice(&frame[at..]).ok()?;
                    (next, at) = (extension.next_header(), at + extension.slice().len());
                }
                (Ip::V6, next, at)
            }
        };
        let rest = &frame[transport_at..];
        let (transport, header) = match protocol {
            IpNumber::TCP => (Transport::Tcp, TcpHeaderSlice::from_slice(rest).ok()?.slice()),
            IpNumber::UDP => (Transport::Udp, UdpHeaderSlice::from_slice(rest).ok()?.slice()),
            _ => return None,
        };
        let len = transport_at + header.len();
        Some(Self { ip, transport, pppoe, network_at, transport_at, len })
    }

    /// The offload that segments such a frame.
    pub fn offload(&self) -> Offloads {
        match (self.transport, self.ip) {
            (Transport::Tcp, Ip::V4) => Offloads::TSO4,
            (Transport::Tcp, Ip::V6) => Offloads::TSO6,
            (Transport::Udp, _) => Offloads::USO,
        }
    }

    /// Whether it is IP over Ethernet, without options or extensions.
    pub fn is_plain(&self) -> bool {
        let ip_len = if self.ip == Ip::V4 { IPV4_LEN } else { IPV6_LEN };
        !self.pppoe && self.transport_at == self.network_at + ip_len
    }

    pub fn has_id(&self) -> bool {
        self.ip == Ip::V4
    }

    /// Whether its IPv4 ID has no meaning (RFC 6864).
    pub fn has_free_id(&self, headers: &[u8]) -> bool {
        self.has_id() && headers[self.network_at + 6] & DONT_FRAGMENT != 0
    }

    /// A hash of the addresses and ports.
    pub fn flow(&self, headers: &[u8]) -> u64 {
        let ports = field(headers, self.transport_at);
        let words = self.addresses(headers).as_chunks().0.iter().chain([&ports]);
        words.fold(0, |hash: u64, word| {
            (hash.rotate_left(32) ^ u64::from(u32::from_le_bytes(*word)))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        })
    }

    fn addresses<'h>(&self, headers: &'h [u8]) -> &'h [u8] {
        &headers[self.network_at..][if self.ip == Ip::V4 { 12..IPV4_LEN } else { 8..IPV6_LEN }]
    }

    /// Where the transport's checksum starts and lies.
    pub fn partial_checksum(&self) -> PartialChecksum {
        let offset = if self.transport == Transport::Tcp { 16 } else { 6 };
        PartialChecksum { start: self.transport_at, offset }
    }

    pub fn checksum(&self, headers: &[u8]) -> [u8; 2] {
        field(headers, self.partial_checksum().at())
    }

    pub fn set_checksum(&self, headers: &mut [u8], value: [u8; 2]) {
        set(headers, self.partial_checksum().at(), value);
    }

    /// The sum of the pseudo-header, without its length.
    pub fn pseudo_header(&self, headers: &[u8]) -> Sum {
        Sum::of(self.addresses(headers)) + Sum::of_number(self.transport as usize)
    }

    /// What the pseudo-header's length adds, for `payload` bytes.
    pub fn pseudo_length(&self, payload: usize) -> Sum {
        Sum::of_number(self.len - self.transport_at + payload)
    }

    pub fn transport_header<'h>(&self, headers: &'h [u8]) -> &'h [u8] {
        &headers[self.transport_at..self.len]
    }

    /// The sum of the transport header's fields that all segments share.
    pub fn shared_sum(&self, headers: &[u8]) -> Sum {
        let header = self.transport_header(headers);
        let ports = Sum::of(&header[..4]);
        match self.transport {
            Transport::Tcp => {
                ports + Sum::of(&header[8..13]) + Sum::of(&header[14..16]) + Sum::of(&header[18..])
            }
            Transport::Udp => ports,
        }
    }

    /// The sum of those that `write_headers` sets.
    pub fn varying_sum(&self, fields: SegmentFields, payload: usize) -> Sum {
        match self.transport {
            Transport::Tcp => {
                Sum::of(&fields.sequence.to_be_bytes()) + Sum::of_number(fields.flags.bits().into())
            }
            Transport::Udp => self.pseudo_length(payload),
        }
    }

    pub fn fields(&self, headers: &[u8]) -> SegmentFields {
        let mut fields = SegmentFields::default();
        if self.ip == Ip::V4 {
            fields.id = u16::from_be_bytes(field(headers, self.network_at + 4));
        }
        if self.transport == Transport::Tcp {
            fields.sequence = u32::from_be_bytes(field(headers, self.transport_at + 4));
            fields.flags = TcpFlags::from_bits_retain(headers[self.transport_at + 13]);
        }
        fields
    }

    /// Turns a copy of `template` into the headers of a segment with `payload` bytes, as Linux
    /// does, all but the transport's checksum.
    pub fn write_headers(
        &self,
        template: &[u8],
        headers: &mut [u8],
        fields: SegmentFields,
        payload: usize,
    ) {
        let (network, transport) = (self.network_at, self.transport_at);
        let length_from = |at: usize| low_16(self.len + payload - at).to_be_bytes();
        headers[..self.len].copy_from_slice(&template[..self.len]);
        if self.pppoe {
            set(headers, network - 4, length_from(network - 2));
        }
        if self.ip == Ip::V4 {
            let (len, id) = (length_from(network), fields.id.to_be_bytes());
            // It adds up the template, since reading back what was just written is slow.
            let old = &template[network..transport];
            let kept = Sum::of(&old[..2]) + Sum::of(&old[6..10]) + Sum::of(&old[12..]);
            set(headers, network + 2, len);
            set(headers, network + 4, id);
            set(headers, network + 10, (kept + Sum::of(&len) + Sum::of(&id)).checksum());
        } else {
            set(headers, network + 4, length_from(network + IPV6_LEN));
        }
        if self.transport == Transport::Tcp {
            set(headers, transport + 4, fields.sequence.to_be_bytes());
            headers[transport + 13] = fields.flags.bits();
        } else {
            set(headers, transport + 4, length_from(transport));
        }
    }
}

fn field<const N: usize>(headers: &[u8], at: usize) -> [u8; N] {
    *headers[at..].first_chunk().expect("within the parsed headers")
}

fn set<const N: usize>(headers: &mut [u8], at: usize, value: [u8; N]) {
    headers[at..at + N].copy_from_slice(&value);
}

/// A length as a header holds it.
fn low_16(len: usize) -> u16 {
    let [low, high, ..] = len.to_le_bytes();
    u16::from_le_bytes([low, high])
}
