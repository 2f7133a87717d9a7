//! What became of the frames of one batch. Each is counted once, as sent or under a reason.

use std::io;

use nix::errno::Errno;

use crate::logging::LogLimiter;
use crate::rate_limit::Traffic;
use crate::ring::Chain;
use crate::stats::{DropReason, QueueStats};
use crate::tap_io::Outcome;

pub struct Tally<'s> {
    stats: &'s QueueStats,
    warnings: &'s LogLimiter,
    sent: Traffic,
    dropped: Traffic,
    /// The TAP had no room for some frame.
    pub blocked: bool,
}

impl<'s> Tally<'s> {
    pub fn new(stats: &'s QueueStats, warnings: &'s LogLimiter) -> Self {
        let (sent, dropped) = Default::default();
        Self { stats, warnings, sent, dropped, blocked: false }
    }

    /// Counts the writes that succeeded, and returns how many.
    pub fn wrote(&self, outcomes: &[Outcome]) -> usize {
        let writes = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
        self.stats.trips.add(writes);
        writes
    }

    pub fn sent(&mut self, frames: Traffic) {
        self.sent += frames;
    }

    /// Counts a frame by the outcome of its write. Returns false if it had none, and so must wait.
    #[inline]
    pub fn outcome(&mut self, cost: Traffic, outcome: Option<&Outcome>) -> io::Result<bool> {
        match outcome {
            Some(Ok(_)) => self.sent(cost),
            Some(Err(Errno::EBADFD)) => return Err(Errno::EBADFD.into()),
            Some(Err(Errno::EIO)) => self.drop_frame(cost, cost.bytes, DropReason::LinkDown),
            Some(Err(_)) => self.drop_frame(cost, cost.bytes, DropReason::Refused),
            None => self.blocked = true,
        }
        Ok(outcome.is_some())
    }

    /// Counts a chain that was not offered to the kernel.
    #[cold]
    pub fn refused(&mut self, cost: Traffic, chain: &Chain, reason: DropReason) {
        match chain.error {
            Some(error) => {
                self.warnings.warn(format_args!("dropped a frame from the guest: {error}"))
            }
            None if reason == DropReason::QueueDisabled => {}
            None => return self.drop_frame(cost, chain.len, reason),
        }
        self.count_drop(cost, reason);
    }

    #[cold]
    fn drop_frame(&mut self, cost: Traffic, len: usize, reason: DropReason) {
        self.warnings.warn(format_args!("dropped {len} bytes from the guest: {reason}"));
        self.count_drop(cost, reason);
    }

    fn count_drop(&mut self, cost: Traffic, reason: DropReason) {
        self.stats.dropped(reason, 1);
        self.dropped += cost;
    }

    /// Returns what the batch costs under the limits.
    pub fn finish(mut self) -> Traffic {
        self.stats.delivered(self.sent.frames, self.sent.bytes);
        self.sent += self.dropped;
        self.stats.took_batch(self.sent.frames);
        self.sent
    }
}
