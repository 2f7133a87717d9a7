//! The staging ring: where a batch of frames lands between the TAP and the guest.
//!
//! A frame's length is not known before it is read, so each slot has room for the largest. Only
//! the pages that frames touch take memory, and the slots used last are used first.

use std::collections::VecDeque;
use std::io;

use nix::errno::Errno;
use vm_memory::VolatileSlice;

use super::budget::Work;
use crate::tap::{HEADER_LEN, MAX_FRAME, QueueIo};

/// More than the largest frame, so that one cut short shows as too big; and not a multiple of the
/// page size, so that the slots' first lines fall into different cache sets.
pub const SLOT: usize = (HEADER_LEN + MAX_FRAME + 1).next_multiple_of(64);

/// The outcome of reading from the TAP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reads {
    pub work: Work,
    /// Frames that the kernel discarded, since no virtio-net header can describe them.
    pub refused: usize,
    /// The last read found the TAP empty.
    pub drained: bool,
}

/// Frames with their 12-byte header, oldest first.
pub struct Staging {
    bytes: Vec<u8>,
    /// The offset and length of each frame.
    frames: VecDeque<(usize, usize)>,
    free: Vec<usize>,
}

impl Staging {
    pub fn new(slots: usize) -> Self {
        Self {
            bytes: vec![0; slots * SLOT],
            frames: VecDeque::with_capacity(slots),
            free: (0..slots).rev().map(|slot| slot * SLOT).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    /// Reads up to `count` frames, for which there must be free slots.
    pub fn read(&mut self, tap: &mut QueueIo, count: usize) -> io::Result<Reads> {
        let bytes = VolatileSlice::from(&mut self.bytes[..]);
        let first = self.free.len() - count;
        let mut batch = tap.batch();
        for offset in self.free[first..].iter().rev() {
            batch.push(bytes.subslice(*offset, SLOT));
        }
        let mut reads = Reads::default();
        for (outcome, index) in batch.read()?.iter().zip((first..first + count).rev()) {
            reads.drained = *outcome == Err(Errno::EAGAIN);
            match *outcome {
                Ok(len) => {
                    self.frames.push_back((self.free.swap_remove(index), len));
                    reads.work.add_frame(len);
                }
                Err(Errno::EAGAIN) => {}
                Err(Errno::EINVAL) => reads.refused += 1,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(reads)
    }

    /// A free slot. What is written to it becomes a frame with `push`.
    pub fn spare(&mut self) -> &mut [u8] {
        &mut self.bytes[self.free[self.free.len() - 1]..][..SLOT]
    }

    pub fn push(&mut self, len: usize) {
        self.frames.extend(self.free.pop().map(|offset| (offset, len)));
    }

    pub fn front(&mut self) -> Option<&mut [u8]> {
        self.frames.front().map(|&(offset, len)| &mut self.bytes[offset..][..len])
    }

    pub fn pop(&mut self) {
        self.free.extend(self.frames.pop_front().map(|(offset, _)| offset));
    }

    /// Removes all frames but the first `keep`, and shows each to `take`.
    pub fn drain(&mut self, keep: usize, mut take: impl FnMut(&[u8])) {
        for (offset, len) in self.frames.drain(keep..) {
            take(&self.bytes[offset..][..len]);
            self.free.push(offset);
        }
    }
}
