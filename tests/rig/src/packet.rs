//! TCP and UDP packets of every shape, with their virtio-net header.

use crate::frame::{GUEST_MAC, HOST_MAC, PORT, checksum};

/// TCP's flags.
#[allow(missing_docs)]
pub mod tcp {
    pub const FIN: u8 = 0x01;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const ECE: u8 = 0x40;
    pub const CWR: u8 = 0x80;
}

/// What stands in the checksum field of TCP or UDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checksum {
    /// The pseudo-header's sum, with a header that asks for the rest.
    #[default]
    Partial,
    /// The right one.
    Complete,
    /// Zero, which to UDP means none.
    Absent,
}

/// The default is an empty UDP datagram over IPv4, from the host to the guest.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Packet {
    /// Its addresses are the other way round.
    pub from_guest: bool,
    pub vlans: usize,
    pub pppoe: bool,
    pub ipv6: bool,
    /// Eight bytes of IPv4 options, or of IPv6 destination options.
    pub ip_options: bool,
    pub id: u16,
    pub may_fragment: bool,
    pub tcp: bool,
    /// Its source port.
    pub flow: u16,
    pub sequence: u32,
    /// TCP's flags besides ACK.
    pub flags: u8,
    /// A multiple of four bytes.
    pub tcp_options: Vec<u8>,
    pub checksum: Checksum,
    /// The payload of each segment, if it is to be segmented.
    pub segment: Option<u16>,
    pub payload: Vec<u8>,
}

fn word(value: usize) -> [u8; 2] {
    u16::try_from(value).unwrap().to_be_bytes()
}

impl Packet {
    /// Where TCP's sequence number is, over plain IPv4.
    pub const SEQUENCE_AT: usize = 38;

    /// The first ten bytes of its virtio-net header, and its frame.
    pub fn build(&self) -> ([u8; 10], Vec<u8>) {
        let transport = self.transport();
        let ip = self.ip(transport.len());
        let lower = [self.link(ip.len() + transport.len()), ip].concat();
        let headers = lower.len() + transport.len() - self.payload.len();
        let gso_type = match self.segment {
            None => 0,
            Some(_) if self.tcp => (if self.ipv6 { 4 } else { 1 }) | self.flags & tcp::CWR,
            Some(_) => 5,
        };
        let partial = self.checksum == Checksum::Partial;
        let place = if partial { [lower.len(), self.checksum_at()] } else { [0; 2] };
        let words = [headers, self.segment.unwrap_or(0).into(), place[0], place[1]];
        let words = words.map(|value| u16::try_from(value).unwrap().to_le_bytes());
        let header = [&[partial.into(), gso_type], words.as_flattened()].concat();
        (header.try_into().unwrap(), [lower, transport].concat())
    }

    /// Both in one, as [`Wire::with_offloads`](crate::Wire::with_offloads) takes them.
    pub fn with_header(&self) -> Vec<u8> {
        let (header, frame) = self.build();
        [&header[..], &frame].concat()
    }

    fn in_order<T>(&self, host: T, guest: T) -> [T; 2] {
        if self.from_guest { [guest, host] } else { [host, guest] }
    }

    fn link(&self, ip_len: usize) -> Vec<u8> {
        let [source, destination] = self.in_order(HOST_MAC, GUEST_MAC);
        let kind = match (self.pppoe, self.ipv6) {
            (false, false) => vec![8, 0],
            (false, true) => vec![0x86, 0xdd],
            (true, ipv6) => {
                let protocol = [0, if ipv6 { 0x57 } else { 0x21 }];
                [[0x88, 0x64], [0x11, 0], [0, 1], word(ip_len + 2), protocol].concat()
            }
        };
        [&destination[..], &source, &[0x81, 0, 0, 7].repeat(self.vlans), &kind].concat()
    }

    fn addresses(&self) -> Vec<u8> {
        let network: &[u8] = if self.ipv6 {
            &[0x20, 1, 0xd, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
        } else {
            &[192, 0, 2]
        };
        self.in_order(1, 2).map(|last| [network, &[last]].concat()).concat()
    }

    fn protocol(&self) -> u8 {
        if self.tcp { 6 } else { 17 }
    }

    fn ip(&self, transport_len: usize) -> Vec<u8> {
        let (protocol, extra) = (self.protocol(), if self.ip_options { 8 } else { 0 });
        if self.ipv6 {
            let next = [if self.ip_options { 60 } else { protocol }, 64];
            let start = [[0x60, 0], [0, 0], word(extra + transport_len), next].concat();
            return [&start[..], &self.addresses(), &[protocol, 0, 1, 4, 0, 0, 0, 0][..extra]]
                .concat();
        }
        let start = [
            [if self.ip_options { 0x47 } else { 0x45 }, 0],
            word(20 + extra + transport_len),
            self.id.to_be_bytes(),
            [if self.may_fragment { 0 } else { 0x40 }, 0],
            [64, protocol],
            [0, 0],
        ];
        let mut ip = [start.concat(), self.addresses(), vec![1; extra]].concat();
        let sum = checksum(&ip);
        ip[10..12].copy_from_slice(&sum.to_be_bytes());
        ip
    }

    fn checksum_at(&self) -> usize {
        if self.tcp { 16 } else { 6 }
    }

    fn transport(&self) -> Vec<u8> {
        let rest = if self.tcp {
            let words = word(5 + self.tcp_options.len() / 4)[1];
            let fixed = [0, 0, 0, 1, words << 4, tcp::ACK | self.flags, 0xff, 0xff, 0, 0, 0, 0];
            [&self.sequence.to_be_bytes()[..], &fixed, &self.tcp_options].concat()
        } else {
            [word(8 + self.payload.len()), [0; 2]].concat()
        };
        let ports = [self.flow, PORT].map(u16::to_be_bytes).concat();
        let mut bytes = [&ports[..], &rest, &self.payload].concat();
        let pseudo = [&self.addresses()[..], &[0, self.protocol()], &word(bytes.len())].concat();
        let field = match self.checksum {
            Checksum::Partial => !checksum(&pseudo),
            Checksum::Complete => match checksum(&[&pseudo[..], &bytes].concat()) {
                0 => 0xffff,
                sum => sum,
            },
            Checksum::Absent => 0,
        };
        bytes[self.checksum_at()..][..2].copy_from_slice(&field.to_be_bytes());
        bytes
    }
}
