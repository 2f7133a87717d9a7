//! Turns the addresses in a ring into the guest's memory, for `chain`.
//!
//! Invariant: a slice lies within one region of shared memory.

use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileSlice,
};

/// A stretch of guest memory that lies in one region.
#[derive(Clone, Copy)]
pub struct GuestSlice<'a> {
    pub address: u64,
    pub bytes: VolatileSlice<'a>,
}

impl GuestSlice<'_> {
    pub fn empty() -> Self {
        Self { address: 0, bytes: VolatileSlice::from(&mut [][..]) }
    }
}

pub struct AddressSpace<'a> {
    memory: &'a GuestMemoryMmap,
    /// The region of the last address. The next one is nearly always in it too.
    recent: GuestSlice<'a>,
}

impl<'a> AddressSpace<'a> {
    pub fn new(memory: &'a GuestMemoryMmap) -> Self {
        Self { memory, recent: GuestSlice::empty() }
    }

    /// The `len` bytes at `address`, if they lie in one region.
    #[inline]
    pub fn slice(&mut self, address: u64, len: usize) -> Option<GuestSlice<'a>> {
        let bytes = self.rest_of_region(address)?.subslice(0, len).ok()?;
        Some(GuestSlice { address, bytes })
    }

    /// As many of the `len` bytes at `address` as lie in one region.
    #[inline]
    pub fn first_slice(&mut self, address: u64, len: usize) -> Option<GuestSlice<'a>> {
        let rest = self.rest_of_region(address)?;
        Some(GuestSlice { address, bytes: rest.subslice(0, len).unwrap_or(rest) })
    }

    #[inline]
    fn rest_of_region(&mut self, address: u64) -> Option<VolatileSlice<'a>> {
        if address.wrapping_sub(self.recent.address) >= self.recent.bytes.len() as u64 {
            self.search(address)?;
        }
        self.recent.bytes.offset(usize::try_from(address - self.recent.address).ok()?).ok()
    }

    #[cold]
    fn search(&mut self, address: u64) -> Option<()> {
        let region = self.memory.find_region(GuestAddress(address))?;
        let bytes = region.as_volatile_slice().ok()?;
        self.recent = GuestSlice { address: region.start_addr().0, bytes };
        Some(())
    }

    /// Fills `to` from `address` on.
    #[inline]
    pub fn read(&mut self, mut address: u64, mut to: &mut [u8]) -> Option<()> {
        while !to.is_empty() {
            let copied = self.first_slice(address, to.len())?.bytes.copy_to(to);
            (address, to) = (address.checked_add(copied as u64)?, &mut to[copied..]);
        }
        Some(())
    }
}
