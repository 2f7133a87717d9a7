//! The worker's thread: gives each direction its turn, and sleeps when neither has work.
//!
//! Invariant: before it sleeps it asks for a kick on each ring that it waits for, and then looks at
//! that ring once more.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use vhost_user_backend::{VringState, VringT};

use super::busy_poll::Spinner;
use super::pair_config::{PairConfig, RingConfig};
use super::poller::{Poller, Ready};
use super::rx::{Guest, Rx, Sleep};
use super::settings::Settings;
use super::shared::Shared;
use super::turn::Turn;
use super::tx::Tx;
use crate::logging::LogLimiter;
use crate::offload::{Merger, Span};
use crate::ring::{Access, Ring};
use crate::stats::{DropReason, Mistake, QueueStats};
use crate::take_over::WorkerSnapshot;
use crate::tap::SendBuffer;
use crate::tap_io::{QueueIo, Uring};

/// QEMU 11 kicks a ring itself when it starts that, so a kick this soon need not be the guest's.
const FRONT_END_KICKS: Duration = Duration::from_millis(50);

/// What a worker keeps across its pauses.
pub struct EventLoop<'s> {
    pair: usize,
    settings: &'s Settings,
    shared: &'s Shared,
    warnings: &'s LogLimiter,
    tap: QueueIo,
    poller: Poller,
    rx: Rx<'s>,
    resumed_at: Instant,
}

impl<'s> EventLoop<'s> {
    pub fn new(
        pair: usize,
        queue: Arc<File>,
        uring: Option<Uring>,
        settings: &'s Settings,
        shared: &'s Shared,
        warnings: &'s LogLimiter,
    ) -> io::Result<Self> {
        let mut rx = Rx::new(pair, settings.rules, settings.coalescing, &shared.stats.rx);
        let tap = QueueIo::new(queue, uring, rx.slot_memory())?;
        let poller = Poller::new(tap.as_raw_fd(), shared.pause_event.as_raw_fd())?;
        Ok(Self { pair, settings, shared, warnings, tap, poller, rx, resumed_at: Instant::now() })
    }

    pub fn flush(&mut self, reason: DropReason) -> io::Result<()> {
        self.rx.flush(&mut self.tap, reason)?;
        self.shared.kicked_blank_ring.store(false, Relaxed);
        self.report();
        Ok(())
    }

    pub fn drain(&mut self) -> io::Result<()> {
        self.rx.drain(&mut self.tap)
    }

    pub fn take_snapshot(&mut self) -> WorkerSnapshot {
        let (frames, policy_state) = self.rx.take_snapshot();
        let frames = frames.into_iter().map(Into::into).collect();
        WorkerSnapshot {
            frames,
            stats: self.shared.stats.clone(),
            policy_state: Some(policy_state),
        }
    }

    pub fn restore_snapshot(&mut self, snapshot: WorkerSnapshot) {
        self.shared.stats.assign(&snapshot.stats);
        self.rx.restore_snapshot(snapshot.frames.iter(), snapshot.policy_state);
    }

    /// Serves `config` until it is told to pause. The rings' locks are held throughout.
    pub fn run(&mut self, config: &PairConfig) -> io::Result<()> {
        let [mut rx_state, mut tx_state] =
            [&config.rx, &config.tx].map(|ring| ring.as_ref().map(|ring| ring.vring.get_mut()));
        let kicks = [(&rx_state, Ready::RX_KICK), (&tx_state, Ready::TX_KICK)]
            .map(|(state, meaning)| state.as_deref().and_then(kick_fd).map(|fd| (fd, meaning)));
        for (fd, meaning) in kicks.into_iter().flatten() {
            self.poller.add(fd, meaning)?;
        }

        self.resumed_at = Instant::now();
        self.rx.set_rules(self.settings.rules(config.short_qdisc));
        let stats = &self.shared.stats;
        loop {
            let room_for_header = Access::Write(config.format.header_len);
            let rx = self.open(
                config,
                &config.rx,
                rx_state.as_deref_mut(),
                room_for_header,
                &stats.rx.queue,
            );
            let tx = self.open(
                config,
                &config.tx,
                tx_state.as_deref_mut(),
                Access::Read,
                &stats.tx.queue,
            );
            if let (Poll::Ready(rx), Poll::Ready(tx)) = (rx, tx) {
                self.serve_rings(config, rx, tx)?;
                break;
            } else if self.await_rings(config)?.contains(Ready::PAUSE) {
                break;
            }
        }
        kicks.into_iter().flatten().try_for_each(|(fd, _)| self.poller.remove(fd))
    }

    fn open<'a>(
        &self,
        config: &'a PairConfig,
        ring: &'a Option<RingConfig>,
        state: Option<&'a mut VringState>,
        access: Access,
        stats: &'a QueueStats,
    ) -> Poll<Option<Ring<'a>>>
    where
        's: 'a,
    {
        let Some((ring, state)) = ring.as_ref().zip(state) else { return Poll::Ready(None) };
        Ring::open(state, ring.context(&config.memory, access, stats, self.warnings))
    }

    /// Sleeps while the memory of a ring itself cannot be reached.
    fn await_rings(&mut self, config: &PairConfig) -> io::Result<Ready> {
        self.poller.watch_tap(false, false)?;
        let ready = self.wait(config, true, [true; 2])?;
        self.handle_events(ready, None, None).map(|()| ready)
    }

    fn serve_rings<'a>(
        &mut self,
        config: &'a PairConfig,
        rx_ring: Option<Ring<'a>>,
        tx_ring: Option<Ring<'a>>,
    ) -> io::Result<()>
    where
        's: 'a,
    {
        let rx_ring = config.rx.as_ref().map(|ring| ring.id).zip(rx_ring);
        let (mut guest, batch) = (self.rx.attach(config, rx_ring), self.settings.rules.batch);
        self.tap.send_buffer = config.send_buffer;
        let span = match config.send_buffer {
            SendBuffer::Unlimited => Span::Batch,
            SendBuffer::Bytes(_) => Span::Neighbours,
        };
        let merger = Merger::new(self.settings.coalescing, span, config.format.header_len);
        let (stats, warnings) = (&self.shared.stats.tx, self.warnings);
        let tx =
            tx_ring.map(|ring| Tx::new(self.pair, ring, config, batch, merger, stats, warnings));
        self.serve(config, guest.as_mut(), tx)?;
        self.rx.detach(guest);
        Ok(())
    }

    fn serve<'a>(
        &mut self,
        config: &PairConfig,
        mut guest: Option<&mut Guest<'a>>,
        mut tx: Option<Tx<'a>>,
    ) -> io::Result<()> {
        let stats = &self.shared.stats.busy_poll;
        let mut spinner = Spinner::new(self.settings.busy_poll, stats, Instant::now());
        loop {
            let turn = self.take_turns(config, guest.as_deref_mut(), tx.as_mut())?;
            self.report();
            if turn != Turn::Idle {
                self.poller.tap_was_used();
            }

            let rx_blocked = guest.as_ref().is_some_and(|guest| guest.ring().is_blocked());
            let wait = if rx_blocked { Sleep::default() } else { self.rx.sleep() };
            let sleep = !spinner.spins_after(turn)
                && turn != Turn::Yielded
                && !tx.as_mut().is_some_and(Tx::request_kick)
                && !guest.as_mut().is_some_and(|guest| guest.request_kick(wait.kick));
            let deadlines = wait.deadline.into_iter().chain(tx.as_ref().and_then(Tx::deadline));
            if let Some(deadline) = deadlines.min().filter(|_| sleep) {
                self.poller.wake_by(deadline)?;
            }
            let awaits_room = tx.as_ref().is_some_and(Tx::awaits_tap);
            if sleep || wait.tap || awaits_room {
                self.poller.watch_tap(wait.tap, awaits_room)?;
            }

            let tx_blocked = tx.as_ref().is_some_and(|tx| tx.ring().is_blocked());
            let ready = self.wait(config, sleep, [rx_blocked, tx_blocked])?;
            if sleep {
                spinner.woke();
            }
            self.handle_events(ready, guest.as_deref_mut(), tx.as_mut())?;
            if ready.contains(Ready::PAUSE) {
                return Ok(());
            }
        }
    }

    /// Only here are the guest's buffers used. RX has no turn while its ring is blocked.
    fn take_turns<'a>(
        &mut self,
        config: &PairConfig,
        mut guest: Option<&mut Guest<'a>>,
        mut tx: Option<&mut Tx<'a>>,
    ) -> io::Result<Turn> {
        let _translations = config.memory.lock_for_use();
        if config.memory.can_miss() {
            let rx_ring = guest.as_deref_mut().map(Guest::ring_mut);
            rx_ring.into_iter().chain(tx.as_deref_mut().map(Tx::ring_mut)).for_each(Ring::refresh);
        }
        let sent = tx.map_or(Ok(Turn::Idle), |tx| tx.poll(&mut self.tap))?;
        if guest.as_ref().is_some_and(|guest| guest.ring().is_blocked()) {
            return Ok(sent);
        }
        Ok(self.rx.poll(&mut self.tap, guest)?.max(sent))
    }

    /// Collects the events, and with `sleep` waits for one.
    fn wait(
        &mut self,
        config: &PairConfig,
        sleep: bool,
        [rx_blocked, tx_blocked]: [bool; 2],
    ) -> io::Result<Ready> {
        let mut rings = config.rx.iter().chain(&config.tx);
        if config.memory.can_miss() && rings.any(|ring| ring.misses.has_new()) {
            self.shared.report_misses();
        }
        let start = (rx_blocked || tx_blocked).then(Instant::now);
        let ready = self.poller.wait(sleep)?;
        if let Some(time) = start.map(|start| start.elapsed()) {
            self.shared.stats.blocked_ns.add_time(time);
            if rx_blocked {
                self.rx.skip_blocked_time(time);
            }
        }
        Ok(ready)
    }

    fn report(&mut self) {
        if let Some(status) = self.rx.take_status() {
            self.shared.set_status(status);
        }
    }

    fn handle_events(
        &mut self,
        ready: Ready,
        guest: Option<&mut Guest<'_>>,
        mut tx: Option<&mut Tx<'_>>,
    ) -> io::Result<()> {
        if ready.contains(Ready::TAP_GONE) {
            return Err(Errno::EBADFD.into());
        }
        if ready.contains(Ready::TAP_READABLE) {
            self.rx.tap_became_readable();
        }
        if let Some(tx) = tx.as_mut().filter(|_| ready.contains(Ready::TAP_WRITABLE)) {
            tx.tap_became_writable();
        }
        let rx_ring = guest.map(|guest| guest.ring());
        if let Some(ring) = rx_ring.filter(|_| ready.contains(Ready::RX_KICK)) {
            self.kicked(ring, rx_ring, &self.shared.stats.rx.queue);
        }
        if let Some(tx) = tx.filter(|_| ready.contains(Ready::TX_KICK)) {
            self.kicked(tx.ring(), rx_ring, &self.shared.stats.tx.queue);
        }
        Ok(())
    }

    fn kicked(&self, ring: &Ring<'_>, rx_ring: Option<&Ring<'_>>, stats: &QueueStats) {
        // That kick is the control thread's.
        if ring.is_blocked() {
            return;
        }
        stats.kicks.add(1);
        // Cloud Hypervisor kicks every ring after a pause, also one that the guest has never used.
        // Every guest uses the first.
        let first_is_blank = || self.pair == 0 && rx_ring.is_some_and(Ring::looks_untouched);
        let blank = ring.looks_untouched()
            && first_is_blank()
            && self.resumed_at.elapsed() > FRONT_END_KICKS;
        self.shared.kicked_blank_ring.store(blank, Relaxed);
        if blank {
            let mistake = Mistake::MemoryNotShared;
            self.warnings.warn(format_args!("the guest kicked a ring that looks blank: {mistake}"));
        }
    }
}

fn kick_fd(state: &VringState) -> Option<RawFd> {
    state.get_kick().as_ref().map(AsRawFd::as_raw_fd)
}
