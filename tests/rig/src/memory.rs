//! A software guest's memory.

use std::fs::File;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};

use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

/// A sparse memfd. Guest addresses are offsets into it.
pub struct Memory {
    /// The file to share.
    pub file: File,
    mapping: MmapRegion,
    allocated: AtomicU64,
}

impl Memory {
    /// What the front end adds to a guest address to get its own.
    pub const FRONT_END_BASE: u64 = 0x7000_0000_0000;

    /// Memory of `size` bytes.
    pub fn new(size: u64) -> Self {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        let mapping =
            MmapRegion::from_file(FileOffset::new(file.try_clone().unwrap(), 0), index(size))
                .unwrap();
        Self { file, mapping, allocated: AtomicU64::new(4096) }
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

    /// A copy of all that has been allocated.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![0; index(self.allocated.load(Ordering::Relaxed))];
        self.read(0, &mut bytes);
        bytes
    }

    /// Copies from memory.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        self.mapping.get_slice(index(address), bytes.len()).unwrap().copy_to(bytes);
    }

    /// Copies to memory.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.mapping.get_slice(index(address), bytes.len()).unwrap().copy_from(bytes);
    }

    /// A word of a ring.
    pub fn word(&self, address: u64) -> &AtomicU16 {
        self.mapping.get_atomic_ref(index(address)).unwrap()
    }
}

fn index(address: u64) -> usize {
    address.try_into().unwrap()
}
