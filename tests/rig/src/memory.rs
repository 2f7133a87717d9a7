//! A software guest's memory.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};

use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// A sparse memfd. Guest addresses are offsets into it, and its methods take the device's.
pub struct Memory {
    /// The file to share.
    pub file: File,
    mapping: MmapRegion,
    allocated: AtomicU64,
    behind_iommu: bool,
}

impl Memory {
    /// What the front end adds to a guest address to get its own.
    pub const FRONT_END_BASE: u64 = 0x7000_0000_0000;

    /// The size of a page.
    pub const PAGE: u64 = 4096;

    /// Memory of `size` bytes.
    pub fn new(size: u64) -> Self {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        let mapping =
            MmapRegion::from_file(FileOffset::new(file.try_clone().unwrap(), 0), index(size))
                .unwrap();
        Self { file, mapping, allocated: AtomicU64::new(Self::PAGE), behind_iommu: false }
    }

    /// For the device, each page has then changed places with its neighbour. So whatever is longer
    /// than a page lies in several pieces.
    pub fn behind_iommu(self, behind_iommu: bool) -> Self {
        Self { behind_iommu, ..self }
    }

    /// The guest's own address for one of the device's.
    pub fn physical(&self, address: u64) -> u64 {
        if self.behind_iommu { address ^ Self::PAGE } else { address }
    }

    /// The parts of `len` bytes at `address`, each with the place of its bytes among those.
    fn pieces(
        &self,
        address: u64,
        len: usize,
    ) -> impl Iterator<Item = (VolatileSlice<'_>, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = address + done as u64;
            let room = if self.behind_iommu { index(Self::PAGE - at % Self::PAGE) } else { len };
            let part = Some(done..len.min(done + room)).filter(|part| !part.is_empty())?;
            done = part.end;
            Some((self.mapping.get_slice(index(self.physical(at)), part.len()).unwrap(), part))
        })
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.mapping.size() as u64
    }

    /// The address of `len` bytes that have not been used yet, on pages of their own.
    pub fn allocate(&self, len: u64) -> u64 {
        let address = self.allocated.fetch_add(len.next_multiple_of(4096), Ordering::Relaxed);
        assert!(address + len <= self.size(), "the guest is out of memory");
        address
    }

    /// A copy of all that has been allocated, by the guest's own addresses.
    pub fn snapshot(&self) -> Vec<u8> {
        let unit = if self.behind_iommu { 2 * Self::PAGE } else { 1 };
        let end = self.allocated.load(Ordering::Relaxed).next_multiple_of(unit);
        let mut bytes = vec![0; index(end)];
        self.mapping.as_volatile_slice().copy_to(&mut bytes);
        bytes
    }

    /// Copies from memory.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        self.pieces(address, bytes.len())
            .for_each(|(piece, part)| _ = piece.copy_to(&mut bytes[part]));
    }

    /// Copies to memory.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.pieces(address, bytes.len()).for_each(|(piece, part)| piece.copy_from(&bytes[part]));
    }

    /// A word of a ring.
    pub fn word(&self, address: u64) -> &AtomicU16 {
        self.mapping.get_atomic_ref(index(self.physical(address))).unwrap()
    }
}

fn index(address: u64) -> usize {
    address.try_into().unwrap()
}
