//! How many frames a batch reads, and where to.

use super::types::BatchOutcome;

/// Above this mean frame size, a second copy costs more than a system call for each frame.
const BULK: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BatchSize {
    /// Doubles after a full batch, and falls back after a short one: a read in vain is not free.
    pub(super) next: usize,
    /// The usual length of a frame from the TAP.
    pub(super) len: usize,
    /// Moving sums: the frames that segmenting has added, and those read meanwhile.
    pub(super) added: usize,
    pub(super) read: usize,
}

impl BatchSize {
    pub fn on_batch(&mut self, batch: &BatchOutcome<'_>, most: usize) {
        if batch.tap_empty {
            self.next = batch.read.frames;
        } else if batch.read.frames > 0 {
            self.next = most.min(2 * self.next.max(1));
        }
        if let Some(len) = batch.read.bytes.checked_div(batch.read.frames) {
            self.len = (7 * self.len + len) / 8;
            self.added = self.added * 7 / 8;
            let earlier = if self.added > 0 { self.read * 7 / 8 } else { 0 };
            self.read = earlier + 8 * batch.read.frames;
        }
        self.added += 8 * batch.waiting.added;
    }

    /// How many frames for the guest a frame from the TAP has lately been.
    pub fn segments(&self) -> usize {
        if self.added < self.read { 1 } else { 1 + self.added / self.read.max(1) }
    }

    pub fn is_bulk(&self) -> bool {
        self.len > BULK
    }

    /// Whether to read straight into the guest's buffers.
    pub fn is_direct(&self) -> bool {
        self.is_bulk() && self.segments() == 1
    }

    /// The reads into slots, if those should come to about `bytes` at most.
    pub fn reads(&self, bytes: usize) -> usize {
        if self.is_bulk() { 1 } else { self.next.min(bytes / self.len.max(1)).max(1) }
    }
}
