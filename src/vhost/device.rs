//! The TAP and its workers. They outlive each connection, and are configured from its session.
//!
//! Invariant: before a queue is detached or loses its carrier, its frames are read and counted,
//! since the kernel would purge them uncounted.

use std::io;
use std::os::fd::BorrowedFd;

use super::connection::DeviceControl;
use super::error::Fatal;
use super::features::Card;
use super::health::{Change, HealthLog};
use super::message::Scope;
use super::postcopy::Pager;
use super::session::{QueueUse, Session};
use crate::admin::Files;
use crate::logging::{LogLimiter, LogWriter};
use crate::offload::Coalescing;
use crate::packet::Offloads;
use crate::rate_limit::Limits;
use crate::rx_policy::{Gso, Health};
use crate::stats::{ControlStats, DropReason, PairStats, TapStats};
use crate::take_over::{SavedDevice, WorkerSnapshot};
use crate::tap::{EarlyDrop, LinkState, Origin, Pacer, Tap};
use crate::worker::{self, PairConfig, Status, Worker};

/// A qdisc refills the TAP's ring in a softirq, so a round of draining may yield only one ring's
/// worth. This many pass 16,384 frames through a ring of 4.
const DRAIN_ROUNDS: usize = 4096;
/// The softirq may lag. A backlog that does not shrink for this many rounds is shaped or still fed.
const ROUNDS_WITHOUT_PROGRESS: usize = 20;

pub struct Device {
    tap: Tap,
    card: Card,
    workers: Vec<Worker>,
    pager: Option<Pager>,
    carrier: bool,
    coalescing: Coalescing,
    gso: Gso,
    /// What the guest has accepted, and what the TAP has been told.
    accepted: Offloads,
    offloads: Option<Offloads>,
    /// No RX ring of this front end has run yet, so a stall is to be expected.
    booting: bool,
    health: Vec<HealthLog>,
    /// They hold from each worker's next resume on.
    pub limits: Limits,
    pub stats: ControlStats,
    pub warnings: LogLimiter,
    /// Apart from the warnings, so that routine lines do not crowd those out.
    pub notices: LogLimiter,
}

impl Device {
    /// The workers stay paused until `disconnect` or `apply_session`.
    pub fn new(
        tap: Tap,
        card: Card,
        workers: Vec<Worker>,
        pager: Option<Pager>,
        coalescing: Coalescing,
        limits: Limits,
    ) -> Self {
        Self {
            warnings: LogLimiter::new(tap.name().into()),
            notices: LogLimiter::new(tap.name().into()),
            health: vec![HealthLog::default(); workers.len()],
            tap,
            card,
            workers,
            pager,
            carrier: false,
            coalescing,
            gso: Gso::All,
            accepted: Offloads::empty(),
            offloads: None,
            booting: true,
            limits,
            stats: ControlStats::default(),
        }
    }

    pub fn save(&self, files: &mut Files) -> io::Result<SavedDevice> {
        Ok(SavedDevice { tap: self.tap.save(files)?, stats: self.control_stats() })
    }

    pub fn control_stats(&self) -> ControlStats {
        let log_lines_lost = self.stats.log_lines_lost.saturating_add(LogWriter::lost_lines());
        ControlStats { log_lines_lost, ..self.stats.clone() }
    }

    /// Pauses the workers, and takes what they hold.
    pub fn take_snapshot(&mut self) -> Result<Vec<WorkerSnapshot>, Fatal> {
        Ok(self.workers.iter_mut().map(Worker::take_snapshot).collect::<Result<_, _>>()?)
    }

    pub fn restore_snapshot(&mut self, snapshots: Vec<WorkerSnapshot>) -> Result<(), Fatal> {
        Ok(self
            .workers
            .iter_mut()
            .zip(snapshots)
            .try_for_each(|(worker, snapshot)| worker.restore_snapshot(snapshot))?)
    }

    /// Takes the TAP from a predecessor that has let go of it.
    pub fn take_ownership(&mut self, saved: SavedDevice, sndbuf: Option<u32>) -> Result<(), Fatal> {
        self.stats =
            ControlStats { take_overs: saved.stats.take_overs.saturating_add(1), ..saved.stats };
        self.tap.set_send_buffer(sndbuf)?;
        Ok(self.tap.take_ownership()?)
    }

    pub fn new_session(&self) -> Session {
        Session::new(&self.card, self.tap.link_state(), self.pager.clone())
    }

    /// What becomes readable when the TAP's link may have changed.
    pub fn link_events(&self) -> BorrowedFd<'_> {
        self.tap.link_events()
    }

    pub fn update_link(&mut self) -> LinkState {
        self.tap.update_link()
    }

    /// Another VM has come, which owes nothing for the last. It holds from each worker's next resume.
    pub fn forget_debts(&mut self) {
        self.limits.as_changes().apply(&mut self.limits);
        self.tap.replace_pacer(Pacer::default());
    }

    /// The front end has gone: its frames are discarded, and the TAP shows no carrier.
    pub fn disconnect(&mut self) -> Result<(), Fatal> {
        self.pause(Scope::AllPairs)?;
        // The next front end would wait if this were paced by what the last has used up.
        let pacer = self.tap.replace_pacer(Pacer::default());
        for pair in (0..self.workers.len()).rev() {
            if self.tap.is_attached(pair) {
                self.stop_queue(pair, DropReason::Disconnected)?;
            }
        }
        (self.booting, self.accepted) = (true, Offloads::empty());
        self.update_offloads()?;
        self.tap.replace_pacer(pacer);
        self.workers.iter_mut().try_for_each(|worker| Ok(worker.resume(PairConfig::default())?))
    }

    /// Brings the TAP in line with the workers, after one has changed its status.
    pub fn apply_worker_status(&mut self) -> Result<(), Fatal> {
        self.workers.iter_mut().try_for_each(Worker::check)?;
        let statuses = Vec::from_iter(self.workers.iter().map(Worker::status));
        let early_drop =
            |(pair, status): (usize, &Status)| Some((pair, status.early_drop.clone()?));
        self.tap.set_early_drop(statuses.iter().enumerate().filter_map(early_drop).collect())?;
        self.gso = statuses.iter().map(|status| status.gso).min().unwrap_or_default();
        self.update_offloads()?;
        for (pair, Status { health, .. }) in statuses.into_iter().enumerate() {
            if health != self.health[pair].health() {
                let drops = &self.workers[pair].stats().rx.queue.drops;
                let shed = self.tap.stats().device.map_or(0, |device| device.shed);
                let discarded = drops[&DropReason::Stalled].get();
                let change = Change { pair, health, booting: self.booting, shed, discarded };
                self.health[pair].update(change, &self.warnings, &self.notices);
            }
        }
        Ok(())
    }

    pub fn tap_stats(&self) -> TapStats {
        let pairs = |health| {
            (0..self.health.len()).filter(|pair| self.health[*pair].health() == health).collect()
        };
        let (stalled_pairs, slow_pairs) = (pairs(Health::Stalled), pairs(Health::Slow));
        TapStats {
            stalled_pairs,
            slow_pairs,
            coalescing_paused: self.coalescing.is_on() && self.gso != Gso::All,
            ..self.tap.stats()
        }
    }

    pub fn pair_stats(&self) -> Vec<PairStats> {
        self.workers.iter().map(|worker| worker.stats().clone()).collect()
    }

    fn update_offloads(&mut self) -> Result<(), Fatal> {
        let offloads = self.coalescing.tap_offloads(self.accepted, self.gso);
        if self.offloads.replace(offloads) != Some(offloads) {
            self.tap.set_offloads(offloads)?;
        }
        Ok(())
    }

    /// Stops the flow of frames to a pair. The kernel would purge those that wait without counting
    /// them, so they are read first. The first pair cannot be detached, and loses the carrier.
    fn stop_queue(&mut self, pair: usize, reason: DropReason) -> Result<(), Fatal> {
        let mut others = self.tap.early_drop().clone();
        others.remove(&pair);
        let mut with_it = others.clone();
        with_it.insert(pair, EarlyDrop::ALL);
        self.tap.set_early_drop(with_it)?;
        self.health[pair] = HealthLog::default();
        self.drain(pair, |worker| worker.flush(reason))?;
        if pair == 0 {
            self.carrier = false;
            self.tap.set_carrier(false)?;
        } else {
            if pair != self.tap.last_attached() {
                self.drain(self.tap.last_attached(), Worker::drain)?;
            }
            self.tap.set_attached(pair, false)?;
        }
        Ok(self.tap.set_early_drop(others)?)
    }

    /// Has a pair's worker `read` its queue for as long as that empties the qdisc in front of it.
    fn drain(
        &mut self,
        pair: usize,
        read: impl Fn(&mut Worker) -> Result<(), worker::Error>,
    ) -> Result<(), Fatal> {
        let (mut lowest, mut without_progress) = (u64::MAX, 0);
        for _ in 0..DRAIN_ROUNDS {
            read(&mut self.workers[pair])?;
            let backlog = self.tap.backlog(pair);
            without_progress = if backlog < lowest { 0 } else { without_progress + 1 };
            lowest = lowest.min(backlog);
            if backlog == 0 || without_progress == ROUNDS_WITHOUT_PROGRESS {
                break;
            }
        }
        Ok(())
    }
}

impl DeviceControl for Device {
    fn pause(&mut self, scope: Scope) -> Result<(), Fatal> {
        let workers = match scope {
            Scope::NoPair => &mut [],
            Scope::Pair(pair) => self.workers.get_mut(pair..=pair).unwrap_or_default(),
            Scope::AllPairs => &mut self.workers[..],
        };
        Ok(workers.iter_mut().try_for_each(Worker::pause)?)
    }

    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal> {
        self.accepted = session.offloads();
        self.update_offloads()?;
        for pair in 1..self.workers.len() {
            match (self.tap.is_attached(pair), session.queue_use(pair)) {
                (false, QueueUse::Attach) => self.tap.set_attached(pair, true)?,
                (true, QueueUse::Detach) => self.stop_queue(pair, DropReason::QueueDisabled)?,
                _ => {}
            }
        }
        if !std::mem::replace(&mut self.carrier, true) {
            self.tap.set_carrier(true)?;
        }
        for (pair, worker) in
            self.workers.iter_mut().enumerate().filter(|(_, worker)| worker.is_paused())
        {
            let filtered = self.tap.origin() == Some(Origin::Filtered);
            let (limits, send_buffer) = (self.limits.clone(), self.tap.send_buffer(pair));
            let config = PairConfig { limits, send_buffer, filtered, ..session.pair_config(pair) };
            self.booting &= config.rx.is_none();
            worker.resume(config)?;
        }
        Ok(())
    }

    fn announce(&mut self, frame: &[u8]) {
        match self.tap.send(frame) {
            Ok(()) => self.stats.announcements += 1,
            Err(error) => self.warnings.warn(format_args!("cannot announce the guest: {error}")),
        }
    }

    fn warnings(&self) -> &LogLimiter {
        &self.warnings
    }

    fn stats(&mut self) -> &mut ControlStats {
        &mut self.stats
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
