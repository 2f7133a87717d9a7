//! Turns the addresses in a ring into the guest's memory, for `layout` and `chain`. Nothing else
//! translates an address, or knows whether its page is there.
//!
//! Invariant: a slice lies within one region of shared memory, the IOMMU allows the access to it,
//! and all its pages have come. So neither the backend nor the kernel ever waits in a page fault.

use std::sync::{Arc, RwLockReadGuard};

use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, Permissions,
    VolatileSlice,
};

use super::iotlb::Iotlb;
use super::misses::{Miss, Misses};
use crate::sys;

/// The least that an IOMMU maps, and that a migration sends.
const PAGE: usize = 4096;
/// The most of a buffer that one look for missing pages covers: more than the largest frame.
const WINDOW: usize = 17 * PAGE;

/// The guest's memory, as the device reaches it.
#[derive(Clone, Default)]
pub struct DeviceMemory {
    pub regions: Arc<GuestMemoryMmap>,
    /// With `VIRTIO_F_ACCESS_PLATFORM` (virtio 1.2, 6), all addresses go through this.
    pub iotlb: Option<Arc<Iotlb>>,
    /// A post-copy migration is under way, so pages may be missing.
    pub postcopy: bool,
}

impl DeviceMemory {
    pub(super) fn can_miss(&self) -> bool {
        self.iotlb.is_some() || self.postcopy
    }

    /// A worker holds this from `Ring::begin_turn` until it has last used a buffer.
    pub(super) fn lock_for_use(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.iotlb.as_deref().map(Iotlb::lock_for_use)
    }
}

/// A stretch of guest memory that lies in one region.
#[derive(Clone, Copy)]
pub struct GuestSlice<'a> {
    /// The guest's own, whatever the device was given.
    pub address: u64,
    pub bytes: VolatileSlice<'a>,
}

impl GuestSlice<'_> {
    pub fn empty() -> Self {
        Self { address: 0, bytes: VolatileSlice::from(&mut [][..]) }
    }

    /// All from `address` on, if that is in it.
    #[inline]
    fn rest(self, address: u64) -> Option<Self> {
        let offset = usize::try_from(address.wrapping_sub(self.address)).ok();
        let bytes = self.bytes.offset(offset.filter(|offset| *offset < self.bytes.len())?).ok()?;
        Some(Self { address, bytes })
    }

    #[inline]
    fn part(self, address: u64, len: usize) -> Option<Self> {
        let offset = usize::try_from(address.wrapping_sub(self.address)).ok()?;
        Some(Self { address, bytes: self.bytes.subslice(offset, len).ok()? })
    }

    #[inline]
    fn at_most(self, len: usize) -> Self {
        Self { bytes: self.bytes.subslice(0, len).unwrap_or(self.bytes), ..self }
    }
}

/// Why an address has no slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    OutsideMemory,
    /// It may have one later. The miss has been recorded.
    Miss,
}

pub struct AddressSpace<'a> {
    memory: &'a DeviceMemory,
    misses: &'a Misses,
    /// The region of the last address. The next one is nearly always in it too. It stays empty
    /// where an address can miss.
    recent: GuestSlice<'a>,
}

impl<'a> AddressSpace<'a> {
    pub fn new(memory: &'a DeviceMemory, misses: &'a Misses) -> Self {
        Self { memory, misses, recent: GuestSlice::empty() }
    }

    /// The `len` bytes at `address`, if they are in one region, and no address can miss.
    #[inline]
    pub fn direct_slice(&mut self, address: u64, len: usize) -> Option<GuestSlice<'a>> {
        self.recent.part(address, len).or_else(|| self.enter_region(address)?.part(address, len))
    }

    #[cold]
    fn enter_region(&mut self, address: u64) -> Option<GuestSlice<'a>> {
        if self.memory.can_miss() {
            return None;
        }
        self.recent = self.region(address)?;
        Some(self.recent)
    }

    /// As many of the `len` bytes at `address` as are in one piece.
    #[inline]
    pub fn first_slice(
        &mut self,
        address: u64,
        len: usize,
        access: Permissions,
    ) -> Result<GuestSlice<'a>, Unreachable> {
        match self.recent.rest(address) {
            Some(rest) => Ok(rest.at_most(len)),
            None => self.search(address, len, access),
        }
    }

    /// Fills `to` from `address` on.
    #[inline]
    pub fn read(&mut self, mut address: u64, mut to: &mut [u8]) -> Result<(), Unreachable> {
        while !to.is_empty() {
            let copied = self.first_slice(address, to.len(), Permissions::Read)?.bytes.copy_to(to);
            address = address.checked_add(copied as u64).ok_or(Unreachable::OutsideMemory)?;
            to = &mut to[copied..];
        }
        Ok(())
    }

    #[cold]
    fn search(
        &mut self,
        address: u64,
        len: usize,
        access: Permissions,
    ) -> Result<GuestSlice<'a>, Unreachable> {
        let (address, len) = self.translate(address, len, access).ok_or(Unreachable::Miss)?;
        let region = self.region(address).ok_or(Unreachable::OutsideMemory)?;
        let slice = region.rest(address).ok_or(Unreachable::OutsideMemory)?.at_most(len);
        if !self.memory.can_miss() {
            self.recent = region;
        }
        if self.memory.postcopy { self.arrived(slice.at_most(WINDOW)) } else { Ok(slice) }
    }

    fn region(&self, address: u64) -> Option<GuestSlice<'a>> {
        let region = self.memory.regions.find_region(GuestAddress(address))?;
        Some(GuestSlice { address: region.start_addr().0, bytes: region.as_volatile_slice().ok()? })
    }

    /// After a miss it also records those on the next pages, so that they are asked for together.
    fn translate(&self, address: u64, len: usize, access: Permissions) -> Option<(u64, usize)> {
        let Some(iotlb) = &self.memory.iotlb else { return Some((address, len)) };
        let look_up = || {
            let (address, mapped) = iotlb.translate(address, access)?;
            Some((address, len.min(mapped.try_into().unwrap_or(usize::MAX))))
        };
        look_up().or_else(|| {
            let recorder = self.misses.recorder();
            look_up().or_else(|| {
                let others = pages(address, len.min(WINDOW)).skip(1);
                let others = others.filter(|page| iotlb.translate(*page, access).is_none());
                let missing = [address].into_iter().chain(others);
                recorder.record(missing.map(|address| Miss::Translation(address, access)));
                None
            })
        })
    }

    fn arrived(&self, slice: GuestSlice<'a>) -> Result<GuestSlice<'a>, Unreachable> {
        if sys::is_present(slice.bytes) {
            return Ok(slice);
        }
        let is_missing = |page: &u64| {
            slice.rest(*page).is_some_and(|rest| !sys::is_present(rest.at_most(1).bytes))
        };
        let mut missing = pages(slice.address, slice.bytes.len()).filter(is_missing).peekable();
        // They may have come just now, and then nothing would wake the ring.
        if missing.peek().is_none() {
            return Ok(slice);
        }
        self.misses.recorder().record(missing.map(Miss::Page));
        Err(Unreachable::Miss)
    }
}

/// The first address of a range in each of its pages.
fn pages(address: u64, len: usize) -> impl Iterator<Item = u64> {
    let end = address.saturating_add(len as u64);
    let next_page = |address: &u64| (address | (PAGE as u64 - 1)).checked_add(1);
    std::iter::successors(Some(address), next_page).take_while(move |address| *address < end)
}
