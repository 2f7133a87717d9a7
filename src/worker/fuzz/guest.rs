//! A guest and its IOMMU, which do what a fuzzer's input says.

use std::ops::Range;
use std::sync::Arc;

use arbitrary::Unstructured;
use vhost_user_backend::{VringMutex, VringT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap, Permissions};

use crate::fuzzing::{Number, next};
use crate::ring::{DeviceMemory, DirtyLog, Miss, area_lens};
use crate::worker::{RingConfig, RingId};

/// Two regions that meet, and one apart.
const REGIONS: [(u64, usize); 3] = [(0, 0x4000), (0x4000, 0x4000), (0xa000, 0x2_0000)];
/// The descriptor table, the available ring and the used ring, of RX, TX and the control ring.
const RINGS: [[u64; 3]; 3] = [[0x100, 0x3f0, 0x4e0], [0x600, 0x8f0, 0x9e0], [0xb00, 0xdf0, 0xee0]];
/// Where well-formed chains have their tables, which cross a granule, and their buffers.
const INDIRECT_TABLES: u64 = 0x10e8;
const BUFFERS: [u64; 2] = [0x3e80, 0xa000];
/// The flags of a descriptor.
const NEXT: u64 = 1;
const WRITE: u64 = 2;
const INDIRECT: u64 = 4;
/// Those of a UDP datagram over IPv4, with 18 bytes of payload.
const HEADERS: [u8; 42] = *b"\x02\0\0\0\0\x01\x02\0\0\0\0\x02\x08\0\
    \x45\0\0\x2e\0\0\x40\0\x40\x11\xb6\xbb\xc0\0\x02\x02\xc0\0\x02\x01\
    \0\x07\0\x07\0\x1a\x84\x2f";
/// What the IOMMU maps at a time: so little that the areas of a ring are in several pieces.
pub const GRANULE: u64 = 0x100;
/// So many granules are watched for writes that the IOMMU has not allowed.
const WATCHED: usize = 64;

pub struct FuzzedGuest {
    pub memory: DeviceMemory,
    pub rings: [RingConfig; 3],
    size: u16,
}

impl FuzzedGuest {
    pub fn new(
        size: u16,
        event_idx: bool,
        log: Option<Arc<DirtyLog>>,
        iommu: bool,
        postcopy: bool,
    ) -> Self {
        let regions = REGIONS.map(|(start, len)| (GuestAddress(start), len));
        let regions = GuestMemoryMmap::from_ranges(&regions).unwrap().into();
        let rings = RINGS.map(|[table, avail, used]| {
            let vring =
                VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), size).unwrap();
            vring.set_queue_info(table, avail, used).unwrap();
            vring.set_queue_event_idx(event_idx);
            vring.set_queue_ready(true);
            let log = log.clone().map(|log| (log, used));
            RingConfig { id: RingId::unique(), vring, misses: Arc::default(), error_fd: None, log }
        });
        let memory = DeviceMemory { regions, iotlb: iommu.then(Arc::default), postcopy };
        Self { memory, rings, size }
    }

    /// Behind the IOMMU, each granule has changed places with its neighbour.
    fn physical(&self, address: u64) -> GuestAddress {
        GuestAddress(if self.memory.iotlb.is_some() { address ^ GRANULE } else { address })
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        for (address, byte) in (address..).zip(bytes) {
            self.memory.regions.write_obj(*byte, self.physical(address)).unwrap();
        }
    }

    fn write_descriptor(&self, at: u64, address: u64, len: u64, flags: u64, link: u64) {
        let rest = len & 0xffff_ffff | flags << 32 | link << 48;
        self.write(at, [address, rest].map(u64::to_le_bytes).as_flattened());
    }

    fn avail_index(&self, avail: u64) -> u16 {
        self.memory.regions.read_obj(self.physical(avail + 2)).unwrap()
    }

    fn offer(&self, avail: u64, head: u16) {
        let index = self.avail_index(avail);
        self.write(avail + 4 + 2 * u64::from(index % self.size), &head.to_le_bytes());
        self.write(avail + 2, &index.wrapping_add(1).to_le_bytes());
    }

    /// A move of a driver that keeps to the rules: it offers some chains of one shape. Chance alone
    /// would seldom find one.
    pub fn post(&self, input: &mut Unstructured<'_>) {
        let [shape, count, cut] = next::<[u8; 3]>(input);
        let (ring, len) = (usize::from(shape % 3), u64::from(next::<u16>(input) >> (count / 16)));
        let (start, cut) = (BUFFERS[usize::from(shape / 3 % 2)], len.min(cut.into()));
        let ([table, avail, _], [first, second]) =
            (RINGS[ring], [[WRITE; 2], [0; 2], [0, WRITE]][ring]);
        if ring > 0 {
            self.write(start, &[&next::<[u8; 12]>(input)[..], &HEADERS].concat());
        }
        for _ in 0..=count % 4 {
            let head = self.avail_index(avail) % self.size;
            let at = table + 16 * u64::from(head);
            if shape < 128 {
                self.write_descriptor(at, start, len, first, 0);
            } else {
                let indirect = INDIRECT_TABLES + 0x100 * ring as u64;
                self.write_descriptor(indirect, start, cut, first | NEXT, 1);
                self.write_descriptor(indirect + 16, start + cut, len - cut, second, 0);
                self.write_descriptor(at, indirect, 32, INDIRECT, 0);
            }
            self.offer(avail, head);
        }
    }

    /// A move of one that does not.
    pub fn scribble(&self, input: &mut Unstructured<'_>) {
        let choice = next::<u8>(input);
        let [table, avail, _] = RINGS[usize::from(choice % 3)];
        match choice / 3 % 4 {
            0 | 1 => {
                let [entry, flags, link] = next::<[u8; 3]>(input).map(u64::from);
                let [address, len] = next::<[Number; 2]>(input).map(u64::from);
                self.write_descriptor(table + 16 * entry, address, len, flags % 8, link % 32);
            }
            2 => self.offer(avail, u16::from(next::<u8>(input)) % (2 * self.size)),
            _ => self.write((next::<u16>(input) % 0x4000).into(), &next::<[u8; 2]>(input)),
        }
    }

    /// Grants a page of granules from each address that a ring has missed.
    pub fn answer_misses(&self) {
        let Some(iotlb) = &self.memory.iotlb else { return };
        for ring in &self.rings {
            ring.misses.request(|miss| {
                let Miss::Translation(address, access) = miss else { panic!("no page is missing") };
                let access = if access.has_write() { Permissions::ReadWrite } else { access };
                for start in (address / GRANULE..).take(16).filter_map(|at| at.checked_mul(GRANULE))
                {
                    if iotlb.translate(start, access).is_none() {
                        iotlb.insert(start..start.saturating_add(GRANULE), start ^ GRANULE, access);
                    }
                }
                true
            });
            ring.misses.resolve(|_| true);
        }
    }

    pub fn invalidate(&self, range: Range<u64>) {
        self.memory.iotlb.iter().for_each(|iotlb| iotlb.invalidate(range.clone()));
    }

    /// The rings have to be closed before such a range is invalidated.
    pub fn has_ring_in(&self, range: &Range<u64>) -> bool {
        let mut areas =
            RINGS.into_iter().flat_map(|starts| starts.into_iter().zip(area_lens(self.size)));
        areas.any(|(start, len)| start < range.end && range.start < start + len as u64)
    }

    /// Runs the device, which may change only what the IOMMU now allows it to.
    pub fn watch<T>(&self, device: impl FnOnce() -> T) -> T {
        let Some(iotlb) = &self.memory.iotlb else { return device() };
        let contents = || {
            let mut granules = [[0; 0x100]; WATCHED];
            self.memory.regions.read_slice(granules.as_flattened_mut(), GuestAddress(0)).unwrap();
            granules
        };
        let (before, result, after) = (contents(), device(), contents());
        for (at, _) in (0..).zip(before.iter().zip(&after)).filter(|(_, (old, new))| old != new) {
            let address = (at * GRANULE) ^ GRANULE;
            assert!(
                iotlb.translate(address, Permissions::Write).is_some(),
                "{address:#x} was written"
            );
        }
        result
    }
}
