//! The guest's RX ring (virtio 1.2, 5.1.6.4): takes frames, and publishes them.
//!
//! Invariant: the guest gets a frame whole, with only the offloads that it accepted, or not at all.

use std::vec::Drain;

use vm_memory::VolatileSlice;

use super::slots::Slots;
use crate::packet::{HEADER_LEN, Header, MAX_FRAME, MAX_HEADERS, Offloads};
use crate::rate_limit::Traffic;
use crate::ring::{MAX_DESCRIPTORS, Ring, Single};
use crate::rx_policy::{Budget, Kick, RingView};
use crate::stats::{DropReason, RxStats};
use crate::worker::pair_config::Format;

/// The Ethernet header and the two VLAN tags of IEEE 802.1ad, which an MTU does not count.
const LINK_HEADER: usize = 22;

/// Linux's mergeable buffers have at most a page. Assuming that, no more chains are popped than a
/// frame needs.
const LONGEST_BUFFER: usize = 4096;

/// Whether the guest's buffers hold a frame of some length.
enum Fit {
    Chains(u16),
    NotYet,
    Never,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OfferResult {
    /// It was delivered, or dropped and counted because the guest can never take it.
    Done,
    /// It is unchanged, and has to wait for buffers.
    NoRoom,
}

pub enum RingStatus {
    Running(RingView),
    /// Its next chain waits for a translation or a page.
    Blocked,
    /// It has had a fault, so nothing that the guest writes to it means anything.
    OutOfService,
}

/// The frames of one batch.
pub struct Published<'g> {
    pub traffic: Traffic,
    /// How many of the guest's buffers each has filled.
    pub buffers: Drain<'g, u16>,
}

pub struct Guest<'a> {
    ring: Ring<'a>,
    format: Format,
    singles: Vec<Single<'a>>,
    /// The frames delivered since the last `publish`, and the buffers of each.
    unpublished: Traffic,
    buffers: Vec<u16>,
    stats: &'a RxStats,
}

impl<'a> Guest<'a> {
    pub(super) fn new(ring: Ring<'a>, format: Format, stats: &'a RxStats) -> Self {
        Self {
            ring,
            format,
            singles: Vec::new(),
            unpublished: Traffic::default(),
            buffers: Vec::new(),
            stats,
        }
    }

    pub fn ring(&self) -> &Ring<'a> {
        &self.ring
    }

    pub(super) fn ring_mut(&mut self) -> &mut Ring<'a> {
        &mut self.ring
    }

    pub(super) fn offloads(&self) -> Offloads {
        self.format.offloads
    }

    pub(super) fn ring_status(&self) -> RingStatus {
        if !self.ring.is_in_service() {
            return RingStatus::OutOfService;
        }
        if self.ring.is_blocked() {
            return RingStatus::Blocked;
        }
        // In this order, a driver that has caught up has all its buffers in the index.
        let caught_up = self.ring.guest_caught_up();
        RingStatus::Running(RingView { avail_index: self.ring.avail_index(), caught_up })
    }

    /// Before a sleep, asks for the kick that should end it, and checks the ring again. Returns
    /// true if the guest has got that far already.
    pub fn request_kick(&mut self, kick: Option<Kick>) -> bool {
        let Some(Kick { seen, buffers }) = kick else {
            self.ring.suppress_kicks();
            return false;
        };
        self.ring.request_kick(seen, buffers)
    }

    /// The longest frame that the guest's buffers hold now. Those of a blocked ring are not known.
    pub(super) fn room(&mut self) -> usize {
        let fit = self.fit(self.format.header_len + MAX_FRAME);
        if !self.ring.is_in_service() || self.ring.is_blocked() {
            return 0;
        }
        if !matches!(fit, Fit::NotYet) {
            return MAX_FRAME;
        }
        let bytes: usize = self.ring.chains().iter().map(|chain| chain.len).sum();
        bytes.saturating_sub(self.format.header_len)
    }

    /// Takes a chain for each of the next `frames` in one go.
    pub(super) fn prefetch(&mut self, frames: usize) {
        if let Some(missing @ 1..) = frames.checked_sub(self.ring.chains().len()) {
            self.ring.pop(missing);
        }
    }

    /// Delivers the first of `frames` for as long as each is an ordinary one, and fits a chain of
    /// one descriptor. It is `offer` with less work for each frame. They stay in `frames`.
    pub(super) fn offer_singles(&mut self, frames: &mut Slots, budget: Budget) -> Traffic {
        let (Format { header_len, offloads, .. }, mut total) = (self.format, Traffic::default());
        if header_len != HEADER_LEN {
            return total;
        }
        self.ring.peek_singles(budget.frames.min(frames.len()), &mut self.singles, |_| true);
        let (longest, quota) = (self.longest_unsegmented(), budget.quota.less(self.unpublished));
        self.ring.complete_singles(self.singles.iter().map_while(|single| {
            let frame = frames.get(total.frames)?;
            let (mut header, len) = (Header(*frame.first_chunk()?), frame.len() - HEADER_LEN);
            let fits = len <= longest && frame.len() <= single.bytes.len();
            if !fits || !header.is_whole_for(offloads) || total.reaches(quota) {
                return None;
            }
            header.adapt(offloads, 1);
            frame[..HEADER_LEN].copy_from_slice(&header.0);
            VolatileSlice::from(frame).copy_to_volatile_slice(single.bytes);
            total += Traffic::frame(len, 1);
            Some((single.head, HEADER_LEN + len))
        }));
        self.buffers.resize(self.buffers.len() + total.frames, 1);
        self.unpublished += total;
        self.stats.queue.delivered(total.frames, total.bytes);
        total
    }

    /// Copies a frame that has the TAP's header to the guest.
    pub(super) fn offer(&mut self, frame: &mut [u8]) -> OfferResult {
        let len = frame.len().saturating_sub(HEADER_LEN);
        let Some(header) = self.check(frame, len) else { return OfferResult::Done };
        match self.fit(self.format.header_len + len) {
            Fit::Chains(count) => {
                let segments = header.segments(&frame[HEADER_LEN..], len);
                self.ring.fill(self.guest_view(frame, header, count));
                self.complete(len, segments, count);
            }
            Fit::NotYet => return OfferResult::NoRoom,
            Fit::Never => self.stats.queue.dropped(DropReason::TooBig, 1),
        }
        OfferResult::Done
    }

    /// The guest's buffers for a direct read, without the room for the header. There are none
    /// unless they hold the longest frame that this guest can take.
    pub(super) fn direct_buffers(&mut self) -> Option<impl Iterator<Item = VolatileSlice<'_>>> {
        // A frame that is dropped after a direct read would leave pages changed and not in the dirty
        // log.
        if self.ring.is_logged() {
            return None;
        }
        let len = if self.format.mergeable { HEADER_LEN + MAX_FRAME } else { 0 };
        let Fit::Chains(count) = self.fit(len) else { return None };
        let slices = self.ring.chains().iter().take(count.into()).map(|chain| chain.slices).sum();
        let mut skip = self.format.header_len;
        let memory = self.ring.slices().take(slices).filter_map(move |slice| {
            let rest = slice.offset(skip).ok();
            skip = skip.saturating_sub(slice.len());
            rest
        });
        (slices <= MAX_DESCRIPTORS).then_some(memory)
    }

    /// Completes a frame of `len` bytes that has been read into the memory from `direct_buffers`.
    pub(super) fn complete_direct(&mut self, tap_header: &mut [u8], len: usize) {
        let Some(header) = self.check(tap_header, len) else { return };
        if let Fit::Chains(count) = self.fit(self.format.header_len + len) {
            let start = &mut [0; MAX_HEADERS][..len.min(MAX_HEADERS)];
            self.copy_back(start);
            self.ring.fill(self.guest_view(tap_header, header, count));
            self.complete(len, header.segments(start, len), count);
            self.stats.direct_frames.add(1);
        } else {
            self.stats.queue.dropped(DropReason::TooBig, 1);
        }
    }

    /// Copies out the start of a frame that has been read into the memory from `direct_buffers`.
    pub(super) fn copy_back(&self, to: &mut [u8]) {
        self.ring.copy_out(0, self.format.header_len, to);
    }

    pub(super) fn unpublished(&self) -> Traffic {
        self.unpublished
    }

    /// Shows the guest the frames of this batch, with at most one interrupt, and returns them.
    pub(super) fn publish(&mut self) -> Published<'_> {
        self.ring.publish();
        Published {
            traffic: std::mem::take(&mut self.unpublished),
            buffers: self.buffers.drain(..),
        }
    }

    /// Returns the header of a frame that the guest can take, and counts any other as dropped.
    fn check(&self, frame: &[u8], len: usize) -> Option<Header> {
        let header = Header::of(frame);
        let most = if header.is_segmented() { MAX_FRAME } else { self.longest_unsegmented() };
        let reason = if !header.suits(self.format.offloads) {
            DropReason::Offload
        } else if len > most || frame.len() < HEADER_LEN {
            DropReason::TooBig
        } else {
            return Some(header);
        };
        self.stats.queue.dropped(reason, 1);
        None
    }

    fn longest_unsegmented(&self) -> usize {
        self.format.mtu.map_or(MAX_FRAME, |mtu| usize::from(mtu) + LINK_HEADER)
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
            } else if self.ring.pop(1 + (len - room) / LONGEST_BUFFER) == 0 {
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
        header.adapt(self.format.offloads, chains);
        let start = HEADER_LEN - self.format.header_len;
        frame[start..HEADER_LEN].copy_from_slice(&header.0[..self.format.header_len]);
        VolatileSlice::from(&mut frame[start..])
    }

    fn complete(&mut self, len: usize, segments: usize, chains: u16) {
        let mut rest = self.format.header_len + len;
        for _ in 0..chains {
            rest = self.ring.complete(rest);
        }
        self.buffers.push(chains);
        self.unpublished += Traffic::frame(len, segments);
        self.stats.queue.delivered(1, len);
    }
}
