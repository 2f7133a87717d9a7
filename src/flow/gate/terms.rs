//! What the gate is told, and what it answers.

use std::num::NonZeroU8;
use std::time::{Duration, Instant};

use super::LimitMode;
use crate::stats::DropReason;

/// The settings of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rules {
    /// The most frames in a batch, and the most that are held.
    pub batch: NonZeroU8,
    pub limit: LimitMode,
    pub backlog: Backlog,
    pub stall_timeout: Option<Duration>,
}

impl Rules {
    pub fn batch(&self) -> usize {
        self.batch.get().into()
    }
}

/// Where the frames belong that the guest cannot take yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backlog {
    /// In the qdisc, by the kernel's backpressure. There they hold their senders.
    Qdisc,
    /// In the TAP's ring, which drops when it is full.
    TapRing,
    FairQueue,
}

/// What one batch may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grant {
    /// The most frames to read from the TAP.
    pub intake: usize,
    /// The most frames to give to the guest.
    pub delivery: usize,
    /// The frame that reaches this many bytes is the last for the guest.
    pub bytes: usize,
    /// Frames that are too long for the guest's buffers are given up, until one fits.
    pub skip_misfits: bool,
    pub surplus: Surplus,
}

/// What becomes of the frames that the guest does not take in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Surplus {
    /// They wait in their order, and none is dropped.
    Hold,
    /// They go to the fair queue, which may drop them.
    Queue,
    Discard(DropReason),
}

/// What the worker sleeps on when nothing is granted. The first of these to come ends the sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wait {
    /// A frame in the TAP.
    pub tap: bool,
    pub kick: Option<Kick>,
    pub deadline: Option<Instant>,
}

/// When the guest should wake the worker, counted from the last [`Progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kick {
    NextBuffer,
    /// Once it has taken this many frames.
    Taken(usize),
}

/// The outcome of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Batch {
    /// The frames read from the TAP.
    pub read: usize,
    /// The TAP was found empty.
    pub drained: bool,
    /// Its frames are large at present.
    pub bulk: bool,
    /// The frames given to the guest, and their bytes.
    pub delivered: usize,
    pub bytes: usize,
    /// The next one did not fit the guest's buffers.
    pub shortage: Option<Shortage>,
    /// The frames that wait now.
    pub waiting: usize,
}

/// What the guest had when a frame did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shortage {
    NoBuffer,
    /// A shorter frame might have fitted.
    TooFew,
    /// A frame that waits behind it would have fitted.
    InTheWay,
}

/// What the guest has done since the last look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Progress {
    /// The frames that it has taken from its ring.
    pub taken: usize,
    /// It has posted buffers.
    pub refilled: bool,
    /// It shows that it has seen every frame, and waits for the next.
    pub caught_up: bool,
    /// It has replaced every buffer that it was given.
    pub replenished: bool,
}

/// What the gate is doing, in short. The numbers are those of the probe `gate`, and so must stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Open = 0,
    AtLimit = 1,
    OutOfBuffers = 2,
    AtRate = 3,
    NoRing = 4,
    Slow = 5,
    Stalled = 6,
}
