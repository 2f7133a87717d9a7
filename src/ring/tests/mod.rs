//! A split virtqueue in anonymous memory, with the test as its driver. `worker::tx` uses it too.

mod chain;
mod queue;

use std::cell::Cell;
use std::sync::Arc;

use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap};

use super::{Access, Context, DeviceMemory, Misses, Ring};
use crate::logging::LogLimiter;
use crate::stats::PairStats;

/// A descriptor's flags (virtio 1.2, 2.7.5).
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// Guest memory, in order. It has two regions, which meet at `SECOND_REGION`.
const TABLE: u64 = 0x1000;
const AVAIL: u64 = 0x6000;
const USED: u64 = 0x7000;
const INDIRECT_TABLE: u64 = 0xa000;
const BUFFERS: u64 = 0x1_0000;
const SECOND_REGION: u64 = 0x10_0000;
pub const END_OF_MEMORY: u64 = 0x20_0000;

/// A descriptor that ends its chain, for the device to read.
pub fn readable(address: u64, len: u32) -> Descriptor {
    Descriptor::new(address, len, 0, 0)
}

fn writable(address: u64, len: u32) -> Descriptor {
    Descriptor::new(address, len, WRITE, 0)
}

fn indirect(address: u64, entries: u32) -> Descriptor {
    Descriptor::new(address, 16 * entries, INDIRECT, 0)
}

fn linked(descriptor: Descriptor, next: u16) -> Descriptor {
    Descriptor::new(descriptor.addr().0, descriptor.len(), descriptor.flags() | NEXT, next)
}

pub struct Virtqueue {
    /// The ring counts in `tx.queue`, whatever its direction.
    pub stats: PairStats,
    pub warnings: LogLimiter,
    memory: DeviceMemory,
    misses: Misses,
    vring: VringMutex,
    size: u16,
    next_descriptor: Cell<u16>,
    next_buffer: Cell<u64>,
}

impl Virtqueue {
    /// There is room for a `size` of up to 1,024.
    pub fn new(size: u16) -> Self {
        let region_len = usize::try_from(SECOND_REGION).unwrap();
        let ranges = [0, SECOND_REGION].map(|start| (GuestAddress(start), region_len));
        let regions = Arc::new(GuestMemoryMmap::from_ranges(&ranges).unwrap());
        let vring = VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), size).unwrap();
        vring.set_queue_info(TABLE, AVAIL, USED).unwrap();
        vring.set_queue_ready(true);
        Self {
            stats: PairStats::default(),
            warnings: LogLimiter::new(String::new()),
            memory: DeviceMemory { regions, ..DeviceMemory::default() },
            misses: Misses::default(),
            vring,
            size,
            next_descriptor: Cell::new(0),
            next_buffer: Cell::new(BUFFERS),
        }
    }

    /// Opens the device's side, which must be in service, for as long as `device` runs.
    pub fn serve<T>(&self, access: Access, device: impl FnOnce(Ring<'_>) -> T) -> T {
        let mut state = self.vring.get_mut();
        device(Ring::open(&mut state, self.context(access)).unwrap())
    }

    fn context(&self, access: Access) -> Context<'_> {
        Context {
            name: "test",
            memory: &self.memory,
            misses: &self.misses,
            miss_report: None,
            access,
            log: None,
            error_fd: None,
            stats: &self.stats.tx.queue,
            warnings: &self.warnings,
        }
    }

    fn faults(&self) -> u64 {
        self.stats.tx.queue.faults.get()
    }

    fn load<T: ByteValued>(&self, address: u64) -> T {
        self.memory.regions.read_obj(GuestAddress(address)).unwrap()
    }

    fn store(&self, address: u64, value: impl ByteValued) {
        self.memory.regions.write_obj(value, GuestAddress(address)).unwrap();
    }

    /// Puts `bytes` in a new buffer. A gap follows it, so that reading past its end shows.
    pub fn buffer(&self, bytes: &[u8]) -> Descriptor {
        let address = self.next_buffer.get();
        self.next_buffer.set(address + bytes.len() as u64 + 16);
        self.memory.regions.write_slice(bytes, GuestAddress(address)).unwrap();
        readable(address, bytes.len().try_into().unwrap())
    }

    /// Writes `descriptors`, as they are, to the start of the table at `address`.
    fn write_table(&self, address: u64, descriptors: &[Descriptor]) {
        for (index, descriptor) in (0..).zip(descriptors) {
            self.store(address + 16 * index, *descriptor);
        }
    }

    /// Links `descriptors` into a chain, makes it available, and returns its head.
    pub fn post(&self, descriptors: &[Descriptor]) -> u16 {
        let head = self.next_descriptor.get();
        for (position, descriptor) in descriptors.iter().enumerate() {
            let index = self.next_descriptor.get();
            let next = (index + 1) % self.size;
            let is_last = position + 1 == descriptors.len();
            let descriptor = if is_last { *descriptor } else { linked(*descriptor, next) };
            self.store(TABLE + 16 * u64::from(index), descriptor);
            self.next_descriptor.set(next);
        }
        self.post_head(head);
        head
    }

    /// Virtio 1.2, 2.7.13.2 and 2.7.13.3.
    fn post_head(&self, head: u16) {
        let index: u16 = self.load(AVAIL + 2);
        self.store(AVAIL + 4 + 2 * u64::from(index % self.size), head);
        self.set_avail_index(index.wrapping_add(1));
    }

    fn set_avail_index(&self, index: u16) {
        self.store(AVAIL + 2, index);
    }

    pub fn used_index(&self) -> u16 {
        self.load(USED + 2)
    }

    /// The head and the length of each published element from index `start` on (virtio 1.2, 2.7.8).
    pub fn used_since(&self, start: u16) -> Vec<(u16, u32)> {
        let element = |offset: u16| {
            let address = USED + 4 + 8 * u64::from(start.wrapping_add(offset) % self.size);
            (self.load::<u32>(address).try_into().unwrap(), self.load(address + 4))
        };
        (0..self.used_index().wrapping_sub(start)).map(element).collect()
    }

    /// Whether `VIRTQ_USED_F_NO_NOTIFY` is clear (virtio 1.2, 2.7.10).
    pub fn wants_kicks(&self) -> bool {
        self.load::<u16>(USED) == 0
    }
}
