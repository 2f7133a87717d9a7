//! The TAP and its workers, which outlive each connection and follow its session.

use std::collections::BTreeSet;

use super::connection::DeviceControl;
use super::error::Fatal;
use super::message::Scope;
use super::session::Session;
use crate::stats::{ControlStats, DropReason, PairStats, TapStats, Throttle};
use crate::tap::{Offloads, Tap};
use crate::worker::{Plan, Worker};

pub struct Device {
    tap: Tap,
    workers: Vec<Worker>,
    carrier: bool,
    offloads: Offloads,
    /// The frames lost to stalls when the present one began.
    lost_before_stall: u64,
    /// No RX ring of this front end has run yet, so a stall is to be expected.
    booting: bool,
    /// The stalled pairs that have had a warning.
    reported: BTreeSet<usize>,
    pub stats: ControlStats,
    pub warnings: Throttle,
    /// Apart from the warnings, so that routine lines do not crowd those out.
    pub notices: Throttle,
}

impl Device {
    pub fn new(tap: Tap, workers: Vec<Worker>) -> Result<Self, Fatal> {
        let mut device = Self {
            warnings: Throttle::new(tap.name().into()),
            notices: Throttle::new(tap.name().into()),
            tap,
            workers,
            carrier: false,
            offloads: Offloads::empty(),
            lost_before_stall: 0,
            booting: true,
            reported: BTreeSet::new(),
            stats: ControlStats::default(),
        };
        device.follow_nobody()?;
        Ok(device)
    }

    pub fn new_session(&self) -> Session {
        Session::new(self.workers.len(), self.tap.supported_offloads())
    }

    /// The front end has gone: its frames are discarded, and the TAP shows no carrier.
    pub fn follow_nobody(&mut self) -> Result<(), Fatal> {
        self.pause(Scope::Everybody)?;
        for pair in (0..self.workers.len()).rev() {
            if self.tap.is_attached(pair) {
                self.retire(pair, DropReason::Disconnected)?;
            }
        }
        self.booting = true;
        self.offloads = Offloads::empty();
        self.tap.set_offloads(self.offloads)?;
        self.workers.iter_mut().try_for_each(|worker| Ok(worker.resume(Plan::default())?))
    }

    /// Brings the TAP in line with the workers, after one has had news.
    pub fn follow_workers(&mut self) -> Result<(), Fatal> {
        self.workers.iter_mut().try_for_each(Worker::check)?;
        let (before, stalled) = (self.tap.shedding().clone(), self.stalled());
        if before.is_empty() && !stalled.is_empty() {
            self.lost_before_stall = self.tap.stats()?.shed;
        }
        self.tap.set_shedding(stalled.clone())?;
        for &pair in stalled.difference(&before) {
            if self.booting {
                self.notices
                    .info(format_args!("discarding frames until the guest's driver starts"));
                continue;
            }
            self.reported.insert(pair);
            self.warnings.warn(format_args!(
                "the guest takes no frames on pair {pair}; discarding them until it does"
            ));
        }
        for pair in &self.reported - &stalled {
            self.reported.remove(&pair);
            let shed = self.tap.stats()?.shed - self.lost_before_stall;
            let read = self.workers[pair].stats().rx.queue.drops[&DropReason::Stalled].get();
            self.warnings.warn(format_args!(
                "the guest takes frames on pair {pair} again; the kernel discarded {shed} meanwhile, \
                 and the backend {read} in all stalls of this pair"
            ));
        }
        Ok(())
    }

    pub fn tap_stats(&self) -> Result<TapStats, Fatal> {
        Ok(self.tap.stats()?)
    }

    pub fn pair_stats(&self) -> Vec<PairStats> {
        self.workers.iter().map(|worker| worker.stats().clone()).collect()
    }

    fn stalled(&self) -> BTreeSet<usize> {
        (0..self.workers.len()).filter(|pair| self.workers[*pair].is_stalled()).collect()
    }

    /// Stops the flow of frames to a pair. The kernel would purge those that wait without counting
    /// them, so they are read first. The first pair cannot be detached, and loses the carrier.
    fn retire(&mut self, pair: usize, reason: DropReason) -> Result<(), Fatal> {
        let purged = BTreeSet::from([pair, self.tap.last_attached()]);
        let others = self.tap.shedding() - &purged;
        self.tap.set_shedding(&others | &purged)?;
        self.reported.remove(&pair);
        purged.into_iter().try_for_each(|pair| self.workers[pair].flush(reason))?;
        if pair == 0 {
            self.carrier = false;
            self.tap.set_carrier(false)?;
        } else {
            self.tap.set_attached(pair, false)?;
        }
        Ok(self.tap.set_shedding(others)?)
    }
}

impl DeviceControl for Device {
    fn pause(&mut self, scope: Scope) -> Result<(), Fatal> {
        let workers = match scope {
            Scope::Nobody => &mut [],
            Scope::Pair(pair) => self.workers.get_mut(pair..=pair).unwrap_or_default(),
            Scope::Everybody => &mut self.workers[..],
        };
        Ok(workers.iter_mut().try_for_each(Worker::pause)?)
    }

    fn follow(&mut self, session: &Session) -> Result<(), Fatal> {
        if self.offloads != session.offloads() {
            self.offloads = session.offloads();
            self.tap.set_offloads(self.offloads)?;
        }
        for pair in 1..self.workers.len() {
            match (self.tap.is_attached(pair), session.receives_on(pair)) {
                (false, true) => self.tap.set_attached(pair, true)?,
                (true, false) => self.retire(pair, DropReason::QueueDisabled)?,
                _ => {}
            }
        }
        if !std::mem::replace(&mut self.carrier, true) {
            self.tap.set_carrier(true)?;
        }
        for (pair, worker) in
            self.workers.iter_mut().enumerate().filter(|(_, worker)| worker.is_paused())
        {
            let plan = session.plan(pair);
            self.booting &= plan.rx.is_none();
            worker.resume(plan)?;
        }
        Ok(())
    }

    fn announce(&mut self, frame: &[u8]) {
        match self.tap.send(frame) {
            Ok(()) => self.stats.announcements += 1,
            Err(error) => self.warnings.warn(format_args!("cannot announce the guest: {error}")),
        }
    }

    fn check_mtu(&mut self, mtu: u16) {
        if let Some(ours) = self.tap.mtu().ok().filter(|ours| *ours != u32::from(mtu)) {
            self.warnings.warn(format_args!(
                "the guest's MTU is {mtu} and the TAP's is {ours}; fix: sudo ip link set {} mtu {mtu}",
                self.tap.name()
            ));
        }
    }
}
