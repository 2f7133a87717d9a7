//! Whether an offloaded checksum is where a checksum belongs.
//!
//! The guest chooses the place, and the two bytes are filled in after the host's filter has passed
//! the frame. Put on an ICMPv6 type, they would turn a ping into a router advertisement.

use etherparse::{IpNumber, Ipv6Header};

use super::layout::Layout;
use super::network::{IpHeader, Network};
use super::virtio_header::Header;

/// The last that `packaging/tenant.nft` reads of a payload is a DHCP client's address, which ends
/// here (RFC 2131, section 2). The inner checksum of VXLAN or Geneve lies beyond.
const FILTERED_PAYLOAD: usize = 34;
const TUNNELS: [IpNumber; 3] = [IpNumber::IPV4, IpNumber::IPV6, IpNumber::GRE];

impl Header {
    /// True if it asks for none, for that of TCP or UDP, or for one inside a tunnel. `start` has the
    /// frame's first bytes.
    pub fn has_checksum_in_place(&self, start: &[u8]) -> bool {
        let Some(checksum) = self.partial_checksum() else { return true };
        if let Some(layout) = Layout::of(start) {
            return checksum == layout.partial_checksum()
                || checksum.at() >= layout.len + FILTERED_PAYLOAD;
        }
        Network::of(start).is_some_and(|Network { header, at, .. }| {
            let (protocol, len) = match header {
                IpHeader::V4(header) => (header.protocol(), header.slice().len()),
                IpHeader::V6(header) => (header.next_header(), Ipv6Header::LEN),
            };
            TUNNELS.contains(&protocol) && checksum.at() >= at + len
        })
    }
}
