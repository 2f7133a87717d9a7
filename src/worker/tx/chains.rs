//! Sends a batch of any chains: checks each, merges runs if coalescing is on, writes and completes.

use std::io;

use vm_memory::VolatileSlice;

use super::head::Head;
use super::tally::Tally;
use crate::offload::{Frames, Merger, Role};
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::Traffic;
use crate::ring::{Chain, Ring};
use crate::stats::DropReason;
use crate::tap_io::{Outcome, QueueIo};
use crate::worker::pair_config::PairConfig;
use crate::worker::turn::Work;

/// A chain in a batch.
#[derive(Clone, Copy)]
struct Outgoing {
    /// Its part of the ring's slices.
    first_slice: usize,
    slices: usize,
    /// What it costs under the limits, which is never more than a frame may.
    cost: Traffic,
    fate: Fate,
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
}

impl Frames for InRing<'_, '_> {
    fn lens(&self) -> impl Iterator<Item = Option<usize>> {
        self.batch
            .iter()
            .map(|frame| matches!(frame.fate, Fate::Write(_)).then_some(frame.cost.bytes))
    }

    fn copy(&self, frame: usize, offset: usize, to: &mut [u8]) {
        self.ring.copy_out(self.batch[frame].first_slice, offset, to);
    }
}

pub struct Chains {
    header_len: usize,
    discard: bool,
    filtered: bool,
    copies_heads: bool,
    batch: Vec<Outgoing>,
    /// One for each frame of the batch, if the backend has to look at its headers.
    heads: Vec<Head>,
    merger: Merger,
}

impl Chains {
    pub fn new(config: &PairConfig, counts_segments: bool, merger: Merger) -> Self {
        Self {
            header_len: config.format.header_len,
            discard: config.discard_tx,
            filtered: config.filtered,
            copies_heads: config.filtered || counts_segments,
            batch: Vec::new(),
            heads: Vec::new(),
            merger,
        }
    }

    /// Whether each good frame goes to the TAP just as it lies in the guest's memory.
    pub fn sends_frames_as_they_are(&self) -> bool {
        self.header_len == HEADER_LEN && !self.discard && !self.copies_heads && !self.merger.is_on()
    }

    /// Sends the chains that `ring` holds, as far as the turn, `quota` and the TAP allow.
    pub fn send(
        &mut self,
        ring: &mut Ring<'_>,
        tap: &mut QueueIo,
        quota: Traffic,
        tally: &mut Tally<'_>,
    ) -> io::Result<()> {
        self.choose_batch(ring, quota);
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

    fn choose_batch(&mut self, ring: &Ring<'_>, quota: Traffic) {
        let (mut first_slice, mut total) = (0, Traffic::default());
        self.batch.clear();
        self.heads.clear();
        for chain in ring.chains() {
            let len = chain.len.saturating_sub(self.header_len).min(MAX_FRAME);
            let (mut refusal, mut cost) = (self.refusal(chain), Traffic::frame(len, 1));
            if self.copies_heads {
                let copy = |offset, to: &mut [u8]| ring.copy_out(first_slice, offset, to);
                let head = Head::new(self.header_len, len, copy);
                if self.filtered && !head.has_checksum_in_place() {
                    refusal.get_or_insert(DropReason::Offload);
                }
                cost.segments = if refusal.is_none() { head.segments(len) } else { 1 };
                self.heads.push(head);
            }
            let fate = refusal.map_or(Fate::Write(0), Fate::Refused);
            self.batch.push(Outgoing { first_slice, slices: chain.slices, cost, fate });
            first_slice += chain.slices;
            total += cost;
            if total.reaches(quota) || Work::from(total).ends_turn() {
                break;
            }
        }
    }

    fn write_batch<'io>(
        &mut self,
        ring: &Ring<'_>,
        tap: &'io mut QueueIo,
    ) -> io::Result<&'io [Outcome]> {
        let (roles, merged) = self.merger.merge(&InRing { ring, batch: &self.batch });
        let (merged, mut padding) = (VolatileSlice::from(merged), [0; HEADER_LEN]);
        let padding = VolatileSlice::from(&mut padding[self.header_len..]);
        let (mut writes, mut heads) = (tap.batch(), self.heads.iter_mut());
        for (index, role) in roles.iter().enumerate() {
            let Outgoing { first_slice, slices, fate, .. } = self.batch[index];
            let parts = (first_slice..first_slice + slices).map(|index| ring.slice(index));
            let (head, write) = (heads.next(), Fate::Write(writes.len()));
            self.batch[index].fate = match (fate, role) {
                (Fate::Refused(_), _) => continue,
                (Fate::Write(_), Role::Follows(first)) => self.batch[*first].fate,
                (Fate::Write(_), Role::Leads(run)) => {
                    writes.push(merged.subslice(run.start, run.len()));
                    write
                }
                (Fate::Write(_), Role::Alone) => {
                    match head {
                        Some(head) => writes.push(head.followed_by(parts, self.header_len)),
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
