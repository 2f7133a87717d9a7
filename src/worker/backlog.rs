//! The frames that have been read from the TAP and wait for the guest.
//!
//! With backpressure that is one staging ring behind the gate, and the rest waits in the kernel.
//! With the built-in queue, intake never stops: what the guest cannot take at once goes there.

use std::io;
use std::time::Instant;

use super::budget::Work;
use super::inbox::Inbox;
use super::staging::{Reads, Staging};
use crate::flow::{Classifier, FqCodel, Gate, Losses};
use crate::stats::{DropReason, RxStats};
use crate::tap::{HEADER_LEN, MAX_BATCH, QueueIo};

struct FairQueue {
    queue: FqCodel,
    classifier: Classifier,
    /// The first staged frame has had its turn, and only waits for buffers.
    chosen: bool,
}

pub struct Backlog {
    staging: Staging,
    gate: Gate,
    fair: Option<FairQueue>,
}

impl Backlog {
    pub fn new(batch: usize, fair: bool) -> Self {
        Self {
            staging: Staging::new(batch + 1),
            gate: Gate::new(batch).expect("a batch has a frame"),
            fair: fair.then(|| FairQueue {
                queue: FqCodel::new(HEADER_LEN),
                classifier: Classifier::default(),
                chosen: false,
            }),
        }
    }

    pub fn len(&self) -> usize {
        self.staging.len() + self.fair.as_ref().map_or(0, |fair| fair.queue.len())
    }

    /// The frames that the limit has admitted, and that lack only buffers.
    pub fn staged(&self) -> usize {
        self.staging.len()
    }

    pub fn scratch(&mut self) -> &mut [u8] {
        self.staging.spare()
    }

    /// How many frames may be staged at once from now on, up to the batch size.
    pub fn resize(&mut self, slots: usize) {
        self.gate.resize(slots).expect("a batch has a frame");
    }

    pub fn restart(&mut self) {
        self.gate.wake();
    }

    /// How many frames may be read from the TAP now.
    pub fn room(&mut self, inbox: Option<&mut Inbox<'_>>, now: Instant) -> usize {
        if self.fair.is_some() {
            return usize::MAX;
        }
        match (self.gate.admit(), inbox) {
            (room @ 1.., Some(inbox)) => room.min(inbox.admit(self.staging.len(), now)),
            (room, _) => room,
        }
    }

    /// Reads up to `count` frames. `feed` must follow.
    pub fn read(&mut self, tap: &mut QueueIo, count: usize) -> io::Result<Reads> {
        let reads = self.staging.read(tap, count)?;
        if self.fair.is_none() {
            self.gate.produced(reads.work.frames);
        }
        Ok(reads)
    }

    /// Gives the guest a batch, then runs the queue-wake logic with its count.
    pub fn feed(&mut self, inbox: Option<&mut Inbox<'_>>, stats: &RxStats, now: Instant) -> Work {
        let mut work = Work::default();
        if let Some(fair) = &mut self.fair {
            work = inbox.map_or(work, |inbox| fair.feed(&mut self.staging, inbox, now));
            fair.absorb(&mut self.staging, now);
            let Losses { overflowed, delayed, marked } = fair.queue.take_losses();
            if overflowed + delayed + marked > 0 {
                stats.queue.dropped(DropReason::AqmOverflow, overflowed);
                stats.queue.dropped(DropReason::AqmDelay, delayed);
                stats.ecn_marks.add(marked);
            }
        } else if let Some(inbox) = inbox {
            inbox.prefetch(self.staging.len());
            while deliver_front(&mut self.staging, inbox, &mut work) {}
            self.gate.consumed(work.frames);
        }
        work
    }

    /// Discards everything, and returns how many frames that was.
    pub fn purge(&mut self) -> usize {
        let frames = self.len();
        self.staging.drain(0, |_| {});
        self.gate.purge();
        if let Some(fair) = &mut self.fair {
            fair.queue.purge();
            fair.chosen = false;
        }
        frames
    }
}

impl FairQueue {
    /// While the queue is empty, fresh frames pass it by.
    fn feed(&mut self, staging: &mut Staging, inbox: &mut Inbox<'_>, now: Instant) -> Work {
        if self.queue.len() > 0 {
            self.absorb(staging, now);
        }
        let mut work = Work::default();
        let waiting = staging.len() + self.queue.len();
        if waiting == 0 {
            return work;
        }
        let turns = inbox.admit(0, now).max(self.chosen.into()).min(waiting).min(MAX_BATCH.into());
        inbox.prefetch(turns);
        for _ in 0..turns {
            if staging.len() == 0 {
                let Some(len) = self.queue.dequeue(staging.spare(), now) else { break };
                staging.push(len);
            }
            self.chosen = !deliver_front(staging, inbox, &mut work);
            if self.chosen {
                break;
            }
        }
        work
    }

    fn absorb(&mut self, staging: &mut Staging, now: Instant) {
        staging.drain(self.chosen.into(), |frame| {
            let flow = self.classifier.flow(frame.get(HEADER_LEN..).unwrap_or_default());
            self.queue.enqueue(flow, frame, now);
        });
    }
}

/// Returns whether there was a frame, and it has gone.
fn deliver_front(staging: &mut Staging, inbox: &mut Inbox<'_>, work: &mut Work) -> bool {
    let Some(frame) = staging.front() else { return false };
    let gone = inbox.deliver(frame);
    if gone {
        work.add_frame(frame.len());
        staging.pop();
    }
    gone
}
