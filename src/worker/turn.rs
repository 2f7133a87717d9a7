//! How much one direction may do before the other has its turn.

use crate::rate_limit::Traffic;

/// vhost-net's `VHOST_NET_PKT_WEIGHT` and `VHOST_NET_WEIGHT`.
pub const TURN: Traffic = Traffic { frames: 256, bytes: 512 << 10, segments: usize::MAX };

/// How a direction's turn ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    #[default]
    Idle,
    /// It did all that it could.
    Worked,
    /// It has more to do.
    Yielded,
}

impl Turn {
    pub fn after(handled: Traffic) -> Self {
        if handled.frames == 0 {
            Self::Idle
        } else if handled.reaches(TURN) {
            Self::Yielded
        } else {
            Self::Worked
        }
    }
}

/// A turn of each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round {
    pub tx: Turn,
    pub rx: Turn,
}

impl Round {
    /// The busier of the two.
    pub fn turn(self) -> Turn {
        self.tx.max(self.rx)
    }

    /// Whether it has moved frames in the other direction than an `earlier` one.
    pub fn replies_to(self, earlier: Self) -> bool {
        (self.rx != Turn::Idle && earlier.tx != Turn::Idle)
            || (self.tx != Turn::Idle && earlier.rx != Turn::Idle)
    }
}
