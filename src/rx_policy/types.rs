//! What the policy is told, and what it answers.

use std::num::NonZeroU16;
use std::time::Duration;

use super::timers::Time;
use crate::aqm::FlowLoads;
use crate::packet::Signature;
use crate::rate_limit::Traffic;
use crate::stats::{DropReason, StopReason};

/// The options that concern the policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rules {
    /// The most frames in a batch, and the most that are held.
    pub batch: usize,
    pub limit: LimitMode,
    pub backlog: Backlog,
    /// A backlog that the limit on the rate causes belongs in the fair queue.
    pub queue_at_rate: bool,
    pub stall_timeout: Option<Duration>,
    /// The TAP has no room for frames to gather in, so no read is deferred.
    pub reads_at_once: bool,
}

impl Rules {
    /// Whether a backlog goes to the fair queue, `at_rate` or not.
    pub fn queues(&self, at_rate: bool) -> bool {
        self.backlog == Backlog::FairQueue || (at_rate && self.queue_at_rate)
    }
}

/// The value of `--rx-limit`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum LimitMode {
    Auto,
    #[default]
    Off,
    /// Exceeded only as far as the driver needs in order to go on.
    Fixed(NonZeroU16),
}

/// Where the frames belong that the guest cannot take yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Backlog {
    /// In the qdisc, by the kernel's backpressure. There they hold their senders.
    #[default]
    Qdisc,
    /// In the TAP's ring, which drops when it is full.
    TapRing,
    FairQueue,
}

/// An RX ring, at its start.
#[derive(Clone, Copy, Debug)]
pub struct NewRing {
    pub size: u16,
    pub event_idx: bool,
    /// The available index of the first buffer that no device has used.
    pub next_avail: u16,
    /// No device has used any of its buffers.
    pub unused: bool,
}

/// What the guest shows in its RX ring.
#[derive(Clone, Copy, Debug)]
pub struct RingView {
    pub avail_index: u16,
    /// Its event index says that it has seen every frame, and waits for the next.
    pub caught_up: bool,
}

/// What all limits on rates allow, or when they will allow a frame again.
pub type Quota = Result<Traffic, Time>;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    pub deadline: Option<Time>,
}

/// The guest should kick once it has posted so many `buffers` after the available index `seen`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kick {
    pub seen: u16,
    pub buffers: u16,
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

/// The outcome of a batch.
#[derive(Clone, Debug, Default)]
pub struct BatchOutcome<'b> {
    /// What was read from the TAP, and whether that was found empty.
    pub read: Traffic,
    pub tap_empty: bool,
    /// What the guest got, and how many of its buffers each of those frames filled.
    pub delivered: Traffic,
    pub buffers: &'b [u16],
    /// The first waiting frame was delivered or dropped.
    pub head_moved: bool,
    /// The next frame did not fit the guest's buffers.
    pub shortage: Option<Shortage>,
    pub waiting: WaitingReport,
}

/// The frames that wait in the backend, and what has happened to them since the last report.
#[derive(Clone, Debug, Default)]
pub struct WaitingReport {
    pub frames: usize,
    /// The frames that segmenting has added.
    pub added: usize,
    /// The fair queue has had frames.
    pub queued: bool,
    /// The load of each flood that the policy watches, in its order.
    pub floods: FlowLoads,
    /// Another flow has filled the fair queue.
    pub overflowed: Option<Signature>,
}

/// What the guest had when a frame did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shortage {
    NoBuffer,
    /// A shorter frame would have fitted, and this rule has kept the frame.
    TooFew(OversizeRule),
}

/// How the guest is doing. `watchdog` has the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Health {
    #[default]
    Normal,
    /// It takes too few frames to hold senders back for, so its backlog goes to the fair queue.
    Slow,
    /// It takes no frames, so all are discarded that do not fit the buffers that it has left.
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
