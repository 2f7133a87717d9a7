//! The two queues of a virtio-net driver.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::features::{EVENT_IDX, MRG_RXBUF};
use crate::frame::Checker;
use crate::{Descriptor, Driver, Kicks, Memory, Queue, TIMEOUT};

/// Equal buffers that are used in turn, so the device must complete them in order.
struct Slots {
    /// The descriptors that a buffer takes in the ring's own table.
    stride: u16,
    count: u16,
    len: u64,
    buffers: u64,
    /// The indirect tables, and the entries of each.
    tables: Option<(u64, u64)>,
    filled: u64,
    reaped: u64,
}

impl Slots {
    fn new(queue: &Queue, indirect: bool, descriptors: usize, len: u64, most: u16) -> Self {
        let stride = if indirect { 1 } else { descriptors.try_into().unwrap() };
        let count = (queue.size / stride).min(most);
        let len = len.next_multiple_of(64);
        let allocate = |len| queue.memory.allocate(len * u64::from(count));
        let tables = indirect.then(|| (allocate(16 * descriptors as u64), descriptors as u64));
        Self { stride, count, len, buffers: allocate(len), tables, filled: 0, reaped: 0 }
    }

    /// The slot for the `nth` buffer, and its address.
    fn slot(&self, nth: u64) -> (u16, u64) {
        let slot = nth % u64::from(self.count);
        (slot.try_into().unwrap(), self.buffers + slot * self.len)
    }

    fn memory(&self) -> Range<u64> {
        self.buffers
            ..self.buffers + (self.len * u64::from(self.count)).next_multiple_of(Memory::PAGE)
    }

    fn free(&self) -> u64 {
        u64::from(self.count) - (self.filled - self.reaped)
    }

    /// Describes the next buffer as parts of the given lengths, and offers it.
    fn offer(&mut self, queue: &mut Queue, lens: impl Iterator<Item = u32>, flags: u16) {
        let (slot, mut address) = self.slot(self.filled);
        let head = slot * self.stride;
        let (table, mut index) = match self.tables {
            Some((tables, entries)) => (tables + 16 * entries * u64::from(slot), 0),
            None => (queue.table, head),
        };
        let mut lens = lens.peekable();
        while let Some(len) = lens.next() {
            let flags = flags | if lens.peek().is_some() { Descriptor::NEXT } else { 0 };
            Descriptor { address, len, flags, next: index + 1 }.store(&queue.memory, table, index);
            address += u64::from(len);
            index += 1;
        }
        if self.tables.is_some() {
            let len = 16 * u32::from(index);
            Descriptor { address: table, len, flags: Descriptor::INDIRECT, next: 0 }.store(
                &queue.memory,
                queue.table,
                head,
            );
        }
        queue.offer(head);
        self.filled += 1;
    }

    /// The address of the next used buffer, and the bytes written to it.
    fn reap(&mut self, queue: &mut Queue) -> Option<(u64, usize)> {
        let (head, len) = queue.reap()?;
        let (slot, address) = self.slot(self.reaped);
        assert!(
            self.reaped < self.filled && head == u32::from(slot * self.stride),
            "completed out of order"
        );
        self.reaped += 1;
        Some((address, len as usize))
    }
}

/// A frame that the guest has received.
#[derive(Clone, Debug, Default)]
pub struct Received {
    bytes: Vec<u8>,
    header_len: usize,
    /// The buffers that it filled.
    pub buffers: u16,
}

impl Received {
    /// Its virtio-net header.
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header_len]
    }

    /// The frame itself, or as much of it as the driver copies.
    pub fn frame(&self) -> &[u8] {
        &self.bytes[self.header_len..]
    }
}

/// The receive queue.
pub struct Rx {
    /// The ring.
    pub queue: Queue,
    /// The frames received.
    pub frames: u64,
    driver: Driver,
    slots: Slots,
    last: Received,
}

impl Rx {
    pub(crate) fn new(memory: Arc<Memory>, driver: &Driver) -> Self {
        let queue = Queue::new(memory, driver.ring_size, driver.features & EVENT_IDX != 0);
        let len = driver.rx_layout.iter().copied().map(u64::from).sum();
        let slots = Slots::new(
            &queue,
            driver.is_indirect(),
            driver.rx_layout.len(),
            len,
            driver.rx_buffers,
        );
        let last = Received { header_len: driver.header_len(), ..Received::default() };
        Self { queue, frames: 0, driver: driver.clone(), slots, last }
    }

    /// Posts all free buffers.
    pub fn refill(&mut self) {
        self.offer_free_buffers();
        self.queue.publish();
    }

    fn offer_free_buffers(&mut self) {
        for _ in 0..self.slots.free() {
            self.slots.offer(
                &mut self.queue,
                self.driver.rx_layout.iter().copied(),
                Descriptor::WRITE,
            );
        }
    }

    /// The next frame, if one is there.
    pub fn try_receive(&mut self) -> Option<&Received> {
        self.take()?;
        if self.slots.free() >= self.driver.refill_at.min(self.slots.count).into() {
            self.offer_free_buffers();
            let Kicks { after, when_empty } = self.driver.kicks;
            match self.queue.unannounced() >= after || (when_empty && self.queue.is_empty()) {
                true => self.queue.publish(),
                false => self.queue.expose(),
            }
        }
        Some(&self.last)
    }

    /// Like `try_receive`, without a refill.
    pub fn take(&mut self) -> Option<&Received> {
        let mut part = self.slots.reap(&mut self.queue)?;
        let last = &mut self.last;
        last.bytes.clear();
        last.buffers = 0;
        loop {
            let start = last.bytes.len();
            last.bytes.resize((start + part.1).min(self.driver.copied), 0);
            self.queue.memory.read(part.0, &mut last.bytes[start..]);
            last.buffers += 1;
            let expected = if last.header_len == 12 {
                u16::from_le_bytes([last.bytes[10], last.bytes[11]])
            } else {
                1
            };
            assert!(
                expected == 1 || self.driver.features & MRG_RXBUF != 0,
                "num_buffers is {expected}"
            );
            if last.buffers == expected {
                self.frames += 1;
                return Some(&self.last);
            }
            part = self.slots.reap(&mut self.queue).expect("a frame is published whole");
        }
    }

    /// The next frame, if one comes in time.
    pub fn receive_within(&mut self, timeout: Duration) -> Option<&Received> {
        if self.try_receive().is_some() {
            return Some(&self.last);
        }
        if self.driver.wait(&self.queue, timeout) { self.try_receive() } else { None }
    }

    /// The next frame.
    #[track_caller]
    pub fn receive(&mut self) -> &Received {
        self.receive_within(TIMEOUT).expect("a frame for the guest")
    }

    /// Receives `count` frames, of which none may be missing.
    #[track_caller]
    pub fn expect(&mut self, checker: &mut Checker, count: u64) {
        let gaps = checker.gaps;
        for _ in 0..count {
            checker.check(self.receive().frame());
            assert_eq!(checker.gaps, gaps, "frames were lost before the {}th", checker.frames);
        }
    }

    /// The buffers that the driver has, posted or not.
    pub fn buffers(&self) -> u16 {
        self.slots.count
    }

    /// The pages of those buffers, which it uses in turn.
    pub fn buffer_pages(&self) -> Range<u64> {
        self.slots.memory()
    }
}

/// The transmit queue.
pub struct Tx {
    /// The ring.
    pub queue: Queue,
    driver: Driver,
    slots: Slots,
}

impl Tx {
    pub(crate) fn new(memory: Arc<Memory>, driver: &Driver) -> Self {
        let queue = Queue::new(memory, driver.ring_size, driver.features & EVENT_IDX != 0);
        let slots = Slots::new(
            &queue,
            driver.is_indirect(),
            driver.tx_cuts.len() + 1,
            driver.tx_len as u64 + 12,
            u16::MAX,
        );
        Self { queue, driver: driver.clone(), slots }
    }

    /// The pages of its buffers, which it uses in turn.
    pub fn buffer_pages(&self) -> Range<u64> {
        self.slots.memory()
    }

    /// Takes back the buffers that the device is done with, and returns how many are free.
    pub fn reclaim(&mut self) -> u64 {
        while self.slots.reap(&mut self.queue).is_some() {}
        self.slots.free()
    }

    /// The frames that the device is done with.
    pub fn completed(&mut self) -> u64 {
        self.reclaim();
        self.slots.reaped
    }

    /// Queues a frame behind the first ten bytes of a header. It waits if the ring is full.
    #[track_caller]
    pub fn push(&mut self, header: [u8; 10], frame: &[u8]) {
        assert!(frame.len() <= self.driver.tx_len);
        if self.slots.free() == 0 {
            self.queue.publish();
            assert!(self.driver.wait(&self.queue, TIMEOUT), "no TX buffer came back");
            self.reclaim();
        }
        let (_, address) = self.slots.slot(self.slots.filled);
        self.queue.memory.write(address, &header);
        self.queue.memory.write(address + self.driver.header_len() as u64, frame);
        self.push_again(frame.len());
    }

    /// Changes part of the frame in the next buffer, which must be free.
    pub fn patch(&mut self, at: usize, bytes: &[u8]) {
        let (_, address) = self.slots.slot(self.slots.filled);
        self.queue.memory.write(address + (self.driver.header_len() + at) as u64, bytes);
    }

    /// Where the frame in the next buffer starts.
    pub fn next_frame_address(&self) -> u64 {
        self.slots.slot(self.slots.filled).1 + self.driver.header_len() as u64
    }

    /// Queues the frame that the next buffer still holds. That buffer must be free.
    pub fn push_again(&mut self, len: usize) {
        let total = u32::try_from(self.driver.header_len() + len).unwrap();
        let ends = self.driver.tx_cuts.iter().copied().filter(|cut| *cut < total).chain([total]);
        let lens = ends.scan(0, |start, end| Some(end - std::mem::replace(start, end)));
        self.slots.offer(&mut self.queue, lens, 0);
    }

    /// Sends a frame without offloads.
    #[track_caller]
    pub fn send(&mut self, frame: &[u8]) {
        self.push([0; 10], frame);
        self.queue.publish();
    }

    /// Waits until the device is done with all frames.
    #[track_caller]
    pub fn drain(&mut self) {
        self.queue.publish();
        while self.reclaim() < self.slots.count.into() {
            assert!(self.driver.wait(&self.queue, TIMEOUT), "the TX buffers did not come back");
        }
    }
}
