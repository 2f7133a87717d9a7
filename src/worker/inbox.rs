//! The guest's RX ring as a place to put frames, under the limit on frames in flight.

use std::io;
use std::time::Instant;

use nix::errno::Errno;
use vm_memory::VolatileSlice;

use super::Format;
use super::budget::Work;
use super::staging::Reads;
use crate::flow::{Limit, LimitMode, RingView};
use crate::ring::{MAX_DESCRIPTORS, Ring};
use crate::stats::{DropReason, RxStats};
use crate::tap::{HEADER_LEN, Header, MAX_BATCH, MAX_FRAME, Offloads, QueueIo};

/// The Ethernet header and one VLAN tag, which an MTU does not count.
const LINK_HEADER: usize = 18;

/// Whether the guest's buffers hold a frame of some length.
enum Fit {
    Chains(u16),
    NotYet,
    Never,
}

pub struct Inbox<'a> {
    ring: Ring<'a>,
    format: Format,
    limit: Limit,
    /// The available index that the limit saw last.
    observed: u16,
    /// The most buffers that the guest has had posted at once.
    most_posted: u16,
    /// After a stall, the available index that must move before the guest counts as alive.
    stuck_at: Option<u16>,
    stats: &'a RxStats,
}

impl<'a> Inbox<'a> {
    pub fn new(ring: Ring<'a>, format: Format, mode: LimitMode, stats: &'a RxStats) -> Self {
        let observed = ring.avail_index();
        let capacity = usize::from(ring.size()) + usize::from(MAX_BATCH);
        let limit = Limit::new(mode, capacity, observed, Instant::now());
        stats.limit.set(limit.frames().unwrap_or(0));
        Self { ring, format, limit, observed, most_posted: 0, stuck_at: None, stats }
    }

    pub fn ring(&mut self) -> &mut Ring<'a> {
        &mut self.ring
    }

    /// Looks at what the guest has done. `staged` frames are waiting for its buffers.
    pub fn observe(&mut self, staged: usize, now: Instant) {
        self.observed = self.ring.avail_index();
        self.most_posted = self.most_posted.max(self.posted());
        let view = RingView { avail_index: self.observed, caught_up: self.ring.guest_caught_up() };
        self.limit.observe(view, staged, now);
        self.stats.limit.set(self.limit.frames().unwrap_or(0));
    }

    /// How many frames may follow the `staged` ones.
    pub fn admit(&mut self, staged: usize, now: Instant) -> usize {
        self.limit.admit(staged, now)
    }

    fn posted(&self) -> u16 {
        self.observed.wrapping_sub(self.ring.used_index())
    }

    /// The few buffers that a hung guest leaves are no sign of life. But one that has posted all
    /// that it has will post no more: it only met a frame that is larger than all of them.
    pub fn note_stall(&mut self) {
        self.stuck_at = (self.posted() < self.most_posted).then_some(self.observed);
    }

    /// After a stall, whether the guest takes frames again.
    pub fn has_recovered(&mut self) -> bool {
        self.stuck_at = self.stuck_at.filter(|index| *index == self.ring.avail_index());
        self.prefetch(1);
        self.stuck_at.is_none() && !self.ring.chains().is_empty()
    }

    /// Takes a chain for each of the next `frames` in one go.
    pub fn prefetch(&mut self, frames: usize) {
        if let Some(missing @ 1..) = frames.checked_sub(self.ring.chains().len()) {
            self.ring.take(missing);
        }
    }

    /// Asks for a kick at the guest's next buffer. Returns true if that is there already.
    pub fn await_buffer(&mut self) -> bool {
        self.ring.request_kick(self.stuck_at.unwrap_or(self.ring.taken_index()), 1)
    }

    /// Asks for a kick when the guest has taken enough frames to end the limit's hold. Returns
    /// true if it has done so already.
    pub fn await_completions(&mut self) -> bool {
        self.limit
            .awaited_buffers()
            .is_none_or(|count| self.ring.request_kick(self.observed, count))
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.limit.deadline(now)
    }

    /// Delivers a frame that has the TAP's header, or drops it if the guest can never take it.
    /// Returns false, with the frame unchanged, if it has to wait for buffers.
    pub fn deliver(&mut self, frame: &mut [u8]) -> bool {
        let len = frame.len().saturating_sub(HEADER_LEN);
        let Some(header) = self.check(frame, len) else { return true };
        match self.fit(self.format.header_len + len) {
            Fit::Chains(count) => {
                self.ring.fill(self.guest_view(frame, header, count));
                self.complete(len, count);
            }
            Fit::NotYet => return false,
            Fit::Never => self.stats.queue.dropped(DropReason::TooBig, 1),
        }
        true
    }

    /// The pieces for a direct read, if the buffers at hand hold any frame that they ever could.
    pub fn direct_pieces(&mut self) -> Option<usize> {
        // A frame that is dropped after a direct read would leave pages changed and not logged.
        if self.ring.is_logged() {
            return None;
        }
        let len = if self.format.mergeable { HEADER_LEN + MAX_FRAME } else { 0 };
        let Fit::Chains(count) = self.fit(len) else { return None };
        let pieces = self.ring.chains().iter().take(count.into()).map(|chain| chain.pieces).sum();
        (pieces <= MAX_DESCRIPTORS).then_some(pieces)
    }

    /// Reads one frame straight into the first `pieces` of the guest's buffers. Its header, and
    /// whatever does not fit, go to `scratch`.
    pub fn read_direct(
        &mut self,
        tap: &mut QueueIo,
        pieces: usize,
        scratch: &mut [u8],
    ) -> io::Result<Reads> {
        let mut skip = self.format.header_len;
        let guest = self.ring.pieces().take(pieces).filter_map(|piece| {
            let rest = piece.offset(skip).ok();
            skip = skip.saturating_sub(piece.len());
            rest
        });
        let (header, overflow) = scratch.split_at_mut(HEADER_LEN);
        let mut batch = tap.batch();
        batch.push([header.into()].into_iter().chain(guest).chain([overflow.into()]));
        let len = match batch.read()?[0] {
            Err(Errno::EAGAIN) => return Ok(Reads { drained: true, ..Reads::default() }),
            Err(Errno::EINVAL) => return Ok(Reads { refused: 1, ..Reads::default() }),
            outcome => outcome?.saturating_sub(HEADER_LEN),
        };
        if let Some(header) = self.check(scratch, len) {
            if let Fit::Chains(count) = self.fit(self.format.header_len + len) {
                self.ring.fill(self.guest_view(&mut scratch[..HEADER_LEN], header, count));
                self.complete(len, count);
                self.stats.direct_frames.add(1);
            } else {
                self.stats.queue.dropped(DropReason::TooBig, 1);
            }
        }
        Ok(Reads { work: Work { frames: 1, bytes: len }, ..Reads::default() })
    }

    /// Returns the header of a frame that the guest can take, and counts any other as dropped.
    fn check(&self, frame: &[u8], len: usize) -> Option<Header> {
        let header = Header(frame.first_chunk().copied().unwrap_or_default());
        let most = match self.format.mtu {
            Some(mtu) if !header.is_segmented() => usize::from(mtu) + LINK_HEADER,
            _ => MAX_FRAME,
        };
        let reason = match header.suits(self.format.offloads) {
            true if len <= most && frame.len() >= HEADER_LEN => return Some(header),
            true => DropReason::TooBig,
            false => DropReason::Offload,
        };
        self.stats.queue.dropped(reason, 1);
        None
    }

    fn fit(&mut self, len: usize) -> Fit {
        let (mut count, mut room) = (0, 0);
        loop {
            if let Some(chain) = self.ring.chains().get(usize::from(count)) {
                count += 1;
                room += chain.len;
                if room >= len {
                    return Fit::Chains(count);
                } else if !self.format.mergeable {
                    return Fit::Never;
                }
            } else if self.ring.is_saturated() {
                return Fit::Never;
            } else if self.ring.take(1 + (len - room) / 4096) == 0 {
                return Fit::NotYet;
            }
        }
    }

    /// Gives `frame` the guest's kind of header, and returns it from there on.
    fn guest_view<'f>(
        &self,
        frame: &'f mut [u8],
        mut header: Header,
        chains: u16,
    ) -> VolatileSlice<'f> {
        if !self.format.offloads.contains(Offloads::CSUM) {
            header.clear_flags();
        }
        header.set_num_buffers(chains);
        let start = HEADER_LEN - self.format.header_len;
        frame[start..HEADER_LEN].copy_from_slice(&header.0[..self.format.header_len]);
        VolatileSlice::from(&mut frame[start..])
    }

    fn complete(&mut self, len: usize, chains: u16) {
        (0..chains).fold(self.format.header_len + len, |rest, _| self.ring.complete(rest));
        self.limit.delivered(chains);
        self.stats.queue.delivered(len);
    }
}
