//! The device's IOTLB (vhost-user, "IOMMU support"): the guest's own address for each that its
//! driver has given the device. The control thread changes it, and `address_space` reads it.
//!
//! Invariant: once [`Iotlb::invalidate`] has returned, no thread uses a buffer by a translation that
//! it has removed.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use rangemap::RangeMap;
use vm_memory::Permissions;

/// The most mappings, which take about 4 MiB. Adjacent ones count as one, and even scattered pages
/// cover the buffers of 128 rings of 256. A table that grows past this is emptied, as QEMU's is.
pub const MAX_MAPPINGS: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mapping {
    /// What turns the device's address into the guest's, modulo 2^64.
    offset: u64,
    permissions: Permissions,
}

/// vm-memory has such a table too, but one that can be neither measured nor bounded.
#[derive(Debug, Default)]
pub struct Iotlb {
    mappings: RwLock<RangeMap<u64, Mapping>>,
    /// Held for reading by each thread that is using buffers.
    users: RwLock<()>,
}

impl Iotlb {
    pub fn len(&self) -> usize {
        self.mappings.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// The guest's address for `address`, and how many bytes from there on are mapped alike.
    pub fn translate(&self, address: u64, access: Permissions) -> Option<(u64, u64)> {
        let mappings = self.mappings.read().unwrap_or_else(PoisonError::into_inner);
        let (range, mapping) = mappings.get_key_value(&address)?;
        let translation = (address.wrapping_add(mapping.offset), range.end - address);
        mapping.permissions.allow(access).then_some(translation)
    }

    /// A buffer may be used only while the guard is held under which it was translated.
    pub fn lock_for_use(&self) -> RwLockReadGuard<'_, ()> {
        self.users.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Maps `range` to the guest's memory from `target` on.
    pub fn insert(&self, range: Range<u64>, target: u64, permissions: Permissions) {
        let mapping = Mapping { offset: target.wrapping_sub(range.start), permissions };
        self.change(range, |mappings, range| mappings.insert(range, mapping));
    }

    /// Waits for the turns that may still use these addresses.
    pub fn invalidate(&self, range: Range<u64>) {
        self.change(range, RangeMap::remove);
        drop(self.users.write());
    }

    fn change(
        &self,
        range: Range<u64>,
        change: impl FnOnce(&mut RangeMap<u64, Mapping>, Range<u64>),
    ) {
        let mut mappings = self.mappings.write().unwrap_or_else(PoisonError::into_inner);
        // A change adds two at most, when it cuts one in three.
        if mappings.len() + 2 > MAX_MAPPINGS {
            mappings.clear();
        }
        if !range.is_empty() {
            change(&mut mappings, range);
        }
    }
}

#[cfg(test)]
mod tests {
    use Permissions::{Read, ReadWrite, Write};

    use super::*;

    #[test]
    fn a_translation_ends_with_its_mapping_and_needs_its_permission() {
        let iotlb = Iotlb::default();
        iotlb.insert(0x1000..0x2000, 0x9000, ReadWrite);
        iotlb.insert(0x2000..0x4000, 0xa000, ReadWrite);
        iotlb.insert(0x4000..0x5000, 0, Read);
        assert_eq!(iotlb.translate(0x1800, Write), Some((0x9800, 0x2800)));
        assert_eq!([Read, Write].map(|to| iotlb.translate(0x4001, to)), [Some((1, 0xfff)), None]);
        iotlb.invalidate(0x2000..0x3000);
        let found = [0x1fff, 0x2000, 0x3000].map(|address| iotlb.translate(address, Read));
        assert_eq!(found, [Some((0x9fff, 1)), None, Some((0xb000, 0x1000))]);
    }

    #[test]
    fn neither_updates_nor_invalidations_grow_it_past_its_bound() {
        let iotlb = Iotlb::default();
        let pages = (0..2 * MAX_MAPPINGS as u64).map(|page| page << 13..(page << 13) + 0x1000);
        let most = |change: &dyn Fn(Range<u64>)| {
            pages.clone().map(change).map(|()| iotlb.len()).max().unwrap()
        };
        assert_eq!(most(&|page| iotlb.insert(page, 0, Read)), MAX_MAPPINGS - 1);
        iotlb.insert(0..u64::MAX, 0, Read);
        assert_eq!(most(&|page| iotlb.invalidate(page)), MAX_MAPPINGS - 1);
    }
}
