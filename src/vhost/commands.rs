//! What a driver sets on the control ring (virtio 1.2, 5.1.6.5), where the front end leaves that
//! ring to the backend.

use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK, VIRTIO_NET_CTRL_GUEST_OFFLOADS,
    VIRTIO_NET_CTRL_GUEST_OFFLOADS_SET, VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET,
};

use super::features::Features;

/// The default is that of a new driver, which uses one pair (virtio 1.2, 5.1.6.5.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverSettings {
    /// The pairs that may get frames.
    pub pairs: usize,
    /// The receive offloads that it has accepted, and then turned off.
    pub suspended: Features,
}

impl Default for DriverSettings {
    fn default() -> Self {
        Self { pairs: 1, suspended: Features::empty() }
    }
}

impl DriverSettings {
    /// The settings after `command`, or `None` if a driver with `features` may not give it.
    pub fn after(self, command: &[u8], features: Features, max_pairs: usize) -> Option<Self> {
        let ([class, number], data) = command.split_first_chunk()?;
        let (needed, settings) = match ((*class).into(), (*number).into()) {
            (VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET) => {
                let pairs = u16::from_le_bytes(data.try_into().ok()?).into();
                (Features::MQ, (1..=max_pairs).contains(&pairs).then_some(Self { pairs, ..self })?)
            }
            (VIRTIO_NET_CTRL_GUEST_OFFLOADS, VIRTIO_NET_CTRL_GUEST_OFFLOADS_SET) => {
                let wanted = Features::from_bits(u64::from_le_bytes(data.try_into().ok()?))?;
                let suspended = features.receive_offloads() - wanted;
                let allowed = features.receive_offloads().contains(wanted);
                (Features::CTRL_GUEST_OFFLOADS, allowed.then_some(Self { suspended, ..self })?)
            }
            (VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK) => {
                (Features::GUEST_ANNOUNCE, self)
            }
            _ => return None,
        };
        features.contains(needed).then_some(settings)
    }
}
