//! Which offloads a frame may ask for (virtio 1.2, 5.1.6.2).
//!
//! The kernel carries them out after the guard has passed the frame. The guest chooses where a
//! checksum goes: put on an ICMPv6 type, it would turn a ping into a router advertisement.

use etherparse::IpNumber;

use super::types::{Bytes, Refusal, refuse};
use crate::packet::{Header, Offloads, PartialChecksum, Segmentation};
use crate::stats::DropReason;

type Checked = Result<(), Refusal>;

/// Where the checksum is in each header (RFC 9293, section 3.1; RFC 768).
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;
/// The inner checksum of VXLAN or Geneve lies beyond this many bytes of a datagram: the UDP header,
/// the tunnel's, and an IPv4 header and a UDP header up to its checksum.
const UDP_TUNNEL: usize = 8 + 8 + 20 + UDP_CHECKSUM;

/// For a frame that the guard reads whole.
pub(super) fn none(header: Header) -> Checked {
    if header.is_segmented() || header.partial_checksum().is_some() {
        return refuse(DropReason::Offload);
    }
    Ok(())
}

/// For a frame of which the guard reads only the first `len` bytes.
pub(super) fn spare(header: Header, len: usize) -> Checked {
    match header.partial_checksum() {
        Some(checksum) if checksum.start < len => refuse(DropReason::Offload),
        _ => Ok(()),
    }
}

/// For the `payload` of an IP packet that is no fragment. `tso` is that of its version of IP.
#[inline(always)]
pub(super) fn of_payload(
    header: Header,
    protocol: IpNumber,
    payload: Bytes<'_>,
    tso: Offloads,
) -> Checked {
    let checksum = header.partial_checksum();
    if checksum.is_none() && !header.is_segmented() {
        return Ok(());
    }
    let (offset, segmentations) = match protocol {
        IpNumber::TCP => (TCP_CHECKSUM, tso),
        IpNumber::UDP => (UDP_CHECKSUM, Offloads::UFO | Offloads::USO),
        IpNumber::IPV4 | IpNumber::IPV6 | IpNumber::GRE if !header.is_segmented() => {
            return spare(header, payload.at);
        }
        _ => return refuse(DropReason::Offload),
    };
    let is_own = checksum.is_none_or(|it| it == PartialChecksum { start: payload.at, offset });
    let allowed = if header.is_segmented() {
        // UFO makes fragments, and the first must hold the ports.
        let hides_ports = |it: Segmentation| it.offload == Offloads::UFO && it.size < 8;
        let is_allowed = |it: Segmentation| segmentations.contains(it.offload) && !hides_ports(it);
        is_own && header.segmentation().is_some_and(is_allowed)
    } else {
        let is_inner = |it: PartialChecksum| it.at() >= payload.at + UDP_TUNNEL;
        is_own || (protocol == IpNumber::UDP && checksum.is_some_and(is_inner))
    };
    if allowed { Ok(()) } else { refuse(DropReason::Offload) }
}

/// For a datagram that the guard reads whole. Each segment would be a datagram of its own.
pub(super) fn of_whole_datagram(header: Header, datagram: Bytes<'_>) -> Checked {
    let own = PartialChecksum { start: datagram.at, offset: UDP_CHECKSUM };
    if header.is_segmented() || header.partial_checksum().is_some_and(|checksum| checksum != own) {
        return refuse(DropReason::Offload);
    }
    Ok(())
}
