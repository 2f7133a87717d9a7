//! The worker's thread: gives each direction its turn, and sleeps when neither has work.
//!
//! Invariant: before it sleeps it asks for a kick on each ring that it waits for, and then looks at
//! that ring once more.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use vhost_user_backend::{VringState, VringT};

use super::busy_poll::Spinner;
use super::pair_config::{PairConfig, RingConfig};
use super::poller::{Poller, Ready};
use super::rx::{Guest, Rx, Sleep};
use super::settings::Settings;
use super::shared::Shared;
use super::turn::{Round, Turn};
use super::tx::Tx;
use crate::logging::LogLimiter;
use crate::offload::{Merger, Span};
use crate::ring::{Access, Closed, Context, Ring};
use crate::stats::{DropReason, Mistake};
use crate::take_over::{SavedCounters, SavedPair};
use crate::tap::SendBuffer;
use crate::tap_io::{QueueIo, Uring};

/// QEMU 11 kicks a ring itself when it starts that, so a kick this soon need not be the guest's.
const FRONT_END_KICKS: Duration = Duration::from_millis(50);

/// Those of a pair's rings that are open.
struct Rings<'a> {
    guest: Option<Guest<'a>>,
    tx: Option<Tx<'a>>,
    /// A pause, and the kick of a ring that could not be opened yet.
    closed_by: Ready,
}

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
        let mut rx = Rx::new(pair, settings.rules, &shared.stats.rx);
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

    pub fn take_snapshot(&mut self) -> SavedPair {
        let (frames, policy) = self.rx.take_snapshot(Instant::now());
        let frames = frames.into_iter().map(Into::into).collect();
        SavedPair { counters: SavedCounters::of(&self.shared.stats), frames, policy }
    }

    pub fn restore_snapshot(&mut self, saved: &SavedPair) {
        self.shared.stats.assign(&saved.counters.restore());
        self.rx.restore_snapshot(Instant::now(), saved.frames.iter(), &saved.policy);
    }

    /// Serves `config` until it is told to pause. The rings' locks are held throughout.
    pub fn run(&mut self, config: &PairConfig) -> io::Result<()> {
        let mut rx_state = config.rx.as_ref().map(|ring| ring.vring.get_mut());
        let mut tx_state = config.tx.as_ref().map(|ring| ring.vring.get_mut());
        let kicks = [(&rx_state, Ready::RX_KICK), (&tx_state, Ready::TX_KICK)]
            .map(|(state, meaning)| state.as_deref().and_then(kick_fd).map(|fd| (fd, meaning)));
        for (fd, meaning) in kicks.into_iter().flatten() {
            self.poller.add(fd, meaning)?;
        }

        self.resumed_at = Instant::now();
        self.rx.set_rules(self.settings.rules(config.short_qdisc));
        self.tap.send_buffer = config.send_buffer;
        let mut ready = Ready::empty();
        while !ready.contains(Ready::PAUSE) {
            let rings = self.open_rings(config, rx_state.as_deref_mut(), tx_state.as_deref_mut());
            ready = self.serve(rings)?;
        }
        kicks.into_iter().flatten().try_for_each(|(fd, _)| self.poller.remove(fd))
    }

    fn open_rings<'a>(
        &mut self,
        config: &'a PairConfig,
        rx_state: Option<&'a mut VringState>,
        tx_state: Option<&'a mut VringState>,
    ) -> Rings<'a>
    where
        's: 'a,
    {
        let (shared, warnings) = (self.shared, self.warnings);
        let open = |ring: &'a Option<RingConfig>, state: Option<_>, access, stats| {
            let (ring, state) = ring.as_ref().zip(state).ok_or(Closed::Stopped)?;
            let context = ring.context(&config.memory, access, stats, warnings);
            let context = Context { miss_report: Some(shared.miss_report()), ..context };
            Ok((ring.id, Ring::open(state, context)?))
        };
        let room_for_header = Access::Write(config.format.header_len);
        let rx_ring = open(&config.rx, rx_state, room_for_header, &shared.stats.rx.queue);
        let tx_ring = open(&config.tx, tx_state, Access::Read, &shared.stats.tx.queue);

        let mut closed_by = Ready::PAUSE;
        closed_by.set(Ready::RX_KICK, matches!(rx_ring, Err(Closed::Pending)));
        closed_by.set(Ready::TX_KICK, matches!(tx_ring, Err(Closed::Pending)));
        let guest = self.rx.attach(Instant::now(), config, rx_ring);
        let tx = tx_ring.ok().map(|(_, ring)| {
            let span = match config.send_buffer {
                SendBuffer::Unlimited => Span::Batch,
                SendBuffer::Bytes(_) => Span::Neighbours,
            };
            let merger = Merger::new(self.settings.coalescing, span, config.format.header_len);
            let batch = self.settings.rules.batch;
            Tx::new(self.pair, ring, config, batch, merger, &shared.stats.tx, warnings)
        });
        Rings { guest, tx, closed_by }
    }

    /// Returns the events of the round in which one of them closes the rings.
    fn serve(&mut self, mut rings: Rings<'_>) -> io::Result<Ready> {
        let stats = &self.shared.stats.busy_poll;
        let mut spinner = Spinner::new(self.settings.busy_poll, stats, Instant::now());
        let mut rx_is_due = true;
        loop {
            let (mut now, mut round) = (Instant::now(), Round::default());
            if let Some(tx) = &mut rings.tx {
                round.tx = tx.poll(now, &mut self.tap)?;
            }
            if rx_is_due {
                if round.tx != Turn::Idle {
                    now = Instant::now();
                }
                round.rx = self.rx.poll(now, &mut self.tap, rings.guest.as_mut())?;
                self.report();
            }
            if round.turn() != Turn::Idle {
                self.poller.tap_was_used();
            }

            let sleep = self.rx.sleep();
            let spins = spinner.spins_after(round, now, sleep.kick.is_some());
            let wants_sleep = !spins && round.turn() != Turn::Yielded;
            let sleeps = self.prepare_wait(wants_sleep, sleep, &mut rings)?;
            let ready = self.poller.wait(sleeps)?;
            rx_is_due = !sleep.is_idle()
                || round.rx == Turn::Yielded
                || !(ready - Ready::TX_KICK).is_empty();
            self.handle_events(ready, &mut rings)?;
            if ready.intersects(rings.closed_by) {
                return Ok(ready);
            }
        }
    }

    /// Asks for the events that the two directions wait for. Returns whether the worker may sleep,
    /// which it may not if the guest has meanwhile done what is awaited.
    fn prepare_wait(
        &mut self,
        wants_sleep: bool,
        rx: Sleep,
        rings: &mut Rings<'_>,
    ) -> io::Result<bool> {
        let Rings { guest, tx, .. } = rings;
        let sleeps = wants_sleep
            && !tx.as_mut().is_some_and(Tx::request_kick)
            && !guest.as_mut().is_some_and(|guest| guest.request_kick(rx.kick));
        let deadlines = [rx.deadline, tx.as_ref().and_then(Tx::deadline)];
        if sleeps && let Some(deadline) = deadlines.into_iter().flatten().min() {
            self.poller.wake_by(deadline)?;
        }
        let awaits_room = tx.as_ref().is_some_and(Tx::awaits_tap);
        if sleeps || rx.tap || awaits_room {
            self.poller.watch_tap(rx.tap, awaits_room)?;
        }
        Ok(sleeps)
    }

    fn report(&mut self) {
        if let Some(status) = self.rx.take_status() {
            self.shared.set_status(status);
        }
    }

    fn handle_events(&mut self, ready: Ready, rings: &mut Rings<'_>) -> io::Result<()> {
        if ready.contains(Ready::TAP_GONE) {
            return Err(Errno::EBADFD.into());
        }
        if ready.contains(Ready::TAP_READABLE) {
            self.rx.tap_became_readable();
        }
        let rx_ring = rings.guest.as_ref().map(Guest::ring);
        if let Some(ring) = rx_ring
            && ready.contains(Ready::RX_KICK)
        {
            self.kicked(ring, rx_ring);
        }
        if let Some(tx) = &mut rings.tx {
            if ready.contains(Ready::TAP_WRITABLE) {
                tx.tap_became_writable();
            }
            if ready.contains(Ready::TX_KICK) {
                self.kicked(tx.ring(), rx_ring);
            }
        }
        Ok(())
    }

    fn kicked(&self, ring: &Ring<'_>, rx_ring: Option<&Ring<'_>>) {
        if !ring.count_kick() {
            return;
        }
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
