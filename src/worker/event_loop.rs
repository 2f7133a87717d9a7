//! The worker's thread: gives each direction its turn, and sleeps when neither has work.
//!
//! Invariant: before it sleeps it asks for a kick on each ring that it waits for, and then looks at
//! that ring once more.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use vhost_user_backend::{VringState, VringT};

use super::busy_poll::Spinner;
use super::pair_config::{PairConfig, RingConfig};
use super::poller::{Poller, Ready};
use super::rx::{Guest, Rx};
use super::settings::Settings;
use super::shared::Shared;
use super::turn::Turn;
use super::tx::Tx;
use crate::logging::LogLimiter;
use crate::offload::{Merger, Span};
use crate::ring::{Access, Context, Ring};
use crate::stats::{DropReason, QueueStats};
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
        let stats = &self.shared.stats;
        let room_for_header = Access::Write(config.format.header_len);
        let rx_ring = self.open(
            config,
            config.rx.as_ref().zip(rx_state.as_deref_mut()),
            room_for_header,
            &stats.rx.queue,
        );
        let tx_ring = self.open(
            config,
            config.tx.as_ref().zip(tx_state.as_deref_mut()),
            Access::Read,
            &stats.tx.queue,
        );
        let rx_ring = config.rx.as_ref().map(|ring| ring.id).zip(rx_ring);
        let (mut guest, batch) = (self.rx.attach(config, rx_ring), self.settings.rules.batch);
        self.tap.send_buffer = config.send_buffer;
        let span = match config.send_buffer {
            SendBuffer::Unlimited => Span::Batch,
            SendBuffer::Bytes(_) => Span::Neighbours,
        };
        let merger = Merger::new(self.settings.coalescing, span, config.format.header_len);
        self.serve(
            guest.as_mut(),
            tx_ring.map(|ring| {
                Tx::new(self.pair, ring, config, batch, merger, &stats.tx, self.warnings)
            }),
        )?;
        self.rx.detach(guest);
        kicks.into_iter().flatten().try_for_each(|(fd, _)| self.poller.remove(fd))
    }

    fn open<'a>(
        &self,
        config: &'a PairConfig,
        ring: Option<(&'a RingConfig, &'a mut VringState)>,
        access: Access,
        stats: &'a QueueStats,
    ) -> Option<Ring<'a>>
    where
        's: 'a,
    {
        let (ring, state) = ring?;
        let context = Context {
            name: if access == Access::Read { "TX" } else { "RX" },
            memory: &config.memory,
            access,
            log: ring.log.as_ref().map(|(log, address)| (&**log, *address)),
            error_fd: ring.error_fd.as_deref(),
            stats,
            warnings: self.warnings,
        };
        Ring::open(state, context)
    }

    fn serve(
        &mut self,
        mut guest: Option<&mut Guest<'_>>,
        mut tx: Option<Tx<'_>>,
    ) -> io::Result<()> {
        let stats = &self.shared.stats.busy_poll;
        let mut spinner = Spinner::new(self.settings.busy_poll, stats, Instant::now());
        loop {
            let sent = tx.as_mut().map_or(Ok(Turn::Idle), |tx| tx.poll(&mut self.tap))?;
            let turn = self.rx.poll(&mut self.tap, guest.as_deref_mut())?.max(sent);
            self.report();
            if turn != Turn::Idle {
                self.poller.tap_was_used();
            }

            let wait = self.rx.sleep();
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

            let ready = self.poller.wait(sleep)?;
            if sleep {
                spinner.woke();
            }
            self.handle_events(ready, guest.as_deref_mut(), tx.as_mut())?;
            if ready.contains(Ready::PAUSE) {
                return Ok(());
            }
        }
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
        stats.kicks.add(1);
        // Cloud Hypervisor kicks every ring after a pause, also one that the guest has never used.
        // Every guest uses the first.
        let first_is_blank = || self.pair == 0 && rx_ring.is_some_and(Ring::looks_untouched);
        if ring.looks_untouched() && first_is_blank() && self.resumed_at.elapsed() > FRONT_END_KICKS
        {
            self.warnings.warn(format_args!(
                "the guest kicked a ring that looks blank; its memory must be shared: \
                 -object memory-backend-memfd,share=on"
            ));
        }
    }
}

fn kick_fd(state: &VringState) -> Option<RawFd> {
    state.get_kick().as_ref().map(AsRawFd::as_raw_fd)
}
