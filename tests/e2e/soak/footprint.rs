//! What a leak would make grow.

use std::process::Command;

use rig::Backend;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    kib: u64,
    descriptors: usize,
    mappings: usize,
}

impl Footprint {
    /// Once glibc has freed a large block, it keeps others of that size for reuse: 300 KiB for each
    /// pair that has had a fair queue. That would look like a leak, and a fixed threshold prevents it.
    pub fn measurable_backend() -> Command {
        let mut command = Backend::command();
        command.env("MALLOC_MMAP_THRESHOLD_", "65536");
        command
    }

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
