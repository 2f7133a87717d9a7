//! How many frames a batch reads, and where to.

use serde::{Deserialize, Serialize};

use super::{Batch, Surplus};

/// Above this mean frame size, a second copy costs more than a system call for each frame.
const BULK: usize = 8192;
/// Fewer such frames than a guest's ring holds, or intake would outrun a guest that keeps up.
const BULK_BATCH: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BatchSize {
    /// Doubles after a full batch, and falls back after a short one, since a read in vain is not free.
    next: usize,
    /// The usual length of a frame from the TAP.
    len: usize,
    /// Moving sums: the frames that segmenting has added, and those read meanwhile.
    added: usize,
    read: usize,
}

impl BatchSize {
    pub fn complete(&mut self, batch: &Batch, most: usize) {
        if batch.drained || batch.read > 0 {
            let next = if batch.drained { batch.read } else { 2 * self.next.max(1) };
            self.next = next.min(most);
        }
        if let Some(len) = batch.read_bytes.checked_div(batch.read) {
            self.len = (7 * self.len + len) / 8;
            self.added = self.added * 7 / 8;
            self.read = 8 * batch.read + if self.added > 0 { self.read * 7 / 8 } else { 0 };
        }
        self.added += 8 * batch.added;
    }

    /// How many frames for the guest a frame from the TAP has lately been.
    pub fn segments(&self) -> usize {
        if self.added < self.read { 1 } else { 1 + self.added / self.read.max(1) }
    }

    /// The usual length of a frame for the guest.
    pub fn frame_len(&self) -> usize {
        (self.len / self.segments()).max(1)
    }

    pub fn is_bulk(&self) -> bool {
        self.len > BULK || self.segments() > 1
    }

    /// The reads into slots, or else into the guest, with `room` for frames and a quota of `bytes`.
    pub fn reads(&self, room: usize, surplus: Surplus, bytes: usize) -> (usize, usize) {
        // What is read to be held should not have to wait long.
        let most = match (surplus, self.len > BULK) {
            (Surplus::Hold, true) => 1,
            (Surplus::Hold, false) => bytes / self.len.max(1),
            (_, true) => BULK_BATCH,
            (_, false) => usize::MAX,
        };
        let direct = if self.len > BULK && self.segments() == 1 { room } else { 0 };
        (room.div_ceil(self.segments()).min(self.next.min(most).max(1)), direct)
    }
}
