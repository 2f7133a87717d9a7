//! When the TAP is read: the stop and the wake of intake.
//!
//! Intake stops when no further frame may wait in the backend. That leaves the rest in the TAP,
//! where the kernel's backpressure sees them. It wakes when there is room, and at most half a batch
//! still waits.

use std::time::Duration;

use super::timers::{Time, Timer, TimerTable};

/// How long new frames may gather in the TAP. A ring of 1,000 holds 2 million a second for so long.
pub const READ_DELAY: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Intake {
    /// The TAP was empty, and has not been reported readable since.
    #[default]
    Empty,
    /// The TAP was empty, and its frames would only join a backlog. A wake-up for each would cost
    /// more than the frame, so they are read at the next delivery, or at [`Timer::Read`].
    Deferred,
    Open,
    /// The TAP may have frames, and they would have no place to wait.
    Stopped,
}

/// The places in the backend where frames may wait.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub frames: usize,
    /// So few frames wait that a stopped intake should wake.
    pub is_worth_waking: bool,
}

impl Intake {
    pub fn on_tap_readable(&mut self) {
        if *self == Self::Empty {
            *self = Self::Open;
        }
    }

    /// A batch has emptied the TAP. With `defer`, the next frames are left to gather there.
    pub fn on_tap_empty(&mut self, now: Time, defer: bool, timers: &mut TimerTable) {
        if defer {
            *self = Self::Deferred;
            timers.set(Timer::Read, now + READ_DELAY);
        } else {
            *self = Self::Empty;
        }
    }

    /// Returns how many frames the next batch may read. It is `delivering` if that batch may offer
    /// frames to the guest.
    pub fn stop_or_wake(&mut self, room: Room, delivering: bool, timers: &mut TimerTable) -> usize {
        if *self == Self::Deferred
            && (delivering || room.frames == 0 || !timers.is_running(Timer::Read))
        {
            timers.stop(Timer::Read);
            *self = Self::Open;
        }
        if *self == Self::Stopped && room.is_worth_waking && room.frames > 0 {
            *self = Self::Open;
        }
        if *self == Self::Open && room.frames == 0 {
            *self = Self::Stopped;
        }
        if *self == Self::Open { room.frames } else { 0 }
    }
}
