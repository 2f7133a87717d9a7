//! Turns a descriptor chain (virtio 1.2, 2.7.5) into checked slices of guest memory, for `queue`.
//!
//! Invariant: a descriptor is checked and used from one copy. What the guest writes to it afterwards
//! changes nothing.

use std::collections::VecDeque;

use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Permissions, VolatileSlice};

use super::address_space::{AddressSpace, GuestSlice, Unreachable};
use super::area::Array;
use super::layout::{Areas, RawDescriptor, descriptor};

/// The longest chain. With a header and an overflow buffer of ours, that makes `IOV_MAX`.
pub const MAX_DESCRIPTORS: usize = 1022;

/// What the device does with a ring's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Each chain must hold at least the given number of bytes.
    Write(usize),
    /// It reads the first buffers of a chain, and writes the rest (virtio 1.2, 2.7.4.2).
    Both,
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

/// Why there is no chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoChain {
    BadHead,
    /// Some of its memory cannot be reached yet.
    Miss,
}

/// What ends a walk early.
enum Halt {
    Error(ChainError),
    Miss,
}

impl From<ChainError> for Halt {
    fn from(error: ChainError) -> Self {
        Self::Error(error)
    }
}

impl Unreachable {
    /// `error` is what it means to be outside memory.
    fn halt(self, error: ChainError) -> Halt {
        if self == Self::Miss { Halt::Miss } else { Halt::Error(error) }
    }
}

/// A chain that has been taken from the ring and not yet completed.
#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub head: u16,
    pub slices: usize,
    pub len: usize,
    /// With [`Access::Both`], how many of its slices are for reading.
    pub readable: u16,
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

    fn get(self, index: u16, space: &mut AddressSpace<'_>) -> Result<Descriptor, Halt> {
        let (mut descriptor, offset) =
            (Descriptor::default(), usize::from(index) * size_of::<Descriptor>());
        let address = self.address.checked_add(offset as u64).filter(|_| index < self.entries);
        let read = space.read(address.ok_or(ChainError::Broken)?, descriptor.as_mut_slice());
        read.map(|()| descriptor).map_err(|cause| cause.halt(ChainError::Broken))
    }
}

/// The rules for the chains of one ring.
pub struct Walker<'a> {
    pub space: AddressSpace<'a>,
    pub access: Access,
    pub table: Array<'a, RawDescriptor>,
    pub areas: Areas,
}

impl<'a> Walker<'a> {
    /// Appends a chain's memory to `slices`.
    #[inline]
    pub fn walk(
        &mut self,
        head: u16,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<Chain, NoChain> {
        let first = self.descriptor(head).ok_or(NoChain::BadHead)?;
        let empty = Chain { head, slices: 0, len: 0, readable: 0, error: None };
        if let Some(slice) = self.whole_chain(&first) {
            slices.push_back(slice);
            return Ok(Chain { slices: 1, len: slice.bytes.len(), ..empty });
        }
        let start = slices.len();
        self.collect(first, empty, slices).or_else(|halt| {
            slices.truncate(start);
            match halt {
                Halt::Error(error) => Ok(Chain { error: Some(error), ..empty }),
                Halt::Miss => Err(NoChain::Miss),
            }
        })
    }

    /// The chain that starts with `first`, if it is a good one with no other descriptor.
    #[inline]
    pub fn single(&mut self, head: u16, first: RawDescriptor) -> Option<Single<'a>> {
        Some(Single { head, bytes: self.whole_chain(&descriptor(first))?.bytes })
    }

    #[inline]
    fn descriptor(&self, index: u16) -> Option<Descriptor> {
        self.table.get(index.into()).map(descriptor)
    }

    /// The usual chain: one descriptor, which passes every check of `collect`.
    #[inline]
    fn whole_chain(&mut self, descriptor: &Descriptor) -> Option<GuestSlice<'a>> {
        let (flags, len) = (u32::from(descriptor.flags()), descriptor.len() as usize);
        let suits = match self.access {
            Access::Read => flags == 0,
            Access::Write(least) => flags == VRING_DESC_F_WRITE && len >= least,
            Access::Both => false,
        };
        if !suits {
            return None;
        }
        let slice = self.space.direct_slice(descriptor.addr().0, len);
        slice.filter(|slice| !self.areas.overlap(*slice))
    }

    /// Each descriptor adds a slice, so the limit on those also ends a chain that loops. It goes on
    /// after a miss, so that all of a chain's are asked for together.
    #[inline(never)]
    fn collect(
        &mut self,
        mut descriptor: Descriptor,
        mut chain: Chain,
        slices: &mut VecDeque<GuestSlice<'a>>,
    ) -> Result<Chain, Halt> {
        let (start, mut missed) = (slices.len(), false);
        let (mut len, mut indirect, mut entries_left) = (0_u32, None, self.table.len());
        loop {
            let next = if descriptor.refers_to_indirect_table() {
                let table = IndirectTable::of(&descriptor).filter(|_| indirect.is_none());
                entries_left = table.ok_or(ChainError::Broken)?.entries.into();
                indirect = table;
                0
            } else {
                len = len.checked_add(descriptor.len()).ok_or(ChainError::Broken)?;
                let access = self.direction(&descriptor, &chain)?;
                match self.resolve(&descriptor, access, slices, start + MAX_DESCRIPTORS) {
                    Err(Halt::Miss) => {
                        missed = true;
                        slices.push_back(GuestSlice::empty());
                    }
                    resolved => resolved?,
                }
                (chain.slices, chain.len) = (slices.len() - start, len as usize);
                if self.access == Access::Both && access == Permissions::Read {
                    chain.readable = chain.slices.try_into().map_err(|_| ChainError::TooLong)?;
                }
                entries_left -= 1;
                match (descriptor.has_next(), self.access) {
                    _ if chain.slices > MAX_DESCRIPTORS => return Err(ChainError::TooLong.into()),
                    (true, _) if entries_left == 0 => return Err(ChainError::TooLong.into()),
                    (true, _) => descriptor.next(),
                    (false, Access::Write(least)) if chain.len < least => {
                        return Err(ChainError::TooSmall(chain.len).into());
                    }
                    (false, _) if missed => return Err(Halt::Miss),
                    (false, _) => return Ok(chain),
                }
            };
            descriptor = match indirect {
                Some(table) => table.get(next, &mut self.space)?,
                None => self.descriptor(next).ok_or(ChainError::Broken)?,
            };
        }
    }

    /// What the device does with the buffer that follows `chain`.
    fn direction(&self, descriptor: &Descriptor, chain: &Chain) -> Result<Permissions, ChainError> {
        match (self.access, descriptor.is_write_only()) {
            (Access::Write(_) | Access::Both, true) => Ok(Permissions::Write),
            (Access::Read, false) => Ok(Permissions::Read),
            (Access::Both, false) if chain.slices == usize::from(chain.readable) => {
                Ok(Permissions::Read)
            }
            _ => Err(ChainError::WrongDirection),
        }
    }

    fn resolve(
        &mut self,
        descriptor: &Descriptor,
        access: Permissions,
        slices: &mut VecDeque<GuestSlice<'a>>,
        max_slices: usize,
    ) -> Result<(), Halt> {
        let (start, len) = (descriptor.addr().0, descriptor.len() as usize);
        if len == 0 {
            slices.push_back(GuestSlice::empty());
        }
        let (mut done, outside) = (0, ChainError::OutsideMemory(start));
        while done < len && slices.len() <= max_slices {
            let address = start.checked_add(done as u64).ok_or(outside)?;
            let slice = self.space.first_slice(address, len - done, access);
            let slice = slice.map_err(|cause| cause.halt(outside))?;
            if self.areas.overlap(slice) {
                return Err(ChainError::OverlapsRing(start).into());
            }
            slices.push_back(slice);
            done += slice.bytes.len();
        }
        Ok(())
    }
}
