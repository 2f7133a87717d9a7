//! The TAP as a source of frames: a batch of reads, into slots or straight into the guest.

use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use probe::probe;

use super::guest::Guest;
use super::slots::{SLOT, Slots};
use crate::card::Tenant;
use crate::guard;
use crate::offload::Coalescing;
use crate::packet::{HEADER_LEN, Header, Offloads};
use crate::rx_policy::Budget;
use crate::stats::{DropReason, RxStats};
use crate::tap_io::{Outcome, QueueIo};
use crate::worker::turn::Work;

/// What a batch of reads took from the TAP.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadOutcome {
    /// Its frames include the refused ones.
    pub work: Work,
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
                Ok(len) => self.work.add_frame(len as usize),
                Err(Errno::EAGAIN) => {}
                Err(Errno::EINVAL) => {
                    self.work.add_frame(0);
                    self.refused += 1;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

pub struct Source<'s> {
    pair: usize,
    stats: &'s RxStats,
    coalescing: Coalescing,
    /// One that learns its addresses from DHCP.
    tenant: Option<Arc<Tenant>>,
    /// In a direct read, the header and whatever does not fit the guest's buffers.
    scratch: Vec<u8>,
}

impl<'s> Source<'s> {
    pub fn new(pair: usize, coalescing: Coalescing, stats: &'s RxStats) -> Self {
        Self { pair, stats, coalescing, tenant: None, scratch: vec![0; SLOT] }
    }

    pub fn set_tenant(&mut self, tenant: Option<Arc<Tenant>>) {
        self.tenant = tenant.filter(|tenant| tenant.guard.uses_dhcp());
    }

    /// Reads what `budget` allows.
    pub fn read(
        &mut self,
        tap: &mut QueueIo,
        budget: Budget,
        slots: &mut Slots,
        guest: Option<&mut Guest<'_>>,
    ) -> io::Result<ReadOutcome> {
        let mut intake = ReadOutcome::default();
        if budget.reads == 0 {
            return Ok(intake);
        }
        if let Some(guest) = guest
            && budget.direct > 0
            && self.may_read_into(guest)
        {
            intake = self.read_direct(tap, budget, slots, guest)?;
        }
        if intake.work.frames == 0 && !intake.tap_empty {
            intake = self.stage(tap, budget.reads, slots)?;
        }
        probe!(vhost_user_tap, rx_batch, self.pair, intake.work.frames - intake.refused);
        Ok(intake)
    }

    /// A checksum cannot be completed in the guest's memory, and no lease can be believed there.
    fn may_read_into(&self, guest: &Guest<'_>) -> bool {
        let completes_checksums =
            self.coalescing.is_on() && !guest.offloads().contains(Offloads::CSUM);
        !completes_checksums && self.tenant.is_none()
    }

    /// Reads up to `count` frames into `slots`, with one system call.
    pub fn stage(
        &self,
        tap: &mut QueueIo,
        count: usize,
        slots: &mut Slots,
    ) -> io::Result<ReadOutcome> {
        let (mut intake, earlier) = (ReadOutcome::default(), slots.len());
        intake.add(slots.fill(tap, count)?)?;
        if let Some(tenant) = &self.tenant {
            for index in earlier..slots.len() {
                let frame = slots.get(index).and_then(|frame| frame.get(HEADER_LEN..));
                frame.and_then(guard::lease_in).into_iter().for_each(|lease| tenant.learn(lease));
            }
        }
        Ok(self.counted(intake))
    }

    /// Reads frames one by one into the guest's buffers. A batch could not: each read would need
    /// its own 64 KiB of them, and the unused ones would break the order of completion. It ends
    /// with a frame that has to be segmented after all.
    fn read_direct(
        &mut self,
        tap: &mut QueueIo,
        budget: Budget,
        slots: &mut Slots,
        guest: &mut Guest<'_>,
    ) -> io::Result<ReadOutcome> {
        let (mut intake, offloads) = (ReadOutcome::default(), guest.offloads());
        while intake.work.frames < budget.direct
            && !guest.unpublished().reaches(budget.quota)
            && !intake.tap_empty
            && !intake.work.ends_turn()
        {
            let Some(buffers) = guest.direct_buffers() else { break };
            let (header, overflow) = self.scratch.split_at_mut(HEADER_LEN);
            let (mut batch, mut offered) = (tap.batch(), 0);
            let buffers = buffers.inspect(|buffer| offered += buffer.len());
            batch.push([header.into()].into_iter().chain(buffers).chain([overflow.into()]));
            let outcome = batch.read()?[0];
            intake.add(&[outcome])?;
            let Ok(len) = outcome.map(|len| (len as usize).saturating_sub(HEADER_LEN)) else {
                continue;
            };
            if !Header::of(&self.scratch).suits(offloads) {
                slots.push(|slot| self.reassemble(guest, offered, len, slot));
                break;
            }
            guest.complete_direct(&mut self.scratch[..HEADER_LEN], len);
        }
        Ok(self.counted(intake))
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

    fn counted(&self, intake: ReadOutcome) -> ReadOutcome {
        self.stats.queue.trips.add(intake.work.frames);
        self.stats.queue.took_batch(intake.work.frames);
        if intake.refused > 0 {
            self.stats.queue.dropped(DropReason::Refused, intake.refused);
        }
        intake
    }
}
