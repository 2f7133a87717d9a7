//! What `--coalesce` covers on this kernel, and which offloads the TAP is given for it.

use crate::packet::Offloads;
use crate::rx_policy::Gso;

/// The kinds of large frames that the backend makes and takes on a guest's behalf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coalescing(Offloads);

impl Coalescing {
    pub const OFF: Self = Self(Offloads::empty());

    /// All that a TAP with the `supported` offloads can do. UFO makes fragments, not segments.
    pub fn on(supported: Offloads) -> Self {
        Self(supported - Offloads::UFO)
    }

    pub fn is_on(self) -> bool {
        self != Self::OFF
    }

    pub fn covers(self, offloads: Offloads) -> bool {
        self.0.contains(offloads)
    }

    /// What the TAP may hand over for a guest that has `accepted` some offloads.
    pub fn tap_offloads(self, accepted: Offloads, gso: Gso) -> Offloads {
        match gso {
            Gso::All => accepted | self.0,
            Gso::Accepted => accepted | (self.0 & Offloads::CSUM),
            Gso::None => (accepted | self.0) & Offloads::CSUM,
        }
    }
}
