//! What the kernel cannot tell about a device that has been set up.

use crate::packet::Offloads;

pub struct History {
    /// The attached pairs, in the kernel's order.
    pub attached: Vec<usize>,
    /// The offloads that the kernel has accepted.
    pub supported: Offloads,
    pub early_drops: EarlyDrops,
    pub earlier_drops: DropsAtStart,
    /// The send buffer that the queues had before `--sndbuf`.
    pub found_sndbuf: Option<i32>,
}

/// The frames that the kernel has dropped while the backend had a filter on the TAP.
#[derive(Clone, Copy, Debug, Default)]
pub struct EarlyDrops {
    /// Under the filters that have been removed again.
    pub past: u64,
    /// The device's count of drops when the present filter came, if that could be learnt.
    pub drops_before: Option<u64>,
}

impl EarlyDrops {
    /// All of them, given the device's count of `drops` now.
    pub(super) fn total(self, drops: Option<u64>) -> u64 {
        let present = drops.zip(self.drops_before).map(|(now, before)| now.saturating_sub(before));
        self.past.saturating_add(present.unwrap_or(0))
    }
}

/// The device's counts when it was opened.
#[derive(Clone, Copy, Debug)]
pub struct DropsAtStart {
    pub tx: u64,
    pub rx: u64,
}
