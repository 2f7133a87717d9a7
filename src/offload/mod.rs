//! Fewer, larger trips through the kernel: merging runs of frames from the guest, and cutting up
//! large ones for it. It is pure logic on private memory.

mod checksum;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod layout;
mod merge;
mod split;

pub use merge::{Frames, Merger, Role, Span};
pub use split::Splitter;

use crate::rx_policy::Gso;
use crate::tap::Offloads;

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
