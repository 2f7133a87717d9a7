//! Sends a batch in which each frame is one descriptor, and needs nothing but a write, or the
//! filter's consent and a write. That is the
//! usual case for small frames, and takes under half the work of `chains`.

use std::io;

use super::filter::Filter;
use super::heads::{HEAD_LEN, Heads};
use super::tally::Tally;
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::Traffic;
use crate::ring::{Ring, Single};
use crate::tap_io::QueueIo;
use crate::worker::turn::TURN;

pub struct Singles<'a> {
    batch: Vec<Single<'a>>,
    cost: Traffic,
    /// On a tenant's card the frames are sent from these copies, which must hold them whole.
    heads: Option<Heads>,
}

fn cost(single: &Single<'_>) -> Traffic {
    Traffic::frame(single.bytes.len().wrapping_sub(HEADER_LEN), 1)
}

impl<'a> Singles<'a> {
    pub fn new(is_filtered: bool) -> Self {
        Self { batch: Vec::new(), cost: Traffic::default(), heads: is_filtered.then(Heads::new) }
    }

    /// Looks at up to `count` available chains. Returns how many there are, if all are of this kind.
    pub fn peek(&mut self, ring: &mut Ring<'a>, count: usize) -> Option<usize> {
        let longest = if self.heads.is_some() { HEAD_LEN } else { MAX_FRAME };
        let is_frame = |single: &Single<'_>| (MIN_FRAME..=longest).contains(&cost(single).bytes);
        let all = ring.peek_singles(count, &mut self.batch, is_frame);
        let bytes = self.batch.iter().map(|single| cost(single).bytes).sum();
        self.cost = Traffic { frames: self.batch.len(), segments: self.batch.len(), bytes };
        all.then_some(self.batch.len())
    }

    /// Keeps as many as the turn and `quota` allow. Returns false if `filter` refuses one of those,
    /// which leaves the batch to `chains`.
    pub fn choose_batch(&mut self, quota: Traffic, filter: Option<&mut Filter>) -> bool {
        self.shorten(|cost| cost.reaches(quota) || cost.reaches(TURN));
        let Some((heads, filter)) = self.heads.as_mut().zip(filter) else { return true };
        heads.clear();
        self.batch.iter().all(|single| {
            let len = cost(single).bytes;
            let head = heads.push(len, |to| single.bytes.copy_to_volatile_slice(to.into()));
            filter.refusal(heads.frame(head, len)).is_none()
        })
    }

    /// Sends those, as far as the TAP allows.
    pub fn send(
        &mut self,
        ring: &mut Ring<'a>,
        tap: &mut QueueIo,
        tally: &mut Tally<'_>,
    ) -> io::Result<()> {
        let mut writes = tap.batch();
        match &mut self.heads {
            Some(heads) => {
                writes.push_each(heads.each(self.batch.iter().map(|single| single.bytes.len())))
            }
            None => writes.push_each(self.batch.iter().map(|single| single.bytes)),
        }
        let outcomes = writes.write()?;
        ring.complete_singles(self.batch[..outcomes.len()].iter().map(|single| (single.head, 0)));
        if tally.wrote(outcomes) == self.batch.len() {
            tally.sent(self.cost);
            return Ok(());
        }
        let mut frames = self.batch.iter().enumerate();
        frames.try_for_each(|(write, single)| {
            tally.outcome(cost(single), outcomes.get(write)).map(drop)
        })
    }

    /// Ends the batch with the first frame that makes it `enough`.
    fn shorten(&mut self, enough: impl Fn(Traffic) -> bool) {
        while let Some(last) = self.batch.last().map(cost)
            && self.batch.len() > 1
            && enough(self.cost.less(last))
        {
            self.cost = self.cost.less(last);
            self.batch.pop();
        }
    }
}
