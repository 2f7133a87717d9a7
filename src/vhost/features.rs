//! The features that are offered (virtio 1.2, 5.1.3 and 6, and 1.3 for guest USO; vhost-user, "Protocol features"), and
//! what accepting them means.

use vhost::vhost_user::{VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures};
use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_ANY_LAYOUT, VIRTIO_F_IN_ORDER, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::packet::{HEADER_LEN, Offloads};
use crate::worker::Format;

pub const PROTOCOL: Protocol = Protocol::MQ
    .union(Protocol::LOG_SHMFD)
    .union(Protocol::RARP)
    .union(Protocol::REPLY_ACK)
    .union(Protocol::MTU)
    .union(Protocol::BACKEND_REQ)
    .union(Protocol::PAGEFAULT)
    .union(Protocol::CONFIG)
    .union(Protocol::CONFIGURE_MEM_SLOTS);

/// A ring's index has eight bits in some messages.
pub const MAX_PAIRS: u16 = 128;

/// "IOMMU support": misses need the first, and invalidations the second.
pub const IOMMU_NEEDS: Protocol = Protocol::BACKEND_REQ.union(Protocol::REPLY_ACK);

/// Virtio 1.2, 5.1.6.1: a legacy driver without mergeable buffers has no `num_buffers`.
const LEGACY_HEADER_LEN: usize = 10;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u64 {
        const CSUM = 1 << VIRTIO_NET_F_CSUM;
        const GUEST_CSUM = 1 << VIRTIO_NET_F_GUEST_CSUM;
        const CTRL_GUEST_OFFLOADS = 1 << VIRTIO_NET_F_CTRL_GUEST_OFFLOADS;
        const MTU = 1 << VIRTIO_NET_F_MTU;
        const MAC = 1 << VIRTIO_NET_F_MAC;
        const GUEST_TSO4 = 1 << VIRTIO_NET_F_GUEST_TSO4;
        const GUEST_TSO6 = 1 << VIRTIO_NET_F_GUEST_TSO6;
        const GUEST_ECN = 1 << VIRTIO_NET_F_GUEST_ECN;
        const GUEST_UFO = 1 << VIRTIO_NET_F_GUEST_UFO;
        const HOST_TSO4 = 1 << VIRTIO_NET_F_HOST_TSO4;
        const HOST_TSO6 = 1 << VIRTIO_NET_F_HOST_TSO6;
        const HOST_ECN = 1 << VIRTIO_NET_F_HOST_ECN;
        const HOST_UFO = 1 << VIRTIO_NET_F_HOST_UFO;
        const MRG_RXBUF = 1 << VIRTIO_NET_F_MRG_RXBUF;
        const STATUS = 1 << VIRTIO_NET_F_STATUS;
        const CTRL_VQ = 1 << VIRTIO_NET_F_CTRL_VQ;
        const GUEST_ANNOUNCE = 1 << VIRTIO_NET_F_GUEST_ANNOUNCE;
        const MQ = 1 << VIRTIO_NET_F_MQ;
        const LOG_ALL = VhostUserVirtioFeatures::LOG_ALL.bits();
        const ANY_LAYOUT = 1 << VIRTIO_F_ANY_LAYOUT;
        const INDIRECT_DESC = 1 << VIRTIO_RING_F_INDIRECT_DESC;
        const EVENT_IDX = 1 << VIRTIO_RING_F_EVENT_IDX;
        const PROTOCOL_FEATURES = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        const VERSION_1 = 1 << VIRTIO_F_VERSION_1;
        const ACCESS_PLATFORM = 1 << VIRTIO_F_ACCESS_PLATFORM;
        const IN_ORDER = 1 << VIRTIO_F_IN_ORDER;
        const GUEST_USO4 = 1 << VIRTIO_NET_F_GUEST_USO4;
        const GUEST_USO6 = 1 << VIRTIO_NET_F_GUEST_USO6;
        const HOST_USO = 1 << VIRTIO_NET_F_HOST_USO;
    }
}

/// Each offload of the TAP, with its features for receiving and for sending.
const OFFLOADS: [(Offloads, Features, Features); 6] = [
    (Offloads::CSUM, Features::GUEST_CSUM, Features::CSUM),
    (Offloads::TSO4, Features::GUEST_TSO4, Features::HOST_TSO4),
    (Offloads::TSO6, Features::GUEST_TSO6, Features::HOST_TSO6),
    (Offloads::ECN, Features::GUEST_ECN, Features::HOST_ECN),
    (Offloads::UFO, Features::GUEST_UFO, Features::HOST_UFO),
    (Offloads::USO, Features::GUEST_USO4.union(Features::GUEST_USO6), Features::HOST_USO),
];

/// The offloads for each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffloadSet {
    pub to_guest: Offloads,
    pub from_guest: Offloads,
}

impl OffloadSet {
    pub fn both(offloads: Offloads) -> Self {
        Self { to_guest: offloads, from_guest: offloads }
    }
}

/// The card that each front end is offered.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub pairs: u16,
    pub offloads: OffloadSet,
    pub mac: Option<[u8; 6]>,
    /// The memory regions that QEMU may have.
    pub qemu_regions: u16,
}

impl Card {
    pub fn features(&self) -> Features {
        let mut features = Features::all();
        features.set(Features::MAC, self.mac.is_some());
        for (offload, guest, host) in OFFLOADS {
            features.set(guest, self.offloads.to_guest.contains(offload));
            features.set(host, self.offloads.from_guest.contains(offload));
        }
        features
    }
}

impl Features {
    /// Those for which a driver reads the configuration space (virtio 1.2, 5.1.4).
    pub const WITH_CONFIG: Self =
        Self::MAC.union(Self::STATUS).union(Self::MQ).union(Self::MTU).union(Self::GUEST_ANNOUNCE);

    /// Those that say what the guest can receive.
    pub fn receive_offloads(self) -> Self {
        self & OFFLOADS.iter().map(|(_, guest, _)| *guest).collect()
    }

    /// What the guest can receive. An offload counts only with those that it requires (virtio 1.2,
    /// 5.1.3.1).
    pub fn offloads(self) -> Offloads {
        let accepted =
            OFFLOADS.iter().filter(|(_, guest, _)| self.contains(*guest | Self::GUEST_CSUM));
        let offloads: Offloads = accepted.map(|(offload, ..)| *offload).collect();
        if offloads.intersects(Offloads::TSO4 | Offloads::TSO6) {
            offloads
        } else {
            offloads - Offloads::ECN
        }
    }

    pub fn format(self, mtu: Option<u16>) -> Format {
        let modern = self.intersects(Self::VERSION_1 | Self::MRG_RXBUF);
        Format {
            header_len: if modern { HEADER_LEN } else { LEGACY_HEADER_LEN },
            mergeable: self.contains(Self::MRG_RXBUF),
            offloads: self.offloads(),
            mtu: mtu.filter(|_| self.contains(Self::MTU)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offload_that_the_kernel_lacks_is_not_offered() {
        let offloads = OffloadSet::both(Offloads::all() - Offloads::USO);
        let card = Card { pairs: 1, offloads, mac: Some([2; 6]), qemu_regions: 8 };
        let missing = Features::all() - card.features();
        assert_eq!(missing, Features::GUEST_USO4 | Features::GUEST_USO6 | Features::HOST_USO);
    }

    #[test]
    fn an_offload_needs_those_that_it_depends_on() {
        assert_eq!(Features::GUEST_TSO4.offloads(), Offloads::empty());
        let partial = Features::GUEST_CSUM | Features::GUEST_ECN | Features::GUEST_USO4;
        assert_eq!(partial.offloads(), Offloads::CSUM);
        assert_eq!(Features::all().offloads(), Offloads::all());
    }
}
