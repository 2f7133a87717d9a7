//! What `--coalesce` covers on this kernel, and which offloads the TAP is given for it.

use crate::packet::Offloads;
use crate::rx_policy::Gso;

/// The kinds of large frames that the backend makes and takes on a guest's behalf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coalescing {
    /// Those that it segments for the guest.
    split: Offloads,
    /// Those that it makes of the guest's frames.
    merged: Offloads,
    /// `on` merges each batch, also with frames that do not come back byte for byte.
    pub(super) is_eager: bool,
}

impl Coalescing {
    pub const OFF: Self =
        Self { split: Offloads::empty(), merged: Offloads::empty(), is_eager: false };

    /// All that a TAP with the `supported` offloads can do.
    pub fn on(supported: Offloads) -> Self {
        Self { is_eager: true, ..Self::auto(supported, supported) }
    }

    /// Within the offloads that a guest may use itself, so that the host meets no other kind of
    /// frame than it must expect. UFO makes fragments, not segments.
    pub fn auto(to_guest: Offloads, from_guest: Offloads) -> Self {
        Self {
            split: to_guest - Offloads::UFO,
            merged: from_guest - Offloads::UFO,
            is_eager: false,
        }
    }

    /// Before Linux 6.9, the socket of a VXLAN or Geneve tunnel takes a merged frame for one
    /// datagram. See `udp_allow_gso`, and `udp_unexpected_gso` in `include/linux/udp.h`.
    pub fn for_kernel(self, major: u8, minor: u8) -> Self {
        if (major, minor) < (6, 9) {
            return Self { merged: self.merged - Offloads::USO, ..self };
        }
        self
    }

    pub fn is_on(self) -> bool {
        !(self.split | self.merged).is_empty()
    }

    pub fn merges(self, offloads: Offloads) -> bool {
        self.merged.contains(offloads)
    }

    /// What the TAP may hand over for a guest that has `accepted` some offloads.
    pub fn tap_offloads(self, accepted: Offloads, gso: Gso) -> Offloads {
        match gso {
            Gso::All => accepted | self.split,
            Gso::Accepted => accepted | (self.split & Offloads::CSUM),
            Gso::None => (accepted | self.split) & Offloads::CSUM,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn udp_is_not_merged_where_a_tunnel_would_mistake_it() {
        let merges = |(major, minor), offload| {
            Coalescing::on(Offloads::all()).for_kernel(major, minor).merges(offload)
        };
        let kernels = [(5, 15), (6, 8), (6, 9), (7, 0)];
        assert_eq!(kernels.map(|kernel| merges(kernel, Offloads::USO)), [false, false, true, true]);
        assert_eq!(kernels.map(|kernel| merges(kernel, Offloads::TSO4)), [true; 4]);
    }
}
