//! Sends a batch in which each frame is one descriptor, and needs nothing but a write. That is the
//! usual case for small frames, and takes under half the work of `chains`.

use std::io;

use super::tally::Tally;
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::Traffic;
use crate::ring::{Ring, Single};
use crate::tap_io::QueueIo;
use crate::worker::turn::Work;

#[derive(Default)]
pub struct Singles<'a>(Vec<Single<'a>>);

fn cost(single: &Single<'_>) -> Traffic {
    Traffic::frame(single.bytes.len().wrapping_sub(HEADER_LEN), 1)
}

impl<'a> Singles<'a> {
    /// Looks at up to `count` available chains. Returns how many there are, if all are of this kind.
    pub fn peek(&mut self, ring: &mut Ring<'a>, count: usize) -> Option<usize> {
        let is_frame = |single| (MIN_FRAME..=MAX_FRAME).contains(&cost(single).bytes);
        (ring.peek_singles(count, &mut self.0) && self.0.iter().all(is_frame))
            .then_some(self.0.len())
    }

    /// Sends them, as far as the turn, `quota` and the TAP allow.
    pub fn send(
        &self,
        ring: &mut Ring<'a>,
        tap: &mut QueueIo,
        quota: Traffic,
        tally: &mut Tally<'_>,
    ) -> io::Result<()> {
        let mut total = Traffic::default();
        for single in &self.0 {
            total += cost(single);
            if total.reaches(quota) || Work::from(total).ends_turn() {
                break;
            }
        }
        let (chosen, mut writes) = (&self.0[..total.frames], tap.batch());
        writes.push_each(chosen.iter().map(|single| single.bytes));
        let outcomes = writes.write()?;
        tally.wrote(outcomes);
        ring.complete_singles(chosen[..outcomes.len()].iter().map(|single| (single.head, 0)));
        for (write, single) in chosen.iter().enumerate() {
            tally.outcome(cost(single), outcomes.get(write))?;
        }
        Ok(())
    }
}
