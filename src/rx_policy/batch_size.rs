//! How many frames a batch reads, and where to.

use super::types::BatchOutcome;

/// Above this mean frame size, a second copy costs more than a system call for each frame.
const BULK: usize = 8192;
/// After a frame that came alone, the next so many are presumed to be alone too. No read in vain
/// follows those: if the TAP has more, the event loop reports it readable again at once.
const LONE_READS: u8 = 15;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BatchSize {
    /// Doubles after a full batch, and falls back after a short one: a read in vain is not free.
    pub(super) next: usize,
    /// The usual length of a frame from the TAP.
    pub(super) len: usize,
    /// Moving sums: the frames that segmenting has added, and those read meanwhile.
    pub(super) added: usize,
    pub(super) read: usize,
    /// The frames since the TAP was last empty, counted up to two.
    run: usize,
    lone_reads_left: u8,
}

impl BatchSize {
    /// Returns whether the TAP counts as empty.
    pub fn on_batch(&mut self, batch: &BatchOutcome<'_>, most: usize) -> bool {
        self.measure(batch);
        if batch.tap_empty {
            let was_alone = std::mem::take(&mut self.run) + batch.read.frames == 1;
            self.lone_reads_left = if was_alone { LONE_READS } else { 0 };
            self.next = batch.read.frames;
            return true;
        }
        if batch.read.frames == 1 && self.lone_reads_left > 0 {
            self.lone_reads_left -= 1;
            return true;
        }
        if batch.read.frames > 0 {
            self.run = (self.run + batch.read.frames).min(2);
            // One frame says little, and one read is enough to look behind it.
            self.next = if self.run == 1 { 1 } else { most.min(2 * self.next.max(1)) };
        }
        false
    }

    /// Frames may have gathered. The watchdog must not take a TAP for empty that is not.
    pub fn on_delay(&mut self) {
        self.lone_reads_left = 0;
    }

    fn measure(&mut self, batch: &BatchOutcome<'_>) {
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
