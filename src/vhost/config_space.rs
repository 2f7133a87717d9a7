//! The device's configuration space (virtio 1.2, 5.1.4), for the front ends that ask the backend
//! for it with GET_CONFIG.

use std::ops::Range;

use virtio_bindings::virtio_net::VIRTIO_NET_S_LINK_UP;

use crate::tap::LinkState;

/// Virtio 1.2, 5.1.4: where `mtu` is in `struct virtio_net_config`.
const MTU_FIELD: Range<usize> = 10..12;

pub struct ConfigSpace {
    pub mac: [u8; 6],
    pairs: u16,
    link: LinkState,
    /// The MTU that the driver has been told, which must not change under it.
    pub mtu: u16,
    /// A front end that has never read it has given the driver an MTU of its own, or none.
    pub mtu_was_read: bool,
}

impl ConfigSpace {
    pub fn new(mac: [u8; 6], pairs: u16, link: LinkState) -> Self {
        Self { mac, pairs, link, mtu: link.mtu, mtu_was_read: false }
    }

    /// The MTU that the front end has last read, if it has.
    pub fn mtu_given(&self) -> Option<u16> {
        self.mtu_was_read.then_some(self.mtu)
    }

    /// Fields of features that are not offered read as zero.
    pub fn read(&mut self, offset: usize, len: usize, driver_runs: bool) -> Vec<u8> {
        let has_mtu = offset < MTU_FIELD.end && MTU_FIELD.start < offset.saturating_add(len);
        if has_mtu && !(driver_runs && self.mtu_was_read) {
            (self.mtu, self.mtu_was_read) = (self.link.mtu, true);
        }
        let status = u16::from(self.link.up) * u16::try_from(VIRTIO_NET_S_LINK_UP).unwrap_or(0);
        let words = [status, self.pairs, self.mtu].map(u16::to_le_bytes);
        let fields = self.mac.iter().chain(words.as_flattened());
        fields.copied().chain(std::iter::repeat(0)).skip(offset).take(len).collect()
    }

    /// Only the address can be written, as a legacy driver does.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.mac.iter_mut().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from);
    }

    /// Returns whether the driver has to be told.
    pub fn set_link(&mut self, link: LinkState) -> bool {
        std::mem::replace(&mut self.link, link).up != link.up
    }
}
