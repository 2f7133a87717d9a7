//! What a leak would make grow.

use rig::Backend;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    kib: u64,
    descriptors: usize,
    mappings: usize,
}

impl Footprint {
    pub fn of(backend: &Backend) -> Self {
        Self {
            kib: backend.own_memory() >> 10,
            descriptors: backend.descriptors(),
            mappings: backend.mappings(),
        }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            kib: self.kib.max(other.kib),
            descriptors: self.descriptors.max(other.descriptors),
            mappings: self.mappings.max(other.mappings),
        }
    }

    /// The margins are for the allocator, and for a client that is just being served.
    pub fn has_outgrown(self, earlier: Self) -> bool {
        self.kib > earlier.kib + 1024
            || self.descriptors > earlier.descriptors + 4
            || self.mappings > earlier.mappings + 8
    }
}
