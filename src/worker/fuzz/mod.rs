//! The fuzz targets for rings and for a worker's part of the take-over state: the real RX and TX
//! paths, on memory that the input writes to. A datagram socket stands in for the TAP.

mod guest;

use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arbitrary::Unstructured;
use vhost_user_backend::VringT;
use vm_memory::MmapRegion;

use self::guest::{FuzzedGuest, GRANULE};
use super::rx::Rx;
use super::tx::Tx;
use super::{Format, PairConfig};
use crate::card::Tenant;
use crate::fuzzing::{Number, next};
use crate::guard::Guard;
use crate::logging::LogLimiter;
use crate::offload::{Coalescing, Merger, Span};
use crate::packet::{HEADER_LEN, Offloads};
use crate::rate_limit::{LimitChanges, Rate, Rates, Unit};
use crate::ring::{Access, Closed, CommandRing, DirtyLog, Ring};
use crate::rx_policy::{Backlog, LimitMode, Rules};
use crate::stats::{PairStats, QueueStats};
use crate::take_over::SavedPair;
use crate::tap_io::QueueIo;

/// All that outlives an opening of the rings.
struct Pair<'s> {
    guest: FuzzedGuest,
    config: PairConfig,
    coalescing: Coalescing,
    rx: Rx<'s>,
    host: UnixDatagram,
    tap: QueueIo,
    /// The frames that the host has got.
    written: u64,
    stats: &'s PairStats,
}

const BATCH: usize = 4;

impl<'s> Pair<'s> {
    fn new(input: &mut Unstructured<'_>, stats: &'s PairStats) -> Self {
        let (options, size) = (next::<u16>(input), 1 << (next::<u8>(input) % 6));
        let on = |bit: u8| options >> bit & 1 == 1;
        let log = on(4).then(|| Arc::new(DirtyLog::new(MmapRegion::new(2).unwrap())));
        let guest = FuzzedGuest::new(size, on(5), log, on(8), on(9));
        let format = Format {
            header_len: if on(0) || on(1) { 12 } else { 10 },
            mergeable: on(1),
            offloads: if on(10) { Offloads::all() } else { Offloads::CSUM },
            mtu: on(11).then_some(1500),
        };
        let (filtered, discard_tx) = (on(7) && on(2), on(12) && on(13));
        let tenant = filtered.then(|| Tenant::new(Guard::new(&[[0; 6]], None), None).into());
        let mut config = PairConfig { format, tenant, discard_tx, ..PairConfig::default() };
        let segments =
            Rate { unit: Unit::Segments, per_second: NonZeroU64::MAX, burst: Duration::MAX };
        let from_guest = on(7).then(|| Rates(vec![segments]));
        LimitChanges { from_guest, to_guest: None }.apply(&mut config.limits);
        let limit = if on(2) { LimitMode::Auto } else { LimitMode::Off };
        let backlog = if on(3) { Backlog::FairQueue } else { Backlog::Qdisc };
        let stall_timeout = on(14).then_some(Duration::from_secs(2));
        let rules = Rules { batch: BATCH, limit, backlog, stall_timeout, ..Rules::default() };
        let coalescing = if on(6) { Coalescing::on(Offloads::all()) } else { Coalescing::OFF };

        let (host, tap) = UnixDatagram::pair().unwrap();
        [&host, &tap].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        let tap = QueueIo::new(File::from(OwnedFd::from(tap)).into(), None, &mut []).unwrap();
        let rx = Rx::new(0, rules, &stats.rx);
        Self { guest, config, coalescing, rx, host, tap, written: 0, stats }
    }

    fn run(&mut self, input: &mut Unstructured<'_>) {
        while !input.is_empty() {
            let invalidated = self.serve(input);
            self.guest.invalidate(invalidated);
        }
    }

    /// Opens the rings, and serves them until it returns a range to invalidate that they are in.
    fn serve(&mut self, input: &mut Unstructured<'_>) -> Range<u64> {
        let Self { guest, config, rx, host, tap, stats, .. } = self;
        let (warnings, uncounted) = (LogLimiter::new(String::new()), QueueStats::default());
        let mut states = guest.rings.each_ref().map(|ring| ring.vring.get_mut());
        let [rx_state, tx_state, control_state] = &mut states;
        let context = |ring: usize, access, stats| {
            guest.rings[ring].context(&guest.memory, access, stats, &warnings)
        };
        let rx_ring = Ring::open(
            rx_state,
            context(0, Access::Write(config.format.header_len), &stats.rx.queue),
        );
        let tx_ring = Ring::open(tx_state, context(1, Access::Read, &stats.tx.queue));
        let pending = [&rx_ring, &tx_ring].iter().any(|ring| matches!(ring, Err(Closed::Pending)));
        let rx_ring = rx_ring.map(|ring| (guest.rings[0].id, ring));
        let mut receiver = rx.attach(Instant::now(), config, rx_ring);
        if pending {
            rx.poll(Instant::now(), tap, receiver.as_mut()).unwrap();
            guest.answer_misses();
            return 0..0;
        }
        let merger = Merger::new(self.coalescing, Span::Neighbours, config.format.header_len);
        let mut tx =
            tx_ring.ok().map(|ring| Tx::new(0, ring, config, BATCH, merger, &stats.tx, &warnings));

        let mut invalidated = 0..0;
        while !input.is_empty() && invalidated.is_empty() {
            match next::<u8>(input) % 16 {
                0 | 1 => {
                    let len = usize::from(next::<u16>(input) >> (next::<u8>(input) % 16));
                    let mut frame = vec![0; HEADER_LEN + len];
                    frame[..2].copy_from_slice(&next::<[u8; 2]>(input));
                    (0..=next::<u8>(input) % 8).for_each(|_| _ = host.send(&frame));
                    rx.tap_became_readable();
                }
                2 | 3 => guest.watch(|| {
                    rx.poll(Instant::now(), tap, receiver.as_mut()).unwrap();
                    if let Some(receiver) = &mut receiver {
                        receiver.request_kick(rx.sleep().kick);
                    }
                    tx.iter_mut().for_each(Tx::tap_became_writable);
                    tx.iter_mut().for_each(|tx| _ = tx.poll(Instant::now(), tap).unwrap());
                    self.written += std::iter::from_fn(|| host.recv(&mut [0]).ok()).count() as u64;
                }),
                4 => guest.watch(|| {
                    if let Ok(ring) =
                        Ring::open(control_state, context(2, Access::Both, &uncounted))
                    {
                        let mut ring = CommandRing(ring);
                        ring.command().inspect(|command| ring.answer(command.len() > 1));
                    }
                }),
                5 => guest.answer_misses(),
                6 => match next::<[Number; 2]>(input).map(|at| u64::from(at) / GRANULE * GRANULE) {
                    [start, end] if guest.has_ring_in(&(start..end)) => invalidated = start..end,
                    [start, end] => guest.invalidate(start..end),
                },
                7 if next::<u8>(input) < 3 => {
                    guest.rings[usize::from(next::<u8>(input) % 3)].misses.give_up()
                }
                8..12 => guest.post(input),
                _ => guest.scribble(input),
            }
        }
        invalidated
    }
}

/// Nothing may panic or hang, every frame must be accounted for, and the device may write only where
/// the IOMMU lets it.
pub fn rings(input: &[u8]) {
    let (mut input, stats) = (Unstructured::new(input), PairStats::default());
    let mut pair = Pair::new(&mut input, &stats);
    pair.run(&mut input);
    for (_, queue) in stats.queues() {
        assert_eq!(queue.taken.get(), queue.frames.get() + queue.held.get() + queue.total_drops());
    }
    assert_eq!(stats.tx.queue.trips.get(), pair.written);
}

/// Has a pair go on from `snapshot`. Nothing may panic or hang.
pub fn resume(snapshot: &SavedPair, input: &mut Unstructured<'_>) {
    let stats = PairStats::default();
    stats.assign(&snapshot.counters.restore());
    let mut pair = Pair::new(input, &stats);
    pair.rx.restore_snapshot(Instant::now(), snapshot.frames.iter(), &snapshot.policy);
    // Ordinary traffic comes first: four buffers, four frames, and a turn.
    let round = [&[8, 0, 3, 0, 0, 6][..], &[0, 60, 0, 0, 0, 0, 3], &[2]].concat();
    pair.run(&mut Unstructured::new(&round.repeat(3)));
    pair.run(input);
    pair.rx.take_snapshot(Instant::now());
}
