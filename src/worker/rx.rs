//! From the TAP to the guest.
//!
//! Each round reads a batch, if the gate and the limit allow, gives it to the guest, and publishes
//! it. Nothing is read that has no place to wait, so a slow guest leaves its frames in the TAP,
//! where the kernel's backpressure sees them.

use std::io;
use std::time::Instant;

use probe::probe;

use super::Settings;
use super::backlog::Backlog;
use super::budget::{Turn, Work};
use super::inbox::Inbox;
use super::staging::Reads;
use crate::flow::StallWatch;
use crate::stats::{DropReason, RxStats};
use crate::tap::QueueIo;

/// Above this mean frame size, a second copy costs more than a system call for each frame.
const BULK: usize = 8192;
/// The most frames that one flush discards, in case they keep coming.
const MAX_FLUSH: usize = 1 << 20;

pub struct Rx<'s> {
    pair: usize,
    stats: &'s RxStats,
    backlog: Backlog,
    max_batch: usize,
    /// Doubles after a full batch, and falls back after a short one.
    next_batch: usize,
    mean_len: usize,
    /// The TAP has not been seen empty since it was last reported readable.
    readable: bool,
    /// While intake is stopped, up to when that has been counted.
    stopped: Option<Instant>,
    watch: StallWatch,
    stalled: bool,
}

impl<'s> Rx<'s> {
    pub fn new(pair: usize, settings: &Settings, stats: &'s RxStats) -> Self {
        let max_batch = settings.batch.get().into();
        Self {
            pair,
            stats,
            backlog: Backlog::new(max_batch, settings.fair_queue),
            max_batch,
            next_batch: 1,
            mean_len: 0,
            readable: false,
            stopped: None,
            watch: StallWatch::new(settings.stall_timeout),
            stalled: false,
        }
    }

    pub fn poll(
        &mut self,
        tap: &mut QueueIo,
        mut inbox: Option<&mut Inbox<'_>>,
    ) -> io::Result<Turn> {
        if self.stalled && !self.recover(tap, inbox.as_deref_mut())? {
            return Ok(if self.readable { Turn::Yielded } else { Turn::Idle });
        }
        let mut total = Work::default();
        while (self.readable || self.backlog.len() > 0) && !total.exhausts_budget() {
            let now = Instant::now();
            let delivered = self.stats.queue.frames.get();
            let waited = self.feed(inbox.as_deref_mut(), self.backlog.staged(), now);
            let staged = self.backlog.staged();
            let read = self.intake(tap, inbox.as_deref_mut(), now)?;
            let fresh = self.feed(inbox.as_deref_mut(), staged, now);
            if let Some(inbox) = &mut inbox {
                inbox.ring().publish();
            }
            self.stats.queue.held.set(self.backlog.len());

            let progressed = self.stats.queue.frames.get() != delivered;
            if self.watch.expired(now, self.backlog.len() > 0, progressed) {
                self.stall(inbox);
                return Ok(Turn::Yielded);
            }
            if waited.frames + read.frames + fresh.frames == 0 {
                break;
            }
            // A frame that is read and delivered in the same round counts once.
            total += waited;
            total += if read.frames > 0 { read } else { fresh };
        }
        Ok(total.into())
    }

    /// `staged` frames have been waiting for the guest's buffers.
    fn feed(&mut self, mut inbox: Option<&mut Inbox<'_>>, staged: usize, now: Instant) -> Work {
        if let Some(inbox) = &mut inbox {
            inbox.observe(staged, now);
        }
        self.backlog.feed(inbox, self.stats, now)
    }

    fn intake(
        &mut self,
        tap: &mut QueueIo,
        mut inbox: Option<&mut Inbox<'_>>,
        now: Instant,
    ) -> io::Result<Work> {
        if !self.readable {
            return Ok(Work::default());
        }
        let room = self.backlog.room(inbox.as_deref_mut(), now);
        self.set_stopped(room == 0, now);
        if room == 0 {
            return Ok(Work::default());
        }
        let mut reads = Reads::default();
        if let Some(inbox) = inbox.filter(|_| self.mean_len > BULK && self.backlog.len() == 0) {
            reads = self.read_direct(tap, inbox, now)?;
        }
        if reads.work.frames + reads.refused == 0 && !reads.drained {
            reads = self.backlog.read(tap, room.min(self.next_batch))?;
        }
        self.adapt(reads);
        self.count(reads);
        probe!(vhost_user_tap, rx_batch, self.pair, reads.work.frames);
        Ok(reads.work)
    }

    /// Reads frames one by one into the guest's buffers. A batch could not: each read would need
    /// its own 64 KiB of them, and the unused ones would break the order of completion.
    fn read_direct(
        &mut self,
        tap: &mut QueueIo,
        inbox: &mut Inbox<'_>,
        now: Instant,
    ) -> io::Result<Reads> {
        let mut reads = Reads::default();
        for _ in 0..inbox.admit(0, now).min(self.max_batch) {
            let Some(pieces) = inbox.direct_pieces() else { break };
            let one = inbox.read_direct(tap, pieces, self.backlog.scratch())?;
            reads.work += one.work;
            reads.refused += one.refused;
            reads.drained = one.drained;
            if reads.drained || reads.work.exhausts_budget() {
                break;
            }
        }
        Ok(reads)
    }

    fn count(&mut self, reads: Reads) {
        self.readable = !reads.drained;
        self.stats.queue.took_batch(reads.work.frames + reads.refused);
        if reads.refused > 0 {
            self.stats.queue.dropped(DropReason::Refused, reads.refused);
        }
    }

    fn adapt(&mut self, Reads { work, drained, .. }: Reads) {
        self.next_batch =
            if drained { work.frames } else { 2 * self.next_batch }.clamp(1, self.max_batch);
        if let Some(len) = work.bytes.checked_div(work.frames) {
            let was_bulk = self.mean_len > BULK;
            self.mean_len = (7 * self.mean_len + len) / 8;
            // Bulk frames are staged only when the guest is short of buffers, and one is enough.
            if was_bulk != (self.mean_len > BULK) {
                self.backlog.resize(if was_bulk { self.max_batch } else { 1 });
            }
        }
    }

    fn set_stopped(&mut self, stopped: bool, now: Instant) {
        let since = std::mem::replace(&mut self.stopped, stopped.then_some(now));
        if let Some(since) = since {
            self.stats.stopped_ns.add((now - since).as_nanos().try_into().unwrap_or(0));
        }
        if stopped && since.is_none() {
            self.stats.stops.add(1);
            probe!(vhost_user_tap, stop, self.pair, self.backlog.len());
        } else if !stopped && since.is_some() {
            self.stats.wakes.add(1);
            probe!(vhost_user_tap, wake, self.pair, self.backlog.len());
        }
    }

    fn stall(&mut self, inbox: Option<&mut Inbox<'_>>) {
        inbox.into_iter().for_each(Inbox::note_stall);
        self.stats.stalls.add(1);
        self.stalled = true;
        self.readable = true;
        self.purge(DropReason::Stalled);
    }

    /// Discards what a stalled guest left in the TAP. Returns true once it takes frames again.
    fn recover(&mut self, tap: &mut QueueIo, inbox: Option<&mut Inbox<'_>>) -> io::Result<bool> {
        let mut total = Work::default();
        while self.readable && !total.exhausts_budget() {
            total += self.discard_batch(tap, DropReason::Stalled)?;
        }
        self.stalled = !inbox.is_some_and(Inbox::has_recovered);
        Ok(!self.stalled)
    }

    /// Discards all frames, those in the TAP too, and forgets a stall.
    pub fn flush(&mut self, tap: &mut QueueIo, reason: DropReason) -> io::Result<()> {
        self.purge(reason);
        self.stalled = false;
        self.readable = true;
        let mut frames = 0;
        while self.readable && frames < MAX_FLUSH {
            frames += self.discard_batch(tap, reason)?.frames;
        }
        Ok(())
    }

    fn discard_batch(&mut self, tap: &mut QueueIo, reason: DropReason) -> io::Result<Work> {
        let reads = self.backlog.read(tap, self.max_batch)?;
        self.count(reads);
        self.purge(reason);
        Ok(Work { frames: reads.work.frames + reads.refused, ..reads.work })
    }

    fn purge(&mut self, reason: DropReason) {
        let now = Instant::now();
        self.stats.queue.dropped(reason, self.backlog.purge());
        self.stats.queue.held.set(0);
        self.set_stopped(false, now);
        self.watch.expired(now, false, false);
    }

    /// The guest's ring has been started again.
    pub fn restart(&mut self) {
        self.backlog.restart();
        self.stats.limit.set(0);
    }

    pub fn tap_became_readable(&mut self) {
        self.readable = true;
    }

    /// Whether news from the TAP is of any use.
    pub fn awaits_tap(&self) -> bool {
        !self.readable
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    /// Before sleeping, asks the guest for the kick that RX needs, and takes the second look.
    /// Returns true if there is no need to wait.
    pub fn request_kick(&self, inbox: &mut Inbox<'_>) -> bool {
        if self.stalled || self.backlog.staged() > 0 {
            return inbox.await_buffer();
        }
        if self.is_held_back() {
            return inbox.await_completions();
        }
        inbox.ring().suppress_kicks();
        false
    }

    /// When to poll again even if nothing happens.
    pub fn deadline(&self, inbox: Option<&Inbox<'_>>) -> Option<Instant> {
        let limit =
            inbox.filter(|_| self.is_held_back()).and_then(|inbox| inbox.deadline(Instant::now()));
        limit.into_iter().chain(self.watch.deadline()).min()
    }

    /// After a turn, whether frames are left that wait for the limit and not for buffers.
    fn is_held_back(&self) -> bool {
        self.backlog.staged() == 0 && (self.readable || self.backlog.len() > 0)
    }
}
