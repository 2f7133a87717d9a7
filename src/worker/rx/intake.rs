//! The first half of a batch: reads from the TAP, into slots or straight into the guest.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;
use probe::probe;

use super::guest::Guest;
use super::slots::{SLOT, Slots};
use crate::card::Tenant;
use crate::guard;
use crate::packet::{HEADER_LEN, Header};
use crate::rate_limit::Traffic;
use crate::rx_policy::Budget;
use crate::stats::{DropReason, RxStats};
use crate::tap_io::{Outcome, QueueIo};
use crate::worker::turn::TURN;

/// What a batch of reads took from the TAP.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadOutcome {
    /// Its frames include the refused ones.
    pub traffic: Traffic,
    /// Frames that the kernel discarded, since no virtio-net header can describe them.
    refused: usize,
    /// The last read found the TAP empty.
    pub tap_empty: bool,
}

impl ReadOutcome {
    fn add(&mut self, outcomes: &[Outcome]) -> io::Result<()> {
        self.tap_empty = outcomes.last() == Some(&Err(Errno::EAGAIN));
        for outcome in outcomes {
            match *outcome {
                Ok(len) => self.traffic += Traffic::frame(len as usize, 1),
                Err(Errno::EAGAIN) => {}
                Err(Errno::EINVAL) => {
                    self.traffic += Traffic::frame(0, 1);
                    self.refused += 1;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

pub struct Reader<'s> {
    pair: usize,
    stats: &'s RxStats,
    /// That of the last frame, which the next is probably like.
    last_header: Header,
    /// One whose guard looks at the frames for it too.
    tenant: Option<Arc<Tenant>>,
    /// In a direct read, the header and whatever does not fit the guest's buffers.
    scratch: Vec<u8>,
}

impl<'s> Reader<'s> {
    pub fn new(pair: usize, stats: &'s RxStats) -> Self {
        Self {
            pair,
            stats,
            last_header: Header([0; HEADER_LEN]),
            tenant: None,
            scratch: vec![0; SLOT],
        }
    }

    pub fn set_tenant(&mut self, tenant: Option<Arc<Tenant>>) {
        self.tenant = tenant.filter(|tenant| tenant.guard.reads_inbound());
    }

    /// Reads what `budget` allows.
    pub fn read(
        &mut self,
        now: Instant,
        tap: &mut QueueIo,
        budget: Budget,
        slots: &mut Slots,
        guest: Option<&mut Guest<'_>>,
    ) -> io::Result<ReadOutcome> {
        let mut read = ReadOutcome::default();
        if budget.reads == 0 {
            return Ok(read);
        }
        if let Some(guest) = guest
            && budget.direct > 0
            && self.may_read_into(guest)
        {
            read = self.read_direct(now, tap, budget, slots, guest)?;
        }
        if read.traffic.frames == 0 && !read.tap_empty {
            read = self.read_into_slots(now, tap, budget.reads, slots)?;
            if budget.direct > 0
                && let Some(frame) = slots.front()
            {
                self.last_header = Header::of(frame);
            }
        }
        probe!(vhost_user_tap, rx_batch, self.pair, read.traffic.frames - read.refused);
        Ok(read)
    }

    /// A checksum cannot be completed in the guest's memory, and no guard can judge a frame there.
    fn may_read_into(&self, guest: &Guest<'_>) -> bool {
        self.last_header.suits(guest.offloads()) && self.tenant.is_none()
    }

    /// Reads up to `count` frames into `slots`, with one system call.
    pub fn read_into_slots(
        &self,
        now: Instant,
        tap: &mut QueueIo,
        count: usize,
        slots: &mut Slots,
    ) -> io::Result<ReadOutcome> {
        let (mut read, earlier) = (ReadOutcome::default(), slots.len());
        read.add(slots.fill(now, tap, count)?)?;
        if let Some(tenant) = &self.tenant {
            let admits =
                |frame: &[u8]| tenant.guard.admits(frame.get(HEADER_LEN..).unwrap_or_default());
            let refused = slots.retain_newest(slots.len() - earlier, admits);
            if refused > 0 {
                self.stats.queue.dropped(DropReason::OtherProtocol, refused);
            }
            for index in earlier..slots.len() {
                let frame = slots.get(index).and_then(|frame| frame.get(HEADER_LEN..));
                if let Some(lease) = frame.and_then(guard::lease_in) {
                    tenant.learn(lease);
                }
            }
        }
        Ok(self.counted(read))
    }

    /// Reads frames one by one into the guest's buffers. A batch could not: each read would need
    /// its own 64 KiB of them, and the unused ones would break the order of completion. It ends
    /// with a frame that has to be segmented after all.
    fn read_direct(
        &mut self,
        now: Instant,
        tap: &mut QueueIo,
        budget: Budget,
        slots: &mut Slots,
        guest: &mut Guest<'_>,
    ) -> io::Result<ReadOutcome> {
        let (mut read, offloads) = (ReadOutcome::default(), guest.offloads());
        while read.traffic.frames < budget.direct
            && !guest.unpublished().reaches(budget.quota)
            && !read.tap_empty
            && !read.traffic.reaches(TURN)
        {
            let Some(buffers) = guest.direct_buffers() else { break };
            let (header, overflow) = self.scratch.split_at_mut(HEADER_LEN);
            let (mut batch, mut offered) = (tap.batch(), 0);
            let buffers = buffers.inspect(|buffer| offered += buffer.len());
            batch.push([header.into()].into_iter().chain(buffers).chain([overflow.into()]));
            let outcome = batch.read()?[0];
            read.add(&[outcome])?;
            let Ok(len) = outcome.map(|len| (len as usize).saturating_sub(HEADER_LEN)) else {
                continue;
            };
            self.last_header = Header::of(&self.scratch);
            if !self.last_header.suits(offloads) {
                slots.push(now, |slot| self.reassemble(guest, offered, len, slot));
                break;
            }
            guest.complete_direct(&mut self.scratch[..HEADER_LEN], len);
        }
        Ok(self.counted(read))
    }

    /// Copies to `slot` a frame of `len` bytes, which was read with `offered` bytes of the guest's.
    fn reassemble(&self, guest: &Guest<'_>, offered: usize, len: usize, slot: &mut [u8]) -> usize {
        let (header, overflow) = self.scratch.split_at(HEADER_LEN);
        let len = len.min(SLOT - HEADER_LEN);
        slot[..HEADER_LEN].copy_from_slice(header);
        let (start, end) = slot[HEADER_LEN..][..len].split_at_mut(offered.min(len));
        guest.copy_back(start);
        end.copy_from_slice(&overflow[..end.len()]);
        HEADER_LEN + len
    }

    fn counted(&self, read: ReadOutcome) -> ReadOutcome {
        self.stats.queue.trips.add(read.traffic.frames);
        self.stats.queue.took_batch(read.traffic.frames);
        if read.refused > 0 {
            self.stats.queue.dropped(DropReason::Refused, read.refused);
        }
        read
    }
}
