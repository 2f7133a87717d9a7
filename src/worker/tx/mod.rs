//! From the guest to the TAP (virtio 1.2, 5.1.6.2). `event_loop` calls [`Tx::poll`].
//!
//! Each round takes a batch of chains, has the kernel copy them straight from the guest's memory,
//! and publishes them. With coalescing, a run of frames goes in one write, from the merger's copy.
//! While the TAP's send buffer is full or a limit is used up, the chains stay in the guest's ring.
//!
//! Invariant: each chain is completed once, in order, and its frame is either sent or counted as
//! dropped.

mod head;

use std::io;
use std::time::Instant;

use nix::errno::Errno;
use probe::probe;
use vm_memory::VolatileSlice;

use self::head::Head;
use super::pair_config::PairConfig;
use super::turn::{Turn, Work};
use crate::logging::LogLimiter;
use crate::offload::{Frames, Merger, Role};
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::{TokenCache, Traffic};
use crate::ring::{Chain, Ring};
use crate::stats::{DropReason, TxStats};
use crate::tap_io::{Batch, Outcome, QueueIo};

/// A chain in a batch.
#[derive(Clone, Copy)]
struct Outgoing {
    chain: Chain,
    first_slice: usize,
    /// Why it is not even offered to the kernel.
    refusal: Option<DropReason>,
    /// What it costs under the limits, which is never more than a frame may.
    cost: Traffic,
}

struct InRing<'t, 'a> {
    ring: &'t Ring<'a>,
    batch: &'t [Outgoing],
}

impl Frames for InRing<'_, '_> {
    fn lens(&self) -> impl Iterator<Item = Option<usize>> {
        self.batch.iter().map(|frame| frame.refusal.is_none().then_some(frame.chain.len))
    }

    fn copy(&self, frame: usize, offset: usize, to: &mut [u8]) {
        self.ring.copy_out(self.batch[frame].first_slice, offset, to);
    }
}

pub struct Tx<'a> {
    pair: usize,
    ring: Ring<'a>,
    header_len: usize,
    discard: bool,
    filtered: bool,
    batch: Vec<Outgoing>,
    /// One for each frame of the batch, if the backend has to look at its headers.
    heads: Vec<Head>,
    merger: Merger,
    /// What came of each frame's write, if it had one.
    outcomes: Vec<Option<Outcome>>,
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
        let (header_len, discard) = (config.format.header_len, config.discard_tx);
        let (batch, outcomes) = (Vec::with_capacity(max_batch), Vec::with_capacity(max_batch));
        Self {
            pair,
            ring,
            header_len,
            discard,
            filtered: config.filtered,
            batch,
            heads: Vec::new(),
            merger,
            outcomes,
            max_batch,
            blocked: None,
            tokens: TokenCache::new(&config.limits.from_guest, Instant::now()),
            deadline: None,
            stats,
            warnings,
        }
    }

    pub fn poll(&mut self, tap: &mut QueueIo) -> io::Result<Turn> {
        let mut total = Work::default();
        self.count_wait();
        while self.blocked.is_none() && !total.ends_turn() {
            self.ring.pop(self.max_batch - self.ring.chains().len());
            if self.ring.chains().is_empty() {
                break;
            }
            self.ring.suppress_kicks();
            let now = Instant::now();
            let quota = self.tokens.quota(now);
            self.deadline = quota.err();
            let Ok(quota) = quota else { break };
            self.choose_batch(quota);
            self.write_batch(tap)?;
            let cost = self.complete_batch()?;
            self.tokens.spend(cost, now);
            let work = Work::from(cost);
            self.stats.queue.took_batch(work.frames);
            self.ring.publish();
            probe!(vhost_user_tap, tx_batch, self.pair, work.frames);
            total += work;
        }
        Ok(total.into())
    }

    /// The oldest chains, as far as the turn and `quota` allow.
    fn choose_batch(&mut self, quota: Traffic) {
        let (mut first_slice, mut total) = (0, Traffic::default());
        let copies_heads = self.filtered || self.tokens.counts_segments();
        self.batch.clear();
        self.heads.clear();
        for &chain in self.ring.chains() {
            let len = chain.len.saturating_sub(self.header_len).min(MAX_FRAME);
            let (mut refusal, mut cost) = (self.refusal(&chain), Traffic::frame(len, 1));
            if copies_heads {
                let copy = |offset, to: &mut [u8]| self.ring.copy_out(first_slice, offset, to);
                let head = Head::new(self.header_len, len, copy);
                if self.filtered && !head.has_checksum_in_place() {
                    refusal.get_or_insert(DropReason::Offload);
                }
                cost.segments = if refusal.is_none() { head.segments(len) } else { 1 };
                self.heads.push(head);
            }
            self.batch.push(Outgoing { chain, first_slice, refusal, cost });
            first_slice += chain.slices;
            total += cost;
            if total.reaches(quota) || Work::from(total).ends_turn() {
                break;
            }
        }
    }

    fn write_batch(&mut self, tap: &mut QueueIo) -> io::Result<()> {
        let (roles, merged) = self.merger.merge(&InRing { ring: &self.ring, batch: &self.batch });
        let (merged, mut padding) = (VolatileSlice::from(merged), [0; HEADER_LEN]);
        let padding = VolatileSlice::from(&mut padding[self.header_len..]);
        let (mut writes, mut slices) = (tap.batch(), self.ring.slices());
        let mut heads = self.heads.iter_mut();
        for (frame, role) in self.batch.iter().zip(roles) {
            let mut parts = slices.by_ref().take(frame.chain.slices);
            match (role, heads.next()) {
                (Role::Leads(run), _) => writes.push(merged.subslice(run.start, run.len())),
                (Role::Follows(_), _) => {}
                (Role::Alone, _) if frame.refusal.is_some() => {}
                (Role::Alone, None) => push(&mut writes, &mut parts, padding),
                (Role::Alone, Some(head)) => {
                    writes.push(head.followed_by(&mut parts, self.header_len))
                }
            }
            parts.for_each(drop);
        }

        let outcomes = writes.write()?;
        self.stats.queue.trips.add(outcomes.iter().filter(|outcome| outcome.is_ok()).count());
        let mut outcomes = outcomes.iter().copied();
        self.outcomes.clear();
        for (frame, role) in self.batch.iter().zip(roles) {
            self.outcomes.push(match role {
                Role::Follows(first) => self.outcomes[*first],
                _ if frame.refusal.is_some() => None,
                Role::Alone | Role::Leads(_) => outcomes.next(),
            });
        }
        Ok(())
    }

    /// Counts and completes the frames, up to the first for which the TAP had no room.
    fn complete_batch(&mut self) -> io::Result<Traffic> {
        let mut total = Traffic::default();
        for (Outgoing { chain, refusal, cost, .. }, outcome) in
            self.batch.iter().zip(&self.outcomes)
        {
            match (refusal, outcome) {
                (Some(reason), _) => self.drop_frame(chain, *reason),
                (None, Some(Ok(_))) => self.stats.queue.delivered(chain.len - self.header_len),
                (None, Some(Err(Errno::EIO))) => self.drop_frame(chain, DropReason::LinkDown),
                (None, Some(Err(Errno::EBADFD))) => return Err(Errno::EBADFD.into()),
                (None, Some(Err(_))) => self.drop_frame(chain, DropReason::Refused),
                (None, None) => {
                    self.blocked = Some(Instant::now());
                    self.stats.sndbuf_waits.add(1);
                    break;
                }
            }
            self.ring.complete(0);
            total += *cost;
        }
        Ok(total)
    }

    fn refusal(&self, chain: &Chain) -> Option<DropReason> {
        match chain.len.saturating_sub(self.header_len) {
            _ if chain.error.is_some() => Some(DropReason::BadChain),
            _ if self.discard => Some(DropReason::QueueDisabled),
            ..MIN_FRAME => Some(DropReason::Runt),
            MIN_FRAME..=MAX_FRAME => None,
            _ => Some(DropReason::TooBig),
        }
    }

    #[cold]
    fn drop_frame(&self, chain: &Chain, reason: DropReason) {
        self.stats.queue.dropped(reason, 1);
        match chain.error {
            Some(error) => {
                self.warnings.warn(format_args!("dropped a frame from the guest: {error}"))
            }
            None if reason == DropReason::QueueDisabled => {}
            None => self
                .warnings
                .warn(format_args!("dropped {} bytes from the guest: {reason}", chain.len)),
        }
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

/// Adds a frame to the batch, with `padding` behind a header that is shorter than the TAP's.
fn push<'m>(
    batch: &mut Batch<'_, 'm>,
    parts: impl Iterator<Item = VolatileSlice<'m>>,
    padding: VolatileSlice<'m>,
) {
    if padding.is_empty() {
        return batch.push(parts);
    }
    let mut header_left = Some(HEADER_LEN - padding.len());
    batch.push(parts.flat_map(|part| {
        match header_left.and_then(|left| part.split_at(left).ok()) {
            Some((header, rest)) => {
                header_left = None;
                [Some(header), Some(padding), Some(rest)]
            }
            None => {
                header_left = header_left.map(|left| left - part.len());
                [Some(part), None, None]
            }
        }
        .into_iter()
        .flatten()
    }));
}
