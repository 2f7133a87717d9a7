//! How much one direction may do before the other has its turn.

use std::ops::AddAssign;

use crate::rate_limit::Traffic;

/// vhost-net's `VHOST_NET_PKT_WEIGHT` and `VHOST_NET_WEIGHT`.
const FRAMES: usize = 256;
const BYTES: usize = 512 << 10;

/// Frames handled, and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub frames: usize,
    pub bytes: usize,
}

impl Work {
    pub fn add_frame(&mut self, bytes: usize) {
        *self += Self { frames: 1, bytes };
    }

    /// A batch that moved nothing counts as a frame, so that no number of them is free.
    pub fn add_batch(&mut self, batch: Self) {
        *self += Self { frames: batch.frames.max(1), ..batch };
    }

    /// A frame that is read and delivered in one batch counts once.
    pub fn max(self, other: Self) -> Self {
        Self { frames: self.frames.max(other.frames), bytes: self.bytes.max(other.bytes) }
    }

    pub fn ends_turn(self) -> bool {
        self.frames >= FRAMES || self.bytes >= BYTES
    }
}

impl From<Traffic> for Work {
    fn from(Traffic { frames, bytes, .. }: Traffic) -> Self {
        Self { frames, bytes }
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.frames += other.frames;
        self.bytes += other.bytes;
    }
}

/// How a direction's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Idle,
    /// It did all that it could.
    Worked,
    /// It has more to do.
    Yielded,
}

impl From<Work> for Turn {
    fn from(work: Work) -> Self {
        match work.frames {
            0 => Self::Idle,
            _ if work.ends_turn() => Self::Yielded,
            _ => Self::Worked,
        }
    }
}
