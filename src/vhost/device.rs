//! The TAP and its workers. They outlive each connection, and are configured from its session.
//!
//! Invariant: before a queue is detached or loses its carrier, its frames are read and counted,
//! since the kernel would purge them uncounted. A change to the TAP that fails is tried again, and
//! never ends the backend.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::device_control::DeviceControl;
use super::error::Fatal;
use super::features::Card;
use super::health::{Change, HealthLog};
use super::message::Scope;
use super::pacing::Pacer;
use super::postcopy::PostcopySupport;
use super::session::{QueueUse, Session};
use crate::card::Tenant;
use crate::guard::Frame;
use crate::logging::{LogLimiter, LogWriter};
use crate::offload::Coalescing;
use crate::packet::{Header, Offloads};
use crate::rate_limit::Limits;
use crate::rx_policy::{Gso, Health};
use crate::stats::{ControlStats, DropReason, PairStats, TapStats};
use crate::take_over::SavedPair;
use crate::tap::{EarlyDrop, Tap};
use crate::worker::{PairConfig, Status, Worker};

/// A qdisc refills the TAP's ring in a softirq, so a round of draining may yield only one ring's
/// worth. This many pass 16,384 frames through a ring of 4.
const DRAIN_ROUNDS: usize = 4096;
/// The softirq may lag. A backlog that does not shrink for this many rounds is shaped or still fed.
const ROUNDS_WITHOUT_PROGRESS: usize = 20;
/// The time after which a change to the TAP that has failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub struct Device {
    tap: Tap,
    card: Card,
    workers: Vec<Worker>,
    postcopy: PostcopySupport,
    coalescing: Coalescing,
    gso: Gso,
    /// What the guest has accepted.
    accepted: Offloads,
    /// What the TAP has been told, if that is known.
    offloads: Option<Offloads>,
    carrier: Option<bool>,
    /// When to try again, after a change to the TAP has failed.
    retry_at: Option<Instant>,
    pacer: Pacer,
    /// Until then, the front end and the workers may cause no further change to the TAP.
    front_end_paced: Option<Instant>,
    workers_paced: Option<Instant>,
    /// A worker has changed its status meanwhile.
    status_pending: bool,
    /// No RX ring of this front end has run yet, so a stall is to be expected.
    booting: bool,
    health: Vec<HealthLog>,
    /// They hold from each worker's next resume on.
    pub limits: Limits,
    pub tenant: Option<Arc<Tenant>>,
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
        postcopy: PostcopySupport,
        coalescing: Coalescing,
        limits: Limits,
        tenant: Option<Arc<Tenant>>,
    ) -> Self {
        Self {
            warnings: LogLimiter::new(tap.name().into()),
            notices: LogLimiter::new(tap.name().into()),
            health: vec![HealthLog::default(); workers.len()],
            tap,
            card,
            workers,
            postcopy,
            coalescing,
            gso: Gso::All,
            accepted: Offloads::empty(),
            offloads: None,
            carrier: None,
            retry_at: None,
            pacer: Pacer::default(),
            front_end_paced: None,
            workers_paced: None,
            status_pending: false,
            booting: true,
            limits,
            tenant,
            stats: ControlStats::default(),
        }
    }

    pub fn control_stats(&self) -> ControlStats {
        let log_lines_lost = self.stats.log_lines_lost.saturating_add(LogWriter::lost_lines());
        ControlStats { log_lines_lost, ..self.stats.clone() }
    }

    /// Pauses the workers, and takes what they hold.
    pub fn take_snapshot(&mut self) -> Result<Vec<SavedPair>, Fatal> {
        self.workers.iter_mut().map(Worker::take_snapshot).collect()
    }

    pub fn restore_snapshot(&mut self, snapshots: Vec<SavedPair>) -> Result<(), Fatal> {
        let mut pairs = self.workers.iter_mut().zip(snapshots);
        pairs.try_for_each(|(worker, snapshot)| worker.restore_snapshot(snapshot))
    }

    /// Takes the TAP from a predecessor that has let go of it. That cannot be undone, so it cannot
    /// fail.
    pub fn take_ownership(&mut self, stats: ControlStats, sndbuf: Option<u32>) {
        self.stats = ControlStats { take_overs: stats.take_overs.saturating_add(1), ..stats };
        self.tap.choose_send_buffer(sndbuf);
        self.refresh_tap();
    }

    pub fn new_session(&self) -> Session {
        Session::new(&self.card, self.tap.link_state(), self.postcopy.clone())
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    pub fn handle_link_events(&mut self) {
        self.tap.handle_link_events();
    }

    /// Whether the guest kicks rings that look blank, as those in private memory do.
    pub fn kicks_blank_rings(&self) -> bool {
        self.workers[0].kicked_blank_ring()
    }

    /// Another VM has come, which owes nothing for the last. It holds from each worker's next resume.
    pub fn forget_debts(&mut self) {
        self.limits.as_changes().apply(&mut self.limits);
        self.pacer = Pacer::default();
    }

    /// Until then, the front end's messages and the driver's commands must wait.
    pub fn front_end_paced(&self) -> Option<Instant> {
        self.front_end_paced
    }

    /// When `apply_worker_status` or `take_retry` has work, even if nothing comes.
    pub fn due(&self) -> Option<Instant> {
        let status = if self.status_pending { self.workers_paced } else { None };
        status.into_iter().chain(self.retry_at).min()
    }

    /// Whether the changes that have failed are due again. The workers must then be paused and
    /// resumed, which makes the rest of those.
    pub fn take_retry(&mut self) -> bool {
        let due = self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
        if due {
            self.refresh_tap();
        }
        due
    }

    /// The front end has gone: its frames are discarded, and the TAP shows no carrier.
    pub fn disconnect(&mut self) -> Result<(), Fatal> {
        self.pause(Scope::AllPairs)?;
        for pair in (0..self.workers.len()).rev() {
            if self.tap.is_attached(pair) {
                self.stop_queue(pair, DropReason::Disconnected)?;
            }
        }
        self.booting = true;
        self.accepted = Offloads::empty();
        self.update_offloads();
        // The next front end does not wait for what the last has caused.
        self.tap.take_changes();
        self.front_end_paced = None;
        (0..self.workers.len()).try_for_each(|pair| self.resume(pair, PairConfig::default()))
    }

    /// Gives a worker what the front end has set up for it, and what the device adds.
    fn resume(&mut self, pair: usize, config: PairConfig) -> Result<(), Fatal> {
        self.workers[pair].resume(PairConfig {
            limits: self.limits.clone(),
            send_buffer: self.tap.send_buffer(pair),
            short_qdisc: self.tap.has_short_qdisc(),
            tenant: self.tenant.clone(),
            ..config
        })
    }

    /// A worker has changed its status, or has ended.
    pub fn note_worker_status(&mut self) -> Result<(), Fatal> {
        self.status_pending = true;
        self.workers.iter_mut().try_for_each(Worker::check)
    }

    /// Brings the TAP in line with the workers, as soon as the pacing allows. Of several changes
    /// meanwhile, only the last is made.
    pub fn apply_worker_status(&mut self) {
        if !self.status_pending || self.workers_paced.is_some_and(|end| Instant::now() < end) {
            return;
        }
        self.status_pending = false;
        let statuses = Vec::from_iter(self.workers.iter().map(Worker::status));
        let early_drop =
            |(pair, status): (usize, &Status)| Some((pair, status.early_drop.clone()?));
        self.set_early_drop(statuses.iter().enumerate().filter_map(early_drop).collect());
        self.gso = statuses.iter().map(|status| status.gso).min().unwrap_or_default();
        self.update_offloads();
        self.workers_paced = self.pacer.charge(self.tap.take_changes());
        for (pair, Status { health, .. }) in statuses.into_iter().enumerate() {
            if health != self.health[pair].health() {
                let drops = &self.workers[pair].stats().rx.queue.drops;
                let shed = self.tap.stats().device.map_or(0, |device| device.shed);
                let discarded = drops[&DropReason::Stalled].get();
                let change = Change { pair, health, booting: self.booting, shed, discarded };
                self.health[pair].update(change, &self.warnings, &self.notices);
            }
        }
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

    /// Returns whether the change has been made. If not, it is logged, and tried again later.
    fn change_tap(&mut self, what: &str, change: impl FnOnce(&mut Tap) -> io::Result<()>) -> bool {
        let Err(error) = change(&mut self.tap) else { return true };
        // A TAP that has been deleted ends its workers, which say so.
        if !matches!(error.raw_os_error(), Some(libc::EBADFD | libc::ENODEV)) {
            self.warnings.warn(format_args!("cannot {what}, and will try again: {error}"));
        }
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
        false
    }

    fn refresh_tap(&mut self) {
        self.change_tap("set the filter and the send buffer", Tap::refresh);
    }

    fn update_offloads(&mut self) {
        let offloads = self.coalescing.tap_offloads(self.accepted, self.gso);
        if self.offloads != Some(offloads) {
            let done = self.change_tap("set the offloads", |tap| tap.set_offloads(offloads));
            self.offloads = done.then_some(offloads);
        }
    }

    fn set_carrier(&mut self, on: bool) {
        if self.carrier != Some(on) {
            self.carrier =
                self.change_tap("set the carrier", |tap| tap.set_carrier(on)).then_some(on);
        }
    }

    fn set_early_drop(&mut self, pairs: BTreeMap<usize, EarlyDrop>) {
        self.change_tap("set the filter", |tap| tap.set_early_drop(pairs));
    }

    fn set_attached(&mut self, pair: usize, attached: bool) {
        self.change_tap("attach or detach a queue", |tap| tap.set_attached(pair, attached));
    }

    /// Stops the flow of frames to a pair. The kernel would purge those that wait without counting
    /// them, so they are read first. The first pair cannot be detached, and loses the carrier.
    fn stop_queue(&mut self, pair: usize, reason: DropReason) -> Result<(), Fatal> {
        let mut others = self.tap.early_drop().clone();
        others.remove(&pair);
        let mut with_it = others.clone();
        with_it.insert(pair, EarlyDrop::ALL);
        self.set_early_drop(with_it);
        self.health[pair] = HealthLog::default();
        self.drain(pair, |worker| worker.flush(reason))?;
        if pair == 0 {
            self.set_carrier(false);
        } else {
            if pair != self.tap.last_attached() {
                self.drain(self.tap.last_attached(), Worker::drain)?;
            }
            self.set_attached(pair, false);
        }
        self.set_early_drop(others);
        Ok(())
    }

    /// Has a pair's worker `read` its queue for as long as that empties the qdisc in front of it.
    fn drain(
        &mut self,
        pair: usize,
        read: impl Fn(&mut Worker) -> Result<(), Fatal>,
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
        workers.iter_mut().try_for_each(Worker::pause)
    }

    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal> {
        self.accepted = session.offloads();
        self.update_offloads();
        for pair in 1..self.workers.len() {
            match (self.tap.is_attached(pair), session.queue_use(pair)) {
                (false, QueueUse::Attach) => self.set_attached(pair, true),
                (true, QueueUse::Detach) => self.stop_queue(pair, DropReason::QueueDisabled)?,
                _ => {}
            }
        }
        self.set_carrier(true);
        if let Some(end) = self.pacer.charge(self.tap.take_changes()) {
            self.front_end_paced = Some(end);
        }
        for pair in 0..self.workers.len() {
            if self.workers[pair].is_paused() {
                let config = session.pair_config(pair);
                self.booting &= config.rx.is_none();
                self.resume(pair, config)?;
            }
        }
        Ok(())
    }

    fn announce(&mut self, frame: &[u8]) {
        let whole = Frame { header: Header::default(), head: frame, len: frame.len() };
        if self.tenant.as_ref().is_some_and(|tenant| tenant.guard.judge(whole, &[]).is_err()) {
            self.warnings
                .warn(format_args!("cannot announce the guest: its MAC is not the card's"));
            return;
        }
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
        if let Some(ours) =
            self.tap.current_link().map(|link| link.mtu).filter(|ours| *ours != u32::from(mtu))
        {
            self.warnings.warn(format_args!(
                "the guest's MTU is {mtu} and the TAP's is {ours}; fix: sudo ip link set {} mtu {mtu}",
                self.tap.name()
            ));
        }
    }
}
