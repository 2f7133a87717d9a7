//! Where the three areas of a split ring lie. `queue` has them checked once, when it opens a ring.

use std::ops::Range;
use std::sync::atomic::AtomicU16;

use virtio_queue::QueueT;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{
    ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileArrayRef, VolatileMemory,
};

use super::address_space::GuestSlice;
use super::notify::{Notifications, Words};

/// Virtio 1.2, 2.7.6 and 2.7.8: both rings start with flags and an index, and end with an event
/// index.
const RING_HEADER: usize = 4;
const RING_FOOTER: usize = 2;

/// A `virtq_desc`, as one little-endian word. A structure would be loaded field by field.
pub type RawDescriptor = u128;

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "each cast picks a field")]
pub fn descriptor(raw: RawDescriptor) -> Descriptor {
    Descriptor::new(raw as u64, (raw >> 64) as u32, (raw >> 96) as u16, (raw >> 112) as u16)
}

/// A `virtq_used_elem`, as one little-endian word.
pub type UsedElement = u64;

/// A chain holds less than 4 GiB.
#[inline]
pub fn used_element(head: u16, written: usize) -> UsedElement {
    u64::from(head) | (written as u64) << 32
}

fn ring_len<Entry>(size: u16) -> usize {
    RING_HEADER + usize::from(size) * size_of::<Entry>() + RING_FOOTER
}

pub fn used_ring_len(size: u16) -> usize {
    ring_len::<UsedElement>(size)
}

/// The guest memory that the ring itself takes, and that no buffer may.
pub struct Areas {
    each: [Range<u64>; 3],
    /// From the first to the last. Drivers put them side by side, so one look at this mostly does.
    span: Range<u64>,
}

impl Areas {
    fn new(each: [Range<u64>; 3]) -> Self {
        let start = each.iter().map(|area| area.start).min().unwrap_or(0);
        Self { span: start..each.iter().map(|area| area.end).max().unwrap_or(0), each }
    }

    #[inline]
    pub fn overlap(&self, GuestSlice { address, bytes }: GuestSlice<'_>) -> bool {
        let overlaps =
            |area: &Range<u64>| address < area.end && area.start < address + bytes.len() as u64;
        overlaps(&self.span) && self.each.iter().any(overlaps)
    }
}

pub struct Layout<'a> {
    pub areas: Areas,
    pub notifications: Notifications<&'a AtomicU16>,
    pub table: VolatileArrayRef<'a, RawDescriptor>,
    pub avail: VolatileArrayRef<'a, u16>,
    pub used: VolatileArrayRef<'a, UsedElement>,
}

impl<'a> Layout<'a> {
    /// Returns `None` unless each area lies in one region, and the used ring overlaps no other.
    pub fn new(queue: &impl QueueT, memory: &'a GuestMemoryMmap) -> Option<Self> {
        let area = |address: u64, len: usize| {
            memory.get_slice(GuestAddress(address), len).ok().map(|_| address..address + len as u64)
        };
        let word = |address| {
            let (region, offset) = memory.to_region_addr(GuestAddress(address))?;
            region.get_atomic_ref::<AtomicU16>(usize::try_from(offset.0).ok()?).ok()
        };
        let words = |area: &Range<u64>| {
            Some(Words {
                flags: word(area.start)?,
                index: word(area.start + 2)?,
                event: word(area.end - 2)?,
            })
        };
        let size = queue.size();
        let table = area(queue.desc_table(), usize::from(size) * size_of::<Descriptor>())?;
        let avail = area(queue.avail_ring(), ring_len::<u16>(size))?;
        let used = area(queue.used_ring(), used_ring_len(size))?;
        if [&table, &avail].iter().any(|area| area.start < used.end && used.start < area.end) {
            return None;
        }
        let event_idx = queue.event_idx_enabled();
        Some(Self {
            notifications: Notifications { avail: words(&avail)?, used: words(&used)?, event_idx },
            table: array(memory, table.start, size)?,
            avail: array(memory, avail.start + RING_HEADER as u64, size)?,
            used: array(memory, used.start + RING_HEADER as u64, size)?,
            areas: Areas::new([table, avail, used]),
        })
    }
}

fn array<T: ByteValued>(
    memory: &GuestMemoryMmap,
    address: u64,
    len: u16,
) -> Option<VolatileArrayRef<'_, T>> {
    let (region, offset) = memory.to_region_addr(GuestAddress(address))?;
    region.get_array_ref(usize::try_from(offset.0).ok()?, len.into()).ok()
}
