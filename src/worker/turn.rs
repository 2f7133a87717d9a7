//! How much one direction may do before the other has its turn.

use crate::rate_limit::Traffic;

/// vhost-net's `VHOST_NET_PKT_WEIGHT` and `VHOST_NET_WEIGHT`.
pub const TURN: Traffic = Traffic { frames: 256, bytes: 512 << 10, segments: usize::MAX };

/// How a direction's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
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
