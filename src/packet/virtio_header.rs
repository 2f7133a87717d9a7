//! The virtio-net header in front of each frame (virtio 1.2, 5.1.6), and the offloads that it can
//! ask for. The TAP uses the same header, with `IFF_VNET_HDR`.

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

/// A checksum that is yet to be completed. Its field holds the sum of the pseudo-header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialChecksum {
    /// Where the bytes that it covers start in the frame, and where the field is from there.
    pub start: usize,
    pub offset: usize,
}

impl PartialChecksum {
    pub fn at(self) -> usize {
        self.start + self.offset
    }
}

/// How a frame is to be segmented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segmentation {
    pub offload: Offloads,
    /// The payload of a segment, which is not zero.
    pub size: usize,
}

const SEGMENTATIONS: [(u32, Offloads); 4] = [
    (VIRTIO_NET_HDR_GSO_TCPV4, Offloads::TSO4),
    (VIRTIO_NET_HDR_GSO_TCPV6, Offloads::TSO6),
    (VIRTIO_NET_HDR_GSO_UDP, Offloads::UFO),
    (VIRTIO_NET_HDR_GSO_UDP_L4, Offloads::USO),
];

/// Where its fields are.
const FLAGS: usize = 0;
pub const GSO_TYPE: usize = 1;
const HDR_LEN: usize = 2;
const GSO_SIZE: usize = 4;
const CSUM_START: usize = 6;
const CSUM_OFFSET: usize = 8;
const NUM_BUFFERS: usize = 10;

/// A `virtio_net_hdr_v1`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header(pub [u8; HEADER_LEN]);

impl Header {
    /// The one in front of `frame`, or a blank one if that is too short.
    pub fn of(frame: &[u8]) -> Self {
        Self(frame.first_chunk().copied().unwrap_or_default())
    }

    pub fn for_checksum(PartialChecksum { start, offset }: PartialChecksum) -> Self {
        let mut header = Self::default().with(CSUM_START, start).with(CSUM_OFFSET, offset);
        header.0[FLAGS] = VIRTIO_NET_HDR_F_NEEDS_CSUM.to_le_bytes()[0];
        header
    }

    /// Also asks for segments, each with a copy of the first `headers` bytes.
    pub fn with_segmentation(mut self, segmentation: Segmentation, headers: usize) -> Self {
        let kind = SEGMENTATIONS.iter().find(|(_, offload)| *offload == segmentation.offload);
        self.0[GSO_TYPE] = kind.map_or(0, |(gso_type, _)| gso_type.to_le_bytes()[0]);
        self.with(HDR_LEN, headers).with(GSO_SIZE, segmentation.size)
    }

    fn with(mut self, field: usize, value: usize) -> Self {
        self.0[field..field + 2].copy_from_slice(&value.to_le_bytes()[..2]);
        self
    }

    fn get(&self, field: usize) -> usize {
        u16::from_le_bytes([self.0[field], self.0[field + 1]]).into()
    }

    fn gso_type(&self) -> u32 {
        u32::from(self.0[GSO_TYPE]) & !VIRTIO_NET_HDR_GSO_ECN
    }

    fn gso_offload(&self) -> Option<Offloads> {
        let kind = SEGMENTATIONS.iter().find(|(gso_type, _)| *gso_type == self.gso_type());
        kind.map(|(_, offload)| *offload)
    }

    /// Whether the frame is to be segmented.
    pub fn is_segmented(&self) -> bool {
        self.gso_type() != VIRTIO_NET_HDR_GSO_NONE
    }

    pub fn segmentation(&self) -> Option<Segmentation> {
        let size = self.get(GSO_SIZE);
        Some(Segmentation { offload: self.gso_offload()?, size }).filter(|_| size > 0)
    }

    pub fn partial_checksum(&self) -> Option<PartialChecksum> {
        let partial =
            PartialChecksum { start: self.get(CSUM_START), offset: self.get(CSUM_OFFSET) };
        (u32::from(self.0[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0).then_some(partial)
    }

    /// Whether it asks for just this checksum, or for nothing at all.
    pub fn asks_only_for(&self, checksum: Option<PartialChecksum>) -> bool {
        let flags = checksum.map_or(0, |_| VIRTIO_NET_HDR_F_NEEDS_CSUM);
        [self.0[FLAGS], self.0[GSO_TYPE]].map(u32::from) == [flags, VIRTIO_NET_HDR_GSO_NONE]
            && self.partial_checksum() == checksum
    }

    /// Whether a guest that accepted `offloads` can take the frame.
    #[inline]
    pub fn suits(&self, offloads: Offloads) -> bool {
        let needs = if self.is_segmented() { self.gso_offload() } else { Some(Offloads::empty()) };
        let Some(mut needs) = needs else { return false };
        needs.set(Offloads::ECN, u32::from(self.0[GSO_TYPE]) & VIRTIO_NET_HDR_GSO_ECN != 0);
        needs.set(Offloads::CSUM, self.partial_checksum().is_some());
        offloads.contains(needs)
    }

    /// Whether it suits such a guest, and is a single frame on a wire too.
    #[inline]
    pub fn is_whole_for(&self, offloads: Offloads) -> bool {
        u32::from(self.0[GSO_TYPE]) == VIRTIO_NET_HDR_GSO_NONE
            && (offloads.contains(Offloads::CSUM) || self.partial_checksum().is_none())
    }

    /// Makes the TAP's header one for such a guest, and a frame in so many `buffers` (5.1.6.4.1).
    #[inline]
    pub fn adapt(&mut self, offloads: Offloads, buffers: u16) {
        if !offloads.contains(Offloads::CSUM) {
            self.0[FLAGS] = 0;
        }
        *self = self.with(NUM_BUFFERS, buffers.into());
    }
}
