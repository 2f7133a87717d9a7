//! The guest's side of the model: a real RX ring in shared memory, and a driver that writes to it.

use std::fs::File;
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use vhost_user_backend::{VringMutex, VringT};
use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap, Permissions};

use crate::ring::DeviceMemory;
use crate::worker::{RingConfig, RingId};

/// There is room for a ring of 256. Descriptor N always has buffer N, and place N in the ring.
const TABLE: u64 = 0;
const AVAIL: u64 = 0x1000;
const USED: u64 = 0x2000;
const BUFFERS: u64 = 0x3000;
/// Where the virtio-net header says how many buffers its frame has.
const NUM_BUFFERS: u64 = 10;

/// What can keep the device from the guest's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Direct,
    Iommu,
    /// A page beyond the end of the file stands for one that has not come.
    Postcopy,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The size of the ring, and the driver's buffers: how many, and how long.
    pub size: u16,
    pub buffer_len: u32,
    /// The driver refills once this many buffers are free. Without that, a test makes its moves.
    pub refill_at: Option<u16>,
    pub event_idx: bool,
    pub memory: Memory,
}

/// The words that the device writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceWords {
    pub used: u16,
    flags: u16,
    avail_event: u16,
}

/// A driver that keeps to the rules. Its counts are of buffers, and do not wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Driver {
    pub posted: u16,
    pub taken: u16,
    pub used_event: u16,
    /// It has moved its index from here, and not yet decided whether to kick.
    deciding: Option<u16>,
    /// A kick is pending.
    pub kicked: bool,
}

impl Driver {
    /// It has not shown that it is idle.
    pub fn new() -> Self {
        Self { used_event: u16::MAX, ..Self::default() }
    }

    /// One access to the ring, if it has anything to do.
    pub fn step(mut self, shape: Shape, device: DeviceWords) -> Option<Self> {
        let free = shape.size + self.taken - self.posted;
        if let Some(old) = self.deciding.take() {
            self.kicked |= if shape.event_idx {
                (old..self.posted).contains(&device.avail_event)
            } else {
                device.flags == 0
            };
        } else if free >= shape.refill_at? {
            self.deciding = Some(self.posted);
            self.posted += free;
        } else if self.taken < device.used {
            self.taken += 1;
        } else if shape.event_idx && self.used_event != self.taken {
            self.used_event = self.taken;
        } else {
            return None;
        }
        Some(self)
    }

    /// The buffers that it will have posted if it gets all the time it wants, and no frame.
    pub fn eventual_room(mut self, shape: Shape, device: DeviceWords) -> u16 {
        while let Some(next) = self.step(shape, device) {
            self = next;
        }
        self.posted - device.used
    }
}

pub struct SharedRing {
    pub shape: Shape,
    pub memory: DeviceMemory,
    pub config: RingConfig,
    file: File,
}

impl SharedRing {
    pub fn new(shape: Shape) -> Self {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC).unwrap());
        let len = buffer_address(shape, shape.size);
        file.set_len(len).unwrap();
        let mapped = Some(FileOffset::new(file.try_clone().unwrap(), 0));
        let range = (GuestAddress(0), usize::try_from(len).unwrap(), mapped);
        let memory = DeviceMemory {
            regions: GuestMemoryMmap::from_ranges_with_files([range]).unwrap().into(),
            iotlb: (shape.memory == Memory::Iommu).then(Arc::default),
            postcopy: shape.memory == Memory::Postcopy,
        };
        let no_memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let vring = VringMutex::new(no_memory, shape.size).unwrap();
        vring.set_queue_info(TABLE, AVAIL, USED).unwrap();
        vring.set_queue_event_idx(shape.event_idx);
        vring.set_queue_ready(true);
        let (id, misses) = (RingId::unique(), Arc::default());
        let config = RingConfig { id, vring, misses, error_fd: None, log: None };
        let ring = Self { shape, memory, config, file };
        for index in 0..shape.size {
            ring.store(AVAIL + 4 + 2 * u64::from(index), index);
        }
        ring.write_descriptors(shape.buffer_len);
        ring.show(Driver::new());
        ring.grant(shape.size);
        ring
    }

    fn load(&self, address: u64) -> u16 {
        self.memory.regions.read_obj(GuestAddress(address)).unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.memory.regions.write_obj(value, GuestAddress(address)).unwrap();
    }

    /// A length of zero is a fault.
    pub fn write_descriptors(&self, len: u32) {
        let flags = VRING_DESC_F_WRITE.try_into().unwrap();
        for index in 0..self.shape.size {
            let descriptor = Descriptor::new(buffer_address(self.shape, index), len, flags, 0);
            let place = GuestAddress(TABLE + 16 * u64::from(index));
            self.memory.regions.write_obj(descriptor, place).unwrap();
        }
    }

    /// Writes the words of `driver`.
    pub fn show(&self, driver: Driver) {
        self.store(AVAIL + 2, driver.posted);
        self.store(AVAIL + 4 + 2 * u64::from(self.shape.size), driver.used_event);
    }

    fn avail_event_address(&self) -> u64 {
        USED + 4 + 8 * u64::from(self.shape.size)
    }

    pub fn device_words(&self) -> DeviceWords {
        let avail_event = self.load(self.avail_event_address());
        DeviceWords { used: self.load(USED + 2), flags: self.load(USED), avail_event }
    }

    pub fn set_device_words(&self, words: DeviceWords) {
        self.store(USED, words.flags);
        self.store(USED + 2, words.used);
        self.store(self.avail_event_address(), words.avail_event);
        // The first used element tells a ring that has never been used.
        self.store(USED + 8, words.used.min(1));
    }

    /// How many buffers the frame has that starts at this used index.
    pub fn buffers_of_frame(&self, index: u16) -> u16 {
        self.load(buffer_address(self.shape, index % self.shape.size) + NUM_BUFFERS)
    }

    /// Lets the device reach the ring itself, and its first so many `buffers`.
    pub fn grant(&self, buffers: u16) {
        let end = buffer_address(self.shape, buffers);
        if let Some(iotlb) = &self.memory.iotlb {
            iotlb.invalidate(end..u64::MAX);
            iotlb.insert(0..end, 0, Permissions::ReadWrite);
        } else if self.memory.postcopy {
            self.file.set_len(end).unwrap();
        }
        self.config.misses.resolve(|_| true);
    }

    /// Takes the translations of the ring itself away too. It must be closed.
    pub fn unmap(&self) {
        if let Some(iotlb) = &self.memory.iotlb {
            iotlb.invalidate(0..u64::MAX);
        }
    }
}

fn buffer_address(shape: Shape, index: u16) -> u64 {
    BUFFERS + u64::from(index) * u64::from(shape.buffer_len.next_multiple_of(4096))
}
