//! From the guest to the TAP.
//!
//! Each round takes a batch of chains, has the kernel copy them straight from the guest's memory,
//! and publishes them. A frame that cannot be sent is counted and completed like any other.

use std::io;

use nix::errno::Errno;
use probe::probe;
use vm_memory::VolatileSlice;

use super::budget::{Turn, Work};
use super::plan::Plan;
use crate::ring::{Chain, Ring};
use crate::stats::{DropReason, QueueStats, Throttle};
use crate::tap::{Batch, HEADER_LEN, MAX_FRAME, MIN_FRAME, QueueIo};

pub struct Tx<'a> {
    pair: usize,
    ring: Ring<'a>,
    header_len: usize,
    discard: bool,
    max_batch: usize,
    /// The TAP had no room, and has not been reported writable since.
    blocked: bool,
    stats: &'a QueueStats,
    warnings: &'a Throttle,
}

impl<'a> Tx<'a> {
    pub fn new(
        pair: usize,
        ring: Ring<'a>,
        plan: &Plan,
        max_batch: usize,
        stats: &'a QueueStats,
        warnings: &'a Throttle,
    ) -> Self {
        let (header_len, discard) = (plan.format.header_len, plan.discard_tx);
        Self { pair, ring, header_len, discard, max_batch, blocked: false, stats, warnings }
    }

    pub fn poll(&mut self, tap: &mut QueueIo) -> io::Result<Turn> {
        let mut total = Work::default();
        while !self.blocked && !total.exhausts_budget() {
            self.ring.take(self.max_batch - self.ring.chains().len());
            if self.ring.chains().is_empty() {
                break;
            }
            self.ring.suppress_kicks();
            let work = self.send_batch(tap)?;
            self.stats.took_batch(work.frames);
            self.ring.publish();
            probe!(vhost_user_tap, tx_batch, self.pair, work.frames);
            total += work;
        }
        Ok(total.into())
    }

    fn send_batch(&mut self, tap: &mut QueueIo) -> io::Result<Work> {
        let mut padding = [0; HEADER_LEN];
        let padding = VolatileSlice::from(&mut padding[self.header_len..]);
        let mut batch = tap.batch();
        let (mut pieces, mut planned) = (self.ring.pieces(), Work::default());
        for chain in self.ring.chains() {
            let parts = pieces.by_ref().take(chain.pieces);
            match self.refusal(chain) {
                None => self.push(&mut batch, parts, padding),
                Some(_) => parts.for_each(drop),
            }
            planned.add_frame(chain.len);
            if planned.exhausts_budget() {
                break;
            }
        }
        drop(pieces);

        let mut outcomes = batch.write()?.iter();
        let mut work = Work::default();
        for _ in 0..planned.frames {
            let chain = self.ring.chains()[0];
            if let Some(reason) = self.refusal(&chain) {
                self.drop_frame(&chain, reason);
            } else if let Some(&outcome) = outcomes.next() {
                match outcome {
                    Ok(_) => self.stats.delivered(chain.len - self.header_len),
                    Err(Errno::EIO) => self.drop_frame(&chain, DropReason::LinkDown),
                    Err(Errno::EBADFD) => return Err(Errno::EBADFD.into()),
                    Err(_) => self.drop_frame(&chain, DropReason::Refused),
                }
            } else {
                self.blocked = true;
                break;
            }
            self.ring.complete(0);
            work.add_frame(chain.len);
        }
        Ok(work)
    }

    /// Adds a frame to the batch, with `padding` behind a header that is shorter than the TAP's.
    fn push<'m>(
        &self,
        batch: &mut Batch<'_, 'm>,
        parts: impl Iterator<Item = VolatileSlice<'m>>,
        padding: VolatileSlice<'m>,
    ) {
        if padding.is_empty() {
            return batch.push(parts);
        }
        let mut header_left = Some(self.header_len);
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

    /// Why a chain is not even offered to the kernel.
    fn refusal(&self, chain: &Chain) -> Option<DropReason> {
        match chain.len.saturating_sub(self.header_len) {
            _ if chain.defect.is_some() => Some(DropReason::BadChain),
            _ if self.discard => Some(DropReason::QueueDisabled),
            ..MIN_FRAME => Some(DropReason::Runt),
            MIN_FRAME..=MAX_FRAME => None,
            _ => Some(DropReason::TooBig),
        }
    }

    #[cold]
    fn drop_frame(&self, chain: &Chain, reason: DropReason) {
        self.stats.dropped(reason, 1);
        match chain.defect {
            Some(defect) => {
                self.warnings.warn(format_args!("dropped a frame from the guest: {defect}"))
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
        self.blocked
    }

    pub fn tap_became_writable(&mut self) {
        self.blocked = false;
    }

    /// Before sleeping, asks the guest for a kick and takes the second look. Returns true if there
    /// is no need to wait.
    pub fn request_kick(&mut self) -> bool {
        !self.blocked && self.ring.request_kick(self.ring.taken_index(), 1)
    }
}
