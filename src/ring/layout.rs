//! Where the three areas of a split ring lie. `queue` has them checked once, when it opens a ring.

use std::ops::Range;
use std::sync::atomic::AtomicU16;

use virtio_queue::QueueT;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{GuestMemoryMmap, Permissions};

use super::address_space::{AddressSpace, GuestSlice, Unreachable};
use super::area::{Area, Array};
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

/// The bytes of the descriptor table, the available ring and the used ring.
pub fn area_lens(size: u16) -> [usize; 3] {
    [usize::from(size) * size_of::<Descriptor>(), ring_len::<u16>(size), used_ring_len(size)]
}

/// The guest memory that the ring itself takes, and that no buffer may.
pub struct Areas {
    each: Vec<Range<u64>>,
    /// From the first to the last. Drivers put them side by side, so one look at this mostly does.
    span: Range<u64>,
}

impl Areas {
    fn new(areas: &[&Area<'_>]) -> Self {
        let pieces = areas.iter().flat_map(|area| &area.pieces);
        let range =
            |piece: &GuestSlice<'_>| piece.address..piece.address + piece.bytes.len() as u64;
        let each = Vec::from_iter(pieces.map(range));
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
    pub table: Array<'a, RawDescriptor>,
    pub avail: Array<'a, u16>,
    pub used: Array<'a, UsedElement>,
}

impl<'a> Layout<'a> {
    /// A used ring that overlaps another area counts as outside memory. The device reads only its own
    /// words from that ring, so like vhost-net it asks only for the permission to write there.
    pub fn find(
        queue: &impl QueueT,
        memory: &'a GuestMemoryMmap,
        space: &mut AddressSpace<'a>,
    ) -> Result<Self, Unreachable> {
        let [table_len, avail_len, used_len] = area_lens(queue.size());
        let [table, avail, used] = [
            ((queue.desc_table(), table_len), Permissions::Read),
            ((queue.avail_ring(), avail_len), Permissions::Read),
            ((queue.used_ring(), used_len), Permissions::Write),
        ]
        .map(|(range, access)| Area::find(memory, space, range, access));
        Self::of(queue, &table?, &avail?, &used?).ok_or(Unreachable::OutsideMemory)
    }

    fn of(
        queue: &impl QueueT,
        table: &Area<'a>,
        avail: &Area<'a>,
        used: &Area<'a>,
    ) -> Option<Self> {
        let words = |area: &Area<'a>, len: usize| {
            let [flags, index, event] = [0, 2, len - RING_FOOTER].map(|offset| area.word(offset));
            Some(Words { flags: flags?, index: index?, event: event? })
        };
        let (size, drivers) = (queue.size(), Areas::new(&[table, avail]));
        if used.pieces.iter().any(|piece| drivers.overlap(*piece)) {
            return None;
        }
        let [_, avail_len, used_len] = area_lens(size);
        Some(Self {
            notifications: Notifications {
                avail: words(avail, avail_len)?,
                used: words(used, used_len)?,
                event_idx: queue.event_idx_enabled(),
            },
            table: table.array(0, size)?,
            avail: avail.array(RING_HEADER, size)?,
            used: used.array(RING_HEADER, size)?,
            areas: Areas::new(&[table, avail, used]),
        })
    }
}
