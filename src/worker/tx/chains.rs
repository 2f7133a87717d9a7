//! Sends a batch of any chains: checks each, merges runs if coalescing is on, writes and completes.

use std::io;

use vm_memory::VolatileSlice;

use super::filter::Filter;
use super::heads::{Head, Heads};
use super::tally::Tally;
use crate::offload::{Frames, Merger, Role};
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::Traffic;
use crate::ring::{Chain, Ring};
use crate::stats::DropReason;
use crate::tap_io::{Outcome, QueueIo};
use crate::worker::pair_config::PairConfig;
use crate::worker::turn::TURN;

/// A chain in a batch.
#[derive(Clone, Copy)]
struct Outgoing {
    /// Its part of the ring's slices.
    first_slice: usize,
    slices: usize,
    /// What it costs under the limits, which is never more than a frame may.
    cost: Traffic,
    fate: Fate,
    /// The copy of its start, if the backend has to look at that.
    head: Option<Head>,
}

#[derive(Clone, Copy)]
enum Fate {
    /// It is not even offered to the kernel.
    Refused(DropReason),
    /// It goes with the write of this number in the batch.
    Write(usize),
}

struct InRing<'t, 'a> {
    ring: &'t Ring<'a>,
    batch: &'t [Outgoing],
    heads: Option<&'t Heads>,
    header_len: usize,
}

impl Frames for InRing<'_, '_> {
    fn lens(&self) -> impl Iterator<Item = Option<usize>> {
        self.batch
            .iter()
            .map(|frame| matches!(frame.fate, Fate::Write(_)).then_some(frame.cost.bytes))
    }

    /// What the filter has judged is never taken from the guest again.
    fn copy(&self, frame: usize, mut offset: usize, mut to: &mut [u8]) {
        let Outgoing { first_slice, head, .. } = self.batch[frame];
        if let Some((heads, head)) = self.heads.zip(head) {
            let (header, start) = heads.get(head).split_at(HEADER_LEN);
            for part in [&header[..self.header_len], start] {
                let from = part.get(offset..).unwrap_or_default();
                let (now, rest) = to.split_at_mut(from.len().min(to.len()));
                now.copy_from_slice(&from[..now.len()]);
                to = rest;
                offset = offset.saturating_sub(part.len());
            }
            offset += self.header_len + start.len();
        }
        self.ring.copy_out(first_slice, offset, to);
    }
}

pub struct Chains {
    header_len: usize,
    discard: bool,
    counts_segments: bool,
    batch: Vec<Outgoing>,
    heads: Option<Heads>,
    merger: Merger,
}

impl Chains {
    pub fn new(config: &PairConfig, counts_segments: bool, merger: Merger) -> Self {
        Self {
            header_len: config.format.header_len,
            discard: config.discard_tx,
            counts_segments,
            batch: Vec::new(),
            heads: (config.tenant.is_some() || counts_segments).then(Heads::new),
            merger,
        }
    }

    /// The ring has so many `frames`. Returns whether `singles` can send those of one descriptor.
    pub fn begin_batch(&mut self, frames: usize) -> bool {
        let is_changed = self.merger.begin_batch(frames) || self.header_len != HEADER_LEN;
        !is_changed && !self.discard && !self.counts_segments
    }

    /// Sends the chains that have been chosen, as far as the TAP allows.
    pub fn send(
        &mut self,
        ring: &mut Ring<'_>,
        tap: &mut QueueIo,
        tally: &mut Tally<'_>,
    ) -> io::Result<()> {
        let outcomes = self.write_batch(ring, tap)?;
        tally.wrote(outcomes);
        for Outgoing { cost, fate, .. } in &self.batch {
            match *fate {
                Fate::Refused(reason) => tally.refused(*cost, &ring.chains()[0], reason),
                Fate::Write(write) if tally.outcome(*cost, outcomes.get(write))? => {}
                Fate::Write(_) => break,
            }
            ring.complete(0);
        }
        Ok(())
    }

    /// Takes the chains that `ring` holds, as far as the turn and `quota` allow, and checks each.
    pub fn choose_batch(
        &mut self,
        ring: &Ring<'_>,
        quota: Traffic,
        mut filter: Option<&mut Filter>,
    ) {
        let (mut first_slice, mut total) = (0, Traffic::default());
        self.batch.clear();
        self.heads.iter_mut().for_each(Heads::clear);
        for chain in ring.chains() {
            let len = chain.len.saturating_sub(self.header_len).min(MAX_FRAME);
            let (mut refusal, mut cost, mut head) =
                (self.refusal(chain), Traffic::frame(len, 1), None);
            if let (Some(heads), None) = (&mut self.heads, refusal) {
                let copy = heads.push(len, |to| {
                    let (header, start) = to.split_at_mut(HEADER_LEN);
                    header.fill(0);
                    ring.copy_out(first_slice, 0, &mut header[..self.header_len]);
                    ring.copy_out(first_slice, self.header_len, start);
                });
                let frame = heads.frame(copy, len);
                refusal = filter.as_mut().and_then(|filter| filter.refusal(frame));
                if refusal.is_none() {
                    cost.segments = frame.header.segments(frame.head, len);
                }
                head = Some(copy);
            }
            let fate = refusal.map_or(Fate::Write(0), Fate::Refused);
            self.batch.push(Outgoing { first_slice, slices: chain.slices, cost, fate, head });
            first_slice += chain.slices;
            total += cost;
            if total.reaches(quota) || total.reaches(TURN) {
                break;
            }
        }
    }

    fn write_batch<'io>(
        &mut self,
        ring: &Ring<'_>,
        tap: &'io mut QueueIo,
    ) -> io::Result<&'io [Outcome]> {
        let (heads, header_len) = (self.heads.as_ref(), self.header_len);
        let (roles, merged) =
            self.merger.merge(&InRing { ring, batch: &self.batch, heads, header_len });
        let (merged, mut padding) = (VolatileSlice::from(merged), [0; HEADER_LEN]);
        let padding = VolatileSlice::from(&mut padding[self.header_len..]);
        let (mut writes, heads) = (tap.batch(), self.heads.as_mut().map(Heads::all));
        for (index, role) in roles.iter().enumerate() {
            let Outgoing { first_slice, slices, fate, head, .. } = self.batch[index];
            let parts = (first_slice..first_slice + slices).map(|index| ring.slice(index));
            let write = Fate::Write(writes.len());
            self.batch[index].fate = match (fate, role) {
                (Fate::Refused(_), _) => continue,
                (Fate::Write(_), Role::Follows(first)) => self.batch[*first].fate,
                (Fate::Write(_), Role::Leads(run)) => {
                    writes.push(merged.subslice(run.start, run.len()));
                    write
                }
                (Fate::Write(_), Role::Alone) => {
                    match head.zip(heads) {
                        Some((head, heads)) => {
                            let rest = after(parts, header_len + head.frame_bytes());
                            writes.push(std::iter::once(head.within(heads)).chain(rest));
                        }
                        None if !padding.is_empty() => writes.push(padded(parts, padding)),
                        None if slices == 1 => writes.push_each(parts),
                        None => writes.push(parts),
                    }
                    write
                }
            };
        }
        writes.write()
    }

    #[inline]
    fn refusal(&self, chain: &Chain) -> Option<DropReason> {
        match chain.len.saturating_sub(self.header_len) {
            _ if chain.error.is_some() => Some(DropReason::BadChain),
            _ if self.discard => Some(DropReason::QueueDisabled),
            ..MIN_FRAME => Some(DropReason::Runt),
            MIN_FRAME..=MAX_FRAME => None,
            _ => Some(DropReason::TooBig),
        }
    }
}

/// What a chain's `parts` have behind their first `skip` bytes.
fn after<'m>(
    parts: impl Iterator<Item = VolatileSlice<'m>>,
    mut skip: usize,
) -> impl Iterator<Item = VolatileSlice<'m>> {
    parts.filter_map(move |part| {
        let rest = part.offset(skip).ok().filter(|rest| !rest.is_empty());
        skip = skip.saturating_sub(part.len());
        rest
    })
}

/// A frame's `parts`, with `padding` behind a header that is shorter than the TAP's.
fn padded<'m>(
    parts: impl Iterator<Item = VolatileSlice<'m>>,
    padding: VolatileSlice<'m>,
) -> impl Iterator<Item = VolatileSlice<'m>> {
    let mut header_left = Some(HEADER_LEN - padding.len());
    parts.flat_map(move |part| {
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
    })
}
