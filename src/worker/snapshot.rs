//! What passes from a worker to its successor in a take-over. It is a stored format.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::rx_policy::{InFlight, Policy};
use crate::stats::PairStats;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub stats: PairStats,
    /// The frames that wait for the guest, oldest first, each behind the TAP's header.
    pub frames: Vec<ByteBuf>,
    /// From version 2 on.
    #[serde(default)]
    pub learnt: Option<Learnt>,
}

/// What the worker has learnt about its guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Learnt {
    pub policy: Policy,
    /// The time since the policy's last decision.
    pub elapsed: Duration,
    /// Of the RX ring, if that runs.
    pub in_flight: Option<InFlight>,
}
