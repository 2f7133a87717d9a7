//! From the guest to the TAP (virtio 1.2, 5.1.6.2). `event_loop` calls [`Tx::poll`].
//!
//! Each round takes a batch of chains, has the kernel copy them straight from the guest's memory,
//! and publishes them. With coalescing, a run of frames goes in one write, from the merger's copy.
//! On a tenant's card, each frame's head is copied first, judged by the filter, and sent from that copy.
//! While the TAP's send buffer is full or a limit is used up, the chains stay in the guest's ring.
//!
//! Invariant: each chain is completed once, in order, and its frame is either sent or counted as
//! dropped.

mod chains;
mod filter;
mod heads;
mod singles;
mod tally;

use std::io;
use std::time::Instant;

use probe::probe;

use self::{chains::Chains, filter::Filter, singles::Singles, tally::Tally};
use super::pair_config::PairConfig;
use super::turn::{TURN, Turn};
use crate::logging::LogLimiter;
use crate::offload::Merger;
use crate::rate_limit::{TokenCache, Traffic};
use crate::ring::Ring;
use crate::stats::TxStats;
use crate::tap_io::QueueIo;

/// Which of the two sends the next batch.
#[derive(Clone, Copy)]
enum Sender {
    Singles,
    Chains,
}

pub struct Tx<'a> {
    pair: usize,
    ring: Ring<'a>,
    singles: Singles<'a>,
    chains: Chains,
    filter: Option<Filter>,
    max_batch: usize,
    /// The TAP had no room, and has not been reported writable since. The wait is counted up to then.
    blocked: Option<Instant>,
    tokens: TokenCache,
    /// Frames wait for the limit on the rate until then.
    deadline: Option<Instant>,
    stats: &'a TxStats,
    warnings: &'a LogLimiter,
}

impl<'a> Tx<'a> {
    pub fn new(
        pair: usize,
        ring: Ring<'a>,
        config: &PairConfig,
        max_batch: usize,
        merger: Merger,
        stats: &'a TxStats,
        warnings: &'a LogLimiter,
    ) -> Self {
        let tokens = TokenCache::new(&config.limits.from_guest, Instant::now());
        Self {
            pair,
            ring,
            singles: Singles::new(config.tenant.is_some()),
            chains: Chains::new(config, tokens.counts_segments(), merger),
            filter: config.tenant.clone().map(Filter::new),
            max_batch,
            blocked: None,
            tokens,
            deadline: None,
            stats,
            warnings,
        }
    }

    pub fn poll(&mut self, mut now: Instant, tap: &mut QueueIo) -> io::Result<Turn> {
        let _translations = self.ring.begin_turn();
        let mut total = Traffic::default();
        self.count_wait();
        self.deadline = None;
        while self.blocked.is_none() && !total.reaches(TURN) {
            let Some(sender) = self.next_batch() else { break };
            self.ring.suppress_kicks();
            if total.frames > 0 {
                now = Instant::now();
            }
            let quota = self.tokens.quota(now);
            self.deadline = quota.err();
            let Ok(quota) = quota else { break };

            let mut tally = Tally::new(&self.stats.queue, self.warnings);
            self.filter.iter_mut().for_each(|filter| filter.begin_batch(now));
            self.send(sender, tap, quota, &mut tally)?;
            self.filter.iter_mut().for_each(Filter::end_batch);
            if tally.blocked {
                self.blocked = Some(Instant::now());
                self.stats.sndbuf_waits.add(1);
            }
            let cost = tally.finish();
            self.tokens.spend(cost, now);
            self.ring.publish();
            probe!(vhost_user_tap, tx_batch, self.pair, cost.frames);
            total += cost;
        }
        Ok(Turn::after(total))
    }

    fn send(
        &mut self,
        sender: Sender,
        tap: &mut QueueIo,
        quota: Traffic,
        tally: &mut Tally<'_>,
    ) -> io::Result<()> {
        if let Sender::Singles = sender {
            if self.singles.choose_batch(quota, self.filter.as_mut()) {
                return self.singles.send(&mut self.ring, tap, tally);
            }
            self.ring.pop(self.max_batch);
        }
        self.chains.choose_batch(&self.ring, quota, self.filter.as_mut());
        self.chains.send(&mut self.ring, tap, tally)
    }

    /// Returns `None` if the guest has nothing to send.
    fn next_batch(&mut self) -> Option<Sender> {
        let frames = self.ring.backlog();
        if frames == 0 {
            return None;
        }
        if self.chains.begin_batch(frames)
            && let Some(count) = self.singles.peek(&mut self.ring, self.max_batch)
        {
            return (count > 0).then_some(Sender::Singles);
        }
        self.ring.pop(self.max_batch - self.ring.chains().len());
        (!self.ring.chains().is_empty()).then_some(Sender::Chains)
    }

    pub fn ring(&self) -> &Ring<'a> {
        &self.ring
    }

    pub fn awaits_tap(&self) -> bool {
        self.blocked.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn tap_became_writable(&mut self) {
        self.count_wait();
        self.blocked = None;
    }

    fn count_wait(&mut self) {
        if let Some(since) = &mut self.blocked {
            let now = Instant::now();
            self.stats.sndbuf_wait_ns.add_time(now - std::mem::replace(since, now));
        }
    }

    /// Before sleeping, asks the guest for a kick and checks the ring again. Returns true if there
    /// is no need to wait.
    pub fn request_kick(&mut self) -> bool {
        self.blocked.is_none()
            && self.deadline.is_none()
            && self.ring.request_kick(self.ring.next_avail(), 1)
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        self.count_wait();
    }
}

#[cfg(test)]
mod tests;
