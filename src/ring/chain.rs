//! Turns a descriptor chain (virtio 1.2, 2.7.5) into checked slices of guest memory, for `queue`.
//!
//! Invariant: a descriptor is checked and used from one copy. What the guest writes to it afterwards
//! changes nothing.

use std::collections::VecDeque;

use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, VolatileArrayRef, VolatileSlice};

use super::address_space::{AddressSpace, GuestSlice};
use super::layout::{Areas, RawDescriptor, descriptor};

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

/// A chain that has been taken from the ring and not yet completed.
#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub head: u16,
    pub slices: usize,
    pub len: usize,
    /// A chain with an error has no slices.
    pub error: Option<ChainError>,
}

/// A chain of one descriptor, in one piece of memory. Linux makes no other for a small frame.
#[derive(Clone, Copy)]
pub struct Single<'a> {
    pub head: u16,
    pub bytes: VolatileSlice<'a>,
}

/// An indirect descriptor table (virtio 1.2, 2.7.5.3).
#[derive(Clone, Copy)]
struct IndirectTable {
    address: u64,
    entries: u16,
}

impl IndirectTable {
    fn of(descriptor: &Descriptor) -> Option<Self> {
        let (address, len) = (descriptor.addr().0, descriptor.len() as usize);
        let entries = (len / size_of::<Descriptor>()).try_into().ok()?;
        len.is_multiple_of(size_of::<Descriptor>()).then_some(Self { address, entries })
    }

    fn get(self, index: u16, space: &mut AddressSpace<'_>) -> Option<Descriptor> {
        let (mut descriptor, offset) =
            (Descriptor::default(), usize::from(index) * size_of::<Descriptor>());
        let address = self.address.checked_add(offset as u64).filter(|_| index < self.entries)?;
        space.read(address, descriptor.as_mut_slice()).map(|()| descriptor)
    }
}

/// The rules for the chains of one ring.
pub struct Walker<'a> {
    pub space: AddressSpace<'a>,
    pub access: Access,
    pub table: VolatileArrayRef<'a, RawDescriptor>,
    pub areas: Areas,
}

impl<'a> Walker<'a> {
    /// Appends a chain's memory to `slices`. Returns `None` if `head` is beyond the table.
    #[inline]
    pub fn walk(&mut self, head: u16, slices: &mut VecDeque<GuestSlice<'a>>) -> Option<Chain> {
        let first = self.descriptor(head)?;
        if let Some(slice) = self.whole_chain(&first) {
            slices.push_back(slice);
            return Some(Chain { head, slices: 1, len: slice.bytes.len(), error: None });
        }
        let start = slices.len();
        Some(match self.collect(first, slices) {
            Ok(len) => Chain { head, slices: slices.len() - start, len, error: None },
            Err(error) => {
                slices.truncate(start);
                Chain { head, slices: 0, len: 0, error: Some(error) }
            }
        })
    }

    /// The chain at `head`, if it is a good one with a single descriptor.
    #[inline]
    pub fn single(&mut self, head: u16) -> Option<Single<'a>> {
        Some(Single { head, bytes: self.whole_chain(&self.descriptor(head)?)?.bytes })
    }

    #[inline]
    fn descriptor(&self, index: u16) -> Option<Descriptor> {
        (usize::from(index) < self.table.len()).then(|| descriptor(self.table.load(index.into())))
    }

    /// The usual chain: one descriptor, which passes every check of `collect`.
    #[inline]
    fn whole_chain(&mut self, descriptor: &Descriptor) -> Option<GuestSlice<'a>> {
        let (flags, len) = (u32::from(descriptor.flags()), descriptor.len() as usize);
        let suits = match self.access {
            Access::Read => flags == 0,
            Access::Write(least) => flags == VRING_DESC_F_WRITE && len >= least,
        };
        if !suits {
            return None;
        }
        self.space.slice(descriptor.addr().0, len).filter(|slice| !self.areas.overlap(*slice))
    }

    /// Each descriptor adds a slice, so the limit on those also ends a chain that loops.
    #[inline(never)]
    fn collect(
        &mut self,
        mut descriptor: Descriptor,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<usize, ChainError> {
        let max_slices = slices.len() + MAX_DESCRIPTORS;
        let (mut len, mut indirect, mut entries_left) = (0_u32, None, self.table.len());
        loop {
            let next = if descriptor.refers_to_indirect_table() {
                let table = IndirectTable::of(&descriptor).filter(|_| indirect.is_none());
                entries_left = table.ok_or(ChainError::Broken)?.entries.into();
                indirect = table;
                0
            } else {
                len = len.checked_add(descriptor.len()).ok_or(ChainError::Broken)?;
                self.resolve(&descriptor, slices)?;
                entries_left -= 1;
                match (descriptor.has_next(), self.access) {
                    _ if slices.len() > max_slices => return Err(ChainError::TooLong),
                    (true, _) if entries_left == 0 => return Err(ChainError::TooLong),
                    (true, _) => descriptor.next(),
                    (false, Access::Write(least)) if (len as usize) < least => {
                        return Err(ChainError::TooSmall(len as usize));
                    }
                    (false, _) => return Ok(len as usize),
                }
            };
            descriptor = match indirect {
                Some(table) => table.get(next, &mut self.space),
                None => self.descriptor(next),
            }
            .ok_or(ChainError::Broken)?;
        }
    }

    fn resolve(
        &mut self,
        descriptor: &Descriptor,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<(), ChainError> {
        let (start, len) = (descriptor.addr().0, descriptor.len() as usize);
        if descriptor.is_write_only() == (self.access == Access::Read) {
            return Err(ChainError::WrongDirection);
        } else if len == 0 {
            slices.push_back(GuestSlice::empty());
        }
        let mut done = 0;
        while done < len {
            let address = start.checked_add(done as u64);
            let slice = address.and_then(|address| self.space.first_slice(address, len - done));
            let slice = slice.ok_or(ChainError::OutsideMemory(start))?;
            if self.areas.overlap(slice) {
                return Err(ChainError::OverlapsRing(start));
            }
            slices.push_back(slice);
            done += slice.bytes.len();
        }
        Ok(())
    }
}
