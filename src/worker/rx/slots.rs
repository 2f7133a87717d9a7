//! Where a batch of frames lands when it is read.
//!
//! A frame's length is not known before it is read, so each slot has room for the largest. Unless
//! io_uring has pinned them, only the pages that frames touch take memory. The slots used last are
//! used first.

use std::io;
use std::ops::Range;
use std::time::Instant;

use vm_memory::VolatileSlice;

use super::delay::ReadTimes;
use crate::packet::{HEADER_LEN, MAX_FRAME};
use crate::tap_io::{Outcome, QueueIo};

/// More than the largest frame, so that a truncated one shows as too big; and not a multiple of the
/// page size, so that the slots' first lines fall into different cache sets.
pub const SLOT: usize = (HEADER_LEN + MAX_FRAME + 1).next_multiple_of(64);

#[derive(Clone, Copy)]
struct Slot {
    offset: usize,
    /// That of its frame, if it has one.
    len: usize,
}

/// Frames with their 12-byte header, oldest first.
pub struct Slots {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
    /// Those of `slots` that have a frame.
    used: Range<usize>,
    /// It may still have those of frames that have gone.
    read_times: ReadTimes,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        let slots = (0..count).map(|slot| Slot { offset: slot * SLOT, len: 0 }).collect();
        Self { bytes: vec![0; count * SLOT], slots, used: 0..0, read_times: ReadTimes::default() }
    }

    pub fn memory(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    pub fn len(&self) -> usize {
        self.used.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() == self.slots.len()
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.slots[self.used.clone()].iter().map(|slot| slot.len)
    }

    /// Moves the slots that have been freed behind the used ones.
    fn compact(&mut self) {
        self.slots[..self.used.end].rotate_left(self.used.start);
        self.used = 0..self.len();
        self.read_times.retain_newest(self.len());
    }

    /// Tries `count` reads, or one for each free slot if those are fewer, and returns their
    /// outcomes.
    pub fn fill<'io>(
        &mut self,
        now: Instant,
        tap: &'io mut QueueIo,
        count: usize,
    ) -> io::Result<&'io [Outcome]> {
        self.compact();
        let (bytes, free) =
            (VolatileSlice::from(&mut self.bytes[..]), &mut self.slots[self.used.end..]);
        let mut batch = tap.batch();
        batch.push_each(
            free.iter().take(count).map(|slot| bytes.subslice(slot.offset, SLOT).expect("a slot")),
        );
        let (outcomes, mut filled) = (batch.read()?, 0);
        for (index, outcome) in outcomes.iter().enumerate() {
            if let Ok(len) = outcome {
                free[index].len = *len as usize;
                // A read in vain has left a gap.
                if filled < index {
                    free.swap(filled, index);
                }
                filled += 1;
            }
        }
        self.used.end += filled;
        self.read_times.push(now, filled);
        Ok(outcomes)
    }

    /// Frees those of the newest `count` frames that are not `wanted`, and returns how many.
    pub fn retain_newest(&mut self, count: usize, wanted: impl Fn(&[u8]) -> bool) -> usize {
        let (start, end) = (self.used.end - count, self.used.end);
        self.used.end = start;
        for index in start..end {
            let Slot { offset, len } = self.slots[index];
            if wanted(&self.bytes[offset..offset + len]) {
                self.slots.swap(self.used.end, index);
                self.used.end += 1;
            }
        }
        self.read_times.retain_oldest(self.len());
        end - self.used.end
    }

    /// When the oldest frame was read.
    pub fn front_read_at(&mut self) -> Option<Instant> {
        self.read_times.retain_newest(self.len());
        self.read_times.oldest()
    }

    pub fn front(&mut self) -> Option<&mut [u8]> {
        self.get(0)
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> Option<&mut [u8]> {
        let Slot { offset, len } = *self.slots[self.used.clone()].get(index)?;
        Some(&mut self.bytes[offset..offset + len])
    }

    /// Frees the slots of the oldest frames.
    pub fn pop(&mut self, count: usize) {
        self.used.start += count.min(self.len());
    }

    /// The same for frames that have been delivered.
    pub fn pop_into(&mut self, count: usize, in_ring: &mut ReadTimes) {
        self.read_times.retain_newest(self.len());
        self.used.start += count.min(self.len());
        self.read_times.pop(count, |read_at, frames| in_ring.push(read_at, frames));
    }

    /// Adds the frame that `write` puts into a slot, if one is free. It returns the frame's length.
    pub fn push(&mut self, now: Instant, write: impl FnOnce(&mut [u8]) -> usize) {
        self.compact();
        if let Some(slot) = self.slots.get_mut(self.used.end) {
            slot.len = write(&mut self.bytes[slot.offset..][..SLOT]);
            self.used.end += 1;
            self.read_times.push(now, 1);
        }
    }

    pub fn clear(&mut self) {
        self.pop(self.len());
    }
}
