//! The virtio-net header in front of each frame, and the offloads that it can ask for.

use virtio_bindings::virtio_net::{
    VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_ECN, VIRTIO_NET_HDR_GSO_NONE,
    VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6, VIRTIO_NET_HDR_GSO_UDP,
    VIRTIO_NET_HDR_GSO_UDP_L4,
};

/// The TAP always uses the 12-byte header, so frames that wait survive a change of driver.
pub const HEADER_LEN: usize = 12;
/// An Ethernet header.
pub const MIN_FRAME: usize = 14;
/// 64 KiB of IP behind an Ethernet header and a VLAN tag.
pub const MAX_FRAME: usize = 65_536 + 18;

bitflags::bitflags! {
    /// What the reader of a TAP can take: the kernel's `TUN_F_*`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Offloads: u32 {
        const CSUM = libc::TUN_F_CSUM;
        const TSO4 = libc::TUN_F_TSO4;
        const TSO6 = libc::TUN_F_TSO6;
        const ECN = libc::TUN_F_TSO_ECN;
        const UFO = libc::TUN_F_UFO;
        const USO = libc::TUN_F_USO4 | libc::TUN_F_USO6;
    }
}

/// A `virtio_net_hdr_v1`.
#[derive(Clone, Copy, Debug)]
pub struct Header(pub [u8; HEADER_LEN]);

impl Header {
    /// Whether the frame is to be cut into segments.
    pub fn is_segmented(&self) -> bool {
        u32::from(self.0[1]) & !VIRTIO_NET_HDR_GSO_ECN != VIRTIO_NET_HDR_GSO_NONE
    }

    /// Whether a guest that accepted `offloads` can take the frame.
    pub fn suits(&self, offloads: Offloads) -> bool {
        let (flags, gso_type) = (u32::from(self.0[0]), u32::from(self.0[1]));
        let mut needs = match gso_type & !VIRTIO_NET_HDR_GSO_ECN {
            VIRTIO_NET_HDR_GSO_NONE => Offloads::empty(),
            VIRTIO_NET_HDR_GSO_TCPV4 => Offloads::TSO4,
            VIRTIO_NET_HDR_GSO_TCPV6 => Offloads::TSO6,
            VIRTIO_NET_HDR_GSO_UDP => Offloads::UFO,
            VIRTIO_NET_HDR_GSO_UDP_L4 => Offloads::USO,
            _ => return false,
        };
        needs.set(Offloads::ECN, gso_type & VIRTIO_NET_HDR_GSO_ECN != 0);
        needs.set(Offloads::CSUM, flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0);
        offloads.contains(needs)
    }

    pub fn clear_flags(&mut self) {
        self.0[0] = 0;
    }

    pub fn set_num_buffers(&mut self, count: u16) {
        self.0[10..].copy_from_slice(&count.to_le_bytes());
    }
}
