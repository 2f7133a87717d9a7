//! One of the three areas of a ring, for `layout`. It is contiguous for the device, but behind an
//! IOMMU each of its pages may lie elsewhere in the guest's memory.

use std::sync::atomic::AtomicU16;

use vm_memory::{
    ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, Permissions, VolatileArrayRef,
    VolatileMemory, VolatileSlice,
};

use super::address_space::{AddressSpace, GuestSlice, Unreachable};

/// The largest area, a table of 32,768 descriptors, touches this many pages.
const MAX_PIECES: usize = 129;

#[derive(Clone)]
pub struct Area<'a> {
    memory: &'a GuestMemoryMmap,
    pub pieces: Vec<GuestSlice<'a>>,
}

impl<'a> Area<'a> {
    pub fn find(
        memory: &'a GuestMemoryMmap,
        space: &mut AddressSpace<'a>,
        (address, len): (u64, usize),
        access: Permissions,
    ) -> Result<Self, Unreachable> {
        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < len {
            let next = address.checked_add(done as u64).filter(|_| pieces.len() < MAX_PIECES);
            let piece =
                space.first_slice(next.ok_or(Unreachable::OutsideMemory)?, len - done, access)?;
            done += piece.bytes.len();
            pieces.push(piece);
        }
        Ok(Self { memory, pieces })
    }

    /// Its memory from `offset` on.
    fn from(&self, mut offset: usize) -> impl Iterator<Item = GuestSlice<'a>> {
        self.pieces.iter().filter_map(move |piece| {
            let rest = piece.bytes.offset(offset).ok().filter(|rest| !rest.is_empty());
            let rest =
                rest.map(|bytes| GuestSlice { address: piece.address + offset as u64, bytes });
            offset = offset.saturating_sub(piece.bytes.len());
            rest
        })
    }

    /// Returns `None` for a word that is misaligned or in two pieces.
    pub fn word(&self, offset: usize) -> Option<&'a AtomicU16> {
        let piece =
            self.from(offset).next().filter(|piece| piece.bytes.len() >= size_of::<u16>())?;
        let (region, offset) = self.memory.to_region_addr(GuestAddress(piece.address))?;
        region.get_atomic_ref(usize::try_from(offset.0).ok()?).ok()
    }

    /// The `len` entries from `offset` on.
    pub fn array<T: ByteValued>(&self, offset: usize, len: u16) -> Option<Array<'a, T>> {
        let (first, len) = (self.from(offset).next()?, usize::from(len));
        let (region, at) = self.memory.to_region_addr(GuestAddress(first.address))?;
        let whole = len.min(first.bytes.len() / size_of::<T>());
        let first = region.get_array_ref(usize::try_from(at.0).ok()?, whole).ok()?;
        Some(Array { first, len, offset, area: self.clone() })
    }
}

/// The entries of an area.
pub struct Array<'a, T> {
    /// Those in its first piece, which are usually all.
    first: VolatileArrayRef<'a, T>,
    len: usize,
    offset: usize,
    area: Area<'a>,
}

impl<'a, T: ByteValued + Default> Array<'a, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn area(&self) -> &Area<'a> {
        &self.area
    }

    /// All entries, if they are in one piece.
    #[inline]
    pub fn whole(&self) -> Option<VolatileArrayRef<'a, T>> {
        (self.first.len() == self.len).then_some(self.first)
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<T> {
        if index < self.first.len() {
            return Some(self.first.load(index));
        }
        self.access_pieces(index, T::default(), |piece, bytes| _ = piece.copy_to(bytes))
    }

    /// Does nothing beyond its end.
    #[inline]
    pub fn set(&self, index: usize, value: T) {
        if index < self.first.len() {
            return self.first.store(index, value);
        }
        self.access_pieces(index, value, |piece, bytes| piece.copy_from(bytes));
    }

    /// Has `copy` move the bytes of `value` to or from each piece of an entry.
    #[cold]
    fn access_pieces(
        &self,
        index: usize,
        mut value: T,
        copy: fn(VolatileSlice<'_>, &mut [u8]),
    ) -> Option<T> {
        let offset = (index < self.len).then(|| self.offset + index * size_of::<T>())?;
        let (mut pieces, mut bytes) = (self.area.from(offset), value.as_mut_slice());
        while !bytes.is_empty() {
            let piece = pieces.next()?.bytes;
            copy(piece, bytes.split_off_mut(..piece.len().min(bytes.len()))?);
        }
        Some(value)
    }
}
