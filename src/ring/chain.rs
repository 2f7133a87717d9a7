//! Turns a descriptor chain (virtio 1.2, 2.7.5) into checked slices of guest memory, for `queue`.
//!
//! Invariant: each descriptor is read once. What the guest writes to it afterwards changes nothing.

use std::collections::VecDeque;
use std::ops::Range;

use virtio_queue::desc::split::Descriptor;
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileSlice,
};

/// The longest chain. With a header and an overflow buffer of ours, that makes `IOV_MAX`.
pub const MAX_DESCRIPTORS: usize = 1022;

/// What the device does with a ring's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Each chain must hold at least the given number of bytes.
    Write(usize),
}

/// What is wrong with a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainError {
    #[error("a chain loops or has more than {MAX_DESCRIPTORS} descriptors")]
    TooLong,
    #[error(
        "a chain leads out of its table, is over 4 GiB, or has a nested or malformed indirect table"
    )]
    Broken,
    #[error("a buffer at {0:#x} is outside shared memory")]
    OutsideMemory(u64),
    #[error("a buffer has the wrong direction")]
    WrongDirection,
    #[error("a buffer at {0:#x} overlaps the ring")]
    OverlapsRing(u64),
    #[error("a buffer of {0} bytes cannot hold a virtio-net header")]
    TooSmall(usize),
}

/// A stretch of a buffer that lies in one memory region.
#[derive(Clone, Copy)]
pub struct GuestSlice<'a> {
    pub address: u64,
    pub bytes: VolatileSlice<'a>,
}

/// A chain that has been taken from the ring and not yet completed.
#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub head: u16,
    pub slices: usize,
    pub len: usize,
    /// A chain with an error has no slices.
    pub error: Option<ChainError>,
}

/// The rules for the chains of one ring.
pub struct Walker<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub access: Access,
    pub ring_size: u16,
    /// The descriptor table, the available ring and the used ring.
    pub areas: [Range<u64>; 3],
}

impl<'a> Walker<'a> {
    /// Appends a chain's memory to `slices`.
    pub fn walk(
        &self,
        head: u16,
        descriptors: impl Iterator<Item = Descriptor>,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Chain {
        let start = slices.len();
        match self.collect(descriptors, slices) {
            Ok(len) => Chain { head, slices: slices.len() - start, len, error: None },
            Err(error) => {
                slices.truncate(start);
                Chain { head, slices: 0, len: 0, error: Some(error) }
            }
        }
    }

    fn collect(
        &self,
        descriptors: impl Iterator<Item = Descriptor>,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<usize, ChainError> {
        let max_slices = slices.len() + MAX_DESCRIPTORS;
        let (mut len, mut count) = (0, 0_usize);
        for descriptor in descriptors {
            count += 1;
            if descriptor.is_write_only() == (self.access == Access::Read) {
                return Err(ChainError::WrongDirection);
            }
            self.resolve(&descriptor, slices)?;
            if slices.len() > max_slices {
                return Err(ChainError::TooLong);
            }
            len += descriptor.len() as usize;
            if !descriptor.has_next() {
                return match self.access {
                    Access::Write(least) if len < least => Err(ChainError::TooSmall(len)),
                    _ => Ok(len),
                };
            }
        }
        // The iterator gives up silently, before the descriptor that ends the chain.
        Err(if count >= self.ring_size.into() { ChainError::TooLong } else { ChainError::Broken })
    }

    fn resolve(
        &self,
        descriptor: &Descriptor,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<(), ChainError> {
        let start = descriptor.addr().0;
        let outside = ChainError::OutsideMemory(start);
        let end = start.checked_add(descriptor.len().into()).ok_or(outside)?;
        if self.areas.iter().any(|area| start.max(area.start) < end.min(area.end)) {
            return Err(ChainError::OverlapsRing(start));
        }
        if start == end {
            // It counts as a slice, so that the limits on slices also bound the work of walking.
            slices.push_back(GuestSlice { address: 0, bytes: VolatileSlice::from(&mut [][..]) });
        }
        let mut address = start;
        while address < end {
            let (region, offset) =
                self.memory.to_region_addr(GuestAddress(address)).ok_or(outside)?;
            let len = (end - address).min(region.len() - offset.0);
            let count = usize::try_from(len).map_err(|_| outside)?;
            let bytes = region.get_slice(offset, count).map_err(|_| outside)?;
            slices.push_back(GuestSlice { address, bytes });
            address += len;
        }
        Ok(())
    }
}
