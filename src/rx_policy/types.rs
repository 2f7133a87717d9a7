//! What the policy is told, and what it answers.

use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::early_drop::Flood;
use crate::aqm::FlowLoads;
use crate::packet::Signature;
use crate::rate_limit::Traffic;
use crate::stats::{DropReason, StopReason};

/// The options that concern the policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rules {
    /// The most frames in a batch, and the most that are held.
    pub batch: usize,
    pub limit: LimitMode,
    pub backlog: Backlog,
    /// A backlog that the limit on the rate causes belongs in the fair queue.
    pub queue_at_rate: bool,
    pub stall_timeout: Option<Duration>,
    /// The TAP has no room for frames to gather in, so no read is deferred.
    #[serde(skip)]
    pub reads_at_once: bool,
}

impl Rules {
    /// Whether a backlog goes to the fair queue, `at_rate` or not.
    pub fn queues(&self, at_rate: bool) -> bool {
        self.backlog == Backlog::FairQueue || (at_rate && self.queue_at_rate)
    }
}

/// The value of `--rx-limit`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LimitMode {
    Auto,
    #[default]
    Off,
    /// Exceeded only as far as the driver needs in order to go on.
    Fixed(NonZeroU16),
}

/// Where the frames belong that the guest cannot take yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Backlog {
    /// In the qdisc, by the kernel's backpressure. There they hold their senders.
    #[default]
    Qdisc,
    /// In the TAP's ring, which drops when it is full.
    TapRing,
    FairQueue,
}

/// What the states of `vhost::rings` come to here. Frames wait for a ring that is `Stopped`, and are
/// discarded for one that is `Disabled`.
#[derive(Clone, Copy, Debug)]
pub enum RingState {
    Running { size: u16, event_idx: bool },
    Stopped,
    Disabled,
}

/// What has happened since the last decision, besides a batch.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub elapsed: Duration,
    pub tap_readable: bool,
    pub progress: Progress,
    /// The limit on the rate in bits a second, if one looks at the size of frames.
    pub rate: Option<u64>,
    /// What all limits allow, or in how long they will again.
    pub quota: Result<Traffic, Duration>,
}

/// What the guest has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Progress {
    /// The frames that it has taken from its ring.
    pub consumed: usize,
    /// It has posted buffers.
    pub refilled: bool,
    /// It shows that it has seen every frame, and waits for the next.
    pub caught_up: bool,
    /// It has replaced every buffer that it was ever given.
    pub replenished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision<'p> {
    /// Without one, the worker sleeps.
    pub budget: Option<Budget>,
    pub wait: Wait,
    pub gauges: Gauges,
    pub gso: Gso,
    pub filter: Filter<'p>,
    pub keeps_fair_queue: bool,
}

/// What one batch may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Budget {
    /// The most frames to read from the TAP: into slots, or else straight into the guest.
    pub reads: usize,
    pub direct: usize,
    /// Delivery ends with the frame that reaches this many frames, or the quota.
    pub frames: usize,
    pub quota: Traffic,
    /// This rule applies only until the batch has delivered a frame. After that it is `Keep`.
    pub oversize: OversizeRule,
    pub surplus: Surplus,
}

/// What becomes of a frame that is longer than the buffers that the guest has posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OversizeRule {
    Keep,
    /// It is dropped if one that fits waits behind it.
    DropIfInTheWay,
    Drop,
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

/// The first of these to come ends a sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wait {
    /// A frame in the TAP.
    pub tap: bool,
    pub kick: Option<Kick>,
    pub timeout: Option<Duration>,
}

/// When the guest should wake the worker, counted from the last [`Progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kick {
    NextBuffer,
    /// Once it has taken this many frames.
    Consumed(usize),
}

/// The GSO frames that may enter the TAP's ring whole. The kernel segments the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gso {
    None,
    /// Those that the guest takes whole.
    Accepted,
    /// With coalescing, also those that the backend has to segment.
    #[default]
    All,
}

/// What the kernel should drop in front of the TAP's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter<'p> {
    /// All that does not fit the guest's buffers.
    Oversize,
    Floods(&'p [Flood]),
}

/// The outcome of a batch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BatchOutcome {
    /// The frames read from the TAP, their bytes, and whether it was found empty.
    pub read: usize,
    pub read_bytes: usize,
    pub tap_empty: bool,
    /// The frames that segmenting has added.
    pub added: usize,
    pub delivered: usize,
    /// The first waiting frame was delivered or dropped.
    pub head_moved: bool,
    /// The next frame did not fit the guest's buffers.
    pub shortage: Option<Shortage>,
    /// The frames that wait now, and whether the fair queue has had any.
    pub waiting: usize,
    pub queued: bool,
    pub floods: FlowLoads,
    /// A flow that has filled the fair queue.
    pub overflowed: Option<Signature>,
}

/// What the guest had when a frame did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shortage {
    NoBuffer,
    /// A shorter frame would have fitted, and this rule has kept the frame.
    TooFew(OversizeRule),
}

/// How the guest is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Health {
    #[default]
    Normal,
    /// It has been late for the stall timeout, on and off, and not yet punctual for as long.
    Slow,
    /// It has taken no frame for the stall timeout, and has posted no buffer since.
    Stalled,
}

/// What the policy is doing, and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub health: Health,
    pub limit: Option<usize>,
    /// Why frames do not reach the guest. Some may still be read.
    pub stop: Option<StopReason>,
    pub intake_stopped: bool,
    pub has_ring: bool,
}
