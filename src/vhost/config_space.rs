//! The device's configuration space, for the front ends that ask the backend for it.

use std::fs::File;
use std::io::Write;

use vhost::vhost_user::message::BackendReq;
use virtio_bindings::virtio_net::VIRTIO_NET_S_LINK_UP;

use super::message::VERSION;
use crate::tap::LinkState;

pub struct ConfigSpace {
    pub mac: [u8; 6],
    pairs: u16,
    link: LinkState,
    /// The MTU that the driver has been told, which must not change under it.
    pub mtu: u16,
    /// Where the front end takes the backend's requests.
    pub channel: Option<File>,
}

impl ConfigSpace {
    pub fn new(mac: [u8; 6], pairs: u16, link: LinkState) -> Self {
        Self { mac, pairs, link, mtu: link.mtu, channel: None }
    }

    /// Fields of features that are not offered read as zero.
    pub fn read(&mut self, offset: usize, len: usize, driver_runs: bool) -> Vec<u8> {
        if !driver_runs {
            self.mtu = self.link.mtu;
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
    pub fn follow(&mut self, link: LinkState) -> bool {
        std::mem::replace(&mut self.link, link).up != link.up
    }

    /// Has the front end tell the driver to read the space again. No answer is asked for.
    pub fn announce_change(&self) {
        let request = [BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, 0].map(u32::to_ne_bytes);
        if let Some(mut channel) = self.channel.as_ref() {
            // A channel that is full holds the same request already.
            let _ = channel.write(request.as_flattened());
        }
    }
}
