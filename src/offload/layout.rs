//! Where the headers of a TCP or UDP frame lie, and the fields in which its segments differ.
//!
//! Merging and splitting share [`Layout::stamp`], so a frame is merged only if cutting would give
//! it back.

use super::checksum::Sum;
use crate::tap::{Offloads, PartialChecksum};

const ETHER_TYPE: usize = 12;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
const PPPOE: u16 = 0x8864;
const PPP_IPV4: u16 = 0x21;
const PPP_IPV6: u16 = 0x57;
/// Hop-by-hop options, routing, and destination options.
const IPV6_EXTENSIONS: [u8; 3] = [0, 43, 60];

const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const TCP_LEN: usize = 20;
const UDP_LEN: usize = 8;
const DONT_FRAGMENT: u8 = 0x40;
/// More fragments, and the fragment's offset.
const FRAGMENT: u16 = 0x3fff;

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
pub struct Marks {
    pub id: u16,
    pub sequence: u32,
    pub flags: TcpFlags,
}

impl Marks {
    /// The marks of the next segment, after one with `len` bytes of payload.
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
        let word = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
        let byte = |at: usize| frame.get(at).copied();
        let mut type_at = ETHER_TYPE;
        while matches!(word(type_at)?, VLAN | SERVICE_VLAN) {
            type_at += 4;
        }
        let pppoe = word(type_at)? == PPPOE;
        let network_at = type_at + if pppoe { 10 } else { 2 };
        let first = byte(network_at)?;
        let (ip, protocol, transport_at) = match (pppoe, word(network_at - 2)?, first) {
            (false, IPV4, 0x45..=0x4f) | (true, PPP_IPV4, 0x45..=0x4f)
                if word(network_at + 6)? & FRAGMENT == 0 =>
            {
                (Ip::V4, byte(network_at + 9)?, network_at + 4 * usize::from(first & 0xf))
            }
            (false, IPV6, 0x60..=0x6f) | (true, PPP_IPV6, 0x60..=0x6f) => {
                let (mut next, mut at) = (byte(network_at + 6)?, network_at + IPV6_LEN);
                while IPV6_EXTENSIONS.contains(&next) {
                    (next, at) = (byte(at)?, at + 8 + 8 * usize::from(byte(at + 1)?));
                }
                (Ip::V6, next, at)
            }
            _ => return None,
        };
        let (transport, len) = match protocol {
            6 => (Transport::Tcp, 4 * usize::from(byte(transport_at + 12)? >> 4)),
            17 => (Transport::Udp, UDP_LEN),
            _ => return None,
        };
        let whole = transport_at + len <= frame.len();
        (whole && (transport == Transport::Udp || len >= TCP_LEN)).then_some(Self {
            ip,
            transport,
            pppoe,
            network_at,
            transport_at,
            len: transport_at + len,
        })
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

    /// Whether its IPv4 ID has no meaning (RFC 6864).
    pub fn has_free_id(&self, headers: &[u8]) -> bool {
        self.ip == Ip::V6 || headers[self.network_at + 6] & DONT_FRAGMENT != 0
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

    /// The sum of those that `stamp` sets.
    pub fn stamped_sum(&self, marks: Marks, payload: usize) -> Sum {
        match self.transport {
            Transport::Tcp => {
                Sum::of(&marks.sequence.to_be_bytes()) + Sum::of_number(marks.flags.bits().into())
            }
            Transport::Udp => self.pseudo_length(payload),
        }
    }

    pub fn marks(&self, headers: &[u8]) -> Marks {
        let mut marks = Marks::default();
        if self.ip == Ip::V4 {
            marks.id = u16::from_be_bytes(field(headers, self.network_at + 4));
        }
        if self.transport == Transport::Tcp {
            marks.sequence = u32::from_be_bytes(field(headers, self.transport_at + 4));
            marks.flags = TcpFlags::from_bits_retain(headers[self.transport_at + 13]);
        }
        marks
    }

    /// Turns a copy of `template` into the headers of a segment with `payload` bytes, as Linux
    /// does, all but the transport's checksum.
    pub fn stamp(&self, template: &[u8], headers: &mut [u8], marks: Marks, payload: usize) {
        let (network, transport) = (self.network_at, self.transport_at);
        let length_from = |at: usize| low_16(self.len + payload - at).to_be_bytes();
        headers[..self.len].copy_from_slice(&template[..self.len]);
        if self.pppoe {
            set(headers, network - 4, length_from(network - 2));
        }
        if self.ip == Ip::V4 {
            let (len, id) = (length_from(network), marks.id.to_be_bytes());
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
            set(headers, transport + 4, marks.sequence.to_be_bytes());
            headers[transport + 13] = marks.flags.bits();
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
