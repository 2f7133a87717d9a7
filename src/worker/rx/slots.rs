//! Where a batch of frames lands when it is read.
//!
//! A frame's length is not known before it is read, so each slot has room for the largest. Only
//! the pages that frames touch take memory, and the slots used last are used first.

use std::collections::VecDeque;
use std::io;

use vm_memory::VolatileSlice;

use crate::packet::{HEADER_LEN, MAX_FRAME};
use crate::tap_io::{Outcome, QueueIo};

/// More than the largest frame, so that a truncated one shows as too big; and not a multiple of the
/// page size, so that the slots' first lines fall into different cache sets.
pub const SLOT: usize = (HEADER_LEN + MAX_FRAME + 1).next_multiple_of(64);

/// Frames with their 12-byte header, oldest first.
pub struct Slots {
    bytes: Vec<u8>,
    /// The offset and length of each frame.
    frames: VecDeque<(usize, usize)>,
    free: Vec<usize>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self {
            bytes: vec![0; count * SLOT],
            frames: VecDeque::with_capacity(count),
            free: (0..count).rev().map(|slot| slot * SLOT).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.frames.iter().map(|(_, len)| *len)
    }

    /// Tries `count` reads, or one for each free slot if those are fewer, and returns their
    /// outcomes.
    pub fn fill<'io>(&mut self, tap: &'io mut QueueIo, count: usize) -> io::Result<&'io [Outcome]> {
        let bytes = VolatileSlice::from(&mut self.bytes[..]);
        let chosen = self.free.len().saturating_sub(count)..self.free.len();
        let mut batch = tap.batch();
        for offset in self.free[chosen.clone()].iter().rev() {
            batch.push(bytes.subslice(*offset, SLOT));
        }
        let outcomes = batch.read()?;
        for (outcome, index) in outcomes.iter().zip(chosen.rev()) {
            if let Ok(len) = outcome {
                self.frames.push_back((self.free.swap_remove(index), *len));
            }
        }
        Ok(outcomes)
    }

    pub fn front(&mut self) -> Option<&mut [u8]> {
        self.frames.front().map(|&(offset, len)| &mut self.bytes[offset..][..len])
    }

    pub fn pop(&mut self) {
        self.free.extend(self.frames.pop_front().map(|(offset, _)| offset));
    }

    /// Adds the frame that `write` puts into a slot, if one is free. It returns the frame's length.
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> usize) {
        if let Some(offset) = self.free.pop() {
            self.frames.push_back((offset, write(&mut self.bytes[offset..][..SLOT])));
        }
    }

    pub fn clear(&mut self) {
        self.free.extend(self.frames.drain(..).map(|(offset, _)| offset));
    }
}
