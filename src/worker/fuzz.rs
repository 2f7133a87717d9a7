//! The fuzz target for rings: the real RX and TX paths, on memory that the input writes to.

use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use arbitrary::Unstructured;
use vhost_user_backend::{VringMutex, VringT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap, MmapRegion};

use super::rx::Rx;
use super::tx::Tx;
use super::{Format, PairConfig, RingId};
use crate::fuzzing::{Number, next};
use crate::logging::LogLimiter;
use crate::offload::{Coalescing, Merger, Span};
use crate::packet::{HEADER_LEN, Offloads};
use crate::rate_limit::{LimitChanges, Rate, Rates, Unit};
use crate::ring::{Access, Context, DirtyLog, Ring};
use crate::rx_policy::{Backlog, LimitMode, Rules};
use crate::stats::PairStats;
use crate::tap_io::QueueIo;

/// Two regions that meet, and one apart.
const REGIONS: [(u64, usize); 3] = [(0, 0x4000), (0x4000, 0x4000), (0xa000, 0x2_0000)];
/// The descriptor table, the available ring and the used ring, of RX and of TX.
const RINGS: [[u64; 3]; 2] = [[0x100, 0x300, 0x400], [0x500, 0x700, 0x800]];

fn vring([table, avail, used]: [u64; 3], size: u16, event_idx: bool) -> VringMutex {
    let vring = VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), size).unwrap();
    vring.set_queue_info(table, avail, used).unwrap();
    vring.set_queue_event_idx(event_idx);
    vring.set_queue_ready(true);
    vring
}

/// One move of the guest.
fn scribble(input: &mut Unstructured<'_>, memory: &GuestMemoryMmap, size: u16) {
    let choice = next::<u8>(input);
    let [table, avail, _] = RINGS[usize::from(choice & 1)];
    let (address, bytes) = match choice / 2 % 4 {
        0 | 1 => {
            let at = table + 16 * u64::from(next::<u8>(input));
            let (address, len) =
                (u64::from(next::<Number>(input)), u64::from(next::<Number>(input)) & 0xffff_ffff);
            let rest = len
                | u64::from(next::<u8>(input) % 8) << 32
                | u64::from(next::<u8>(input) % 32) << 48;
            (at, [address, rest].map(u64::to_le_bytes).concat())
        }
        2 => {
            let index: u16 = memory.read_obj(GuestAddress(avail + 2)).unwrap();
            let head = u16::from(next::<u8>(input) % (2 * u8::try_from(size).unwrap()));
            memory.write_obj(head, GuestAddress(avail + 4 + 2 * u64::from(index % size))).unwrap();
            (avail + 2, index.wrapping_add(1).to_le_bytes().to_vec())
        }
        _ => (u64::from(next::<u16>(input) % 0x1000), next::<[u8; 2]>(input).to_vec()),
    };
    memory.write_slice(&bytes, GuestAddress(address)).unwrap();
}

/// Nothing may panic or hang, and every frame must be accounted for. A datagram socket stands in
/// for the TAP.
pub fn rings(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let (options, size) = (next::<u8>(&mut input), 1 << (next::<u8>(&mut input) % 6));
    let on = |bit: u8| options >> bit & 1 == 1;
    let memory =
        GuestMemoryMmap::from_ranges(&REGIONS.map(|(start, len)| (GuestAddress(start), len)))
            .unwrap();
    let format = Format {
        header_len: if on(0) || on(1) { 12 } else { 10 },
        mergeable: on(1),
        offloads: Offloads::CSUM,
        mtu: None,
    };
    let mut config = PairConfig { format, filtered: on(7) && on(2), ..PairConfig::default() };
    let segments = Rate { unit: Unit::Segments, per_second: NonZeroU64::MAX, burst: Duration::MAX };
    let from_guest = on(7).then(|| Rates(vec![segments]));
    LimitChanges { from_guest, to_guest: None }.apply(&mut config.limits);
    let limit = if on(2) { LimitMode::Auto } else { LimitMode::Off };
    let backlog = if on(3) { Backlog::FairQueue } else { Backlog::Qdisc };
    let rules = Rules { batch: 4, limit, backlog, ..Rules::default() };

    let (host, tap) = UnixDatagram::pair().unwrap();
    [&host, &tap].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let mut tap = QueueIo::new(File::from(OwnedFd::from(tap)).into(), None, &mut []).unwrap();
    let (stats, warnings) = (PairStats::default(), LogLimiter::new(String::new()));
    let log = DirtyLog::new(MmapRegion::new(2).unwrap());
    let context = |access, stats| Context {
        name: "",
        memory: &memory,
        access,
        log: on(4).then_some((&log, 0)),
        error_fd: None,
        stats,
        warnings: &warnings,
    };
    let vrings = RINGS.map(|areas| vring(areas, size, on(5)));
    let [mut rx_state, mut tx_state] = vrings.each_ref().map(VringT::get_mut);
    let rx_ring =
        Ring::open(&mut rx_state, context(Access::Write(format.header_len), &stats.rx.queue))
            .unwrap();
    let tx_ring = Ring::open(&mut tx_state, context(Access::Read, &stats.tx.queue)).unwrap();
    let coalescing = if on(6) { Coalescing::on(Offloads::all()) } else { Coalescing::OFF };
    let merger = Merger::new(coalescing, Span::Neighbours, format.header_len);
    let mut rx = Rx::new(0, rules, coalescing, &stats.rx);
    let mut guest = rx.attach(&config, Some((RingId::unique(), rx_ring))).unwrap();
    let mut tx = Tx::new(0, tx_ring, &config, rules.batch, merger, &stats.tx, &warnings);

    let mut written = 0;
    while !input.is_empty() {
        match next::<u8>(&mut input) % 8 {
            0 => {
                let mut frame =
                    vec![
                        0;
                        HEADER_LEN
                            + usize::from(next::<u16>(&mut input) >> (next::<u8>(&mut input) % 16))
                    ];
                frame[0] = next::<u8>(&mut input);
                let _ = host.send(&frame);
                rx.tap_became_readable();
            }
            1 => {
                rx.poll(&mut tap, Some(&mut guest)).unwrap();
                guest.request_kick(rx.sleep().kick);
                tx.tap_became_writable();
                tx.poll(&mut tap).unwrap();
                while host.recv(&mut [0]).is_ok() {
                    written += 1;
                }
            }
            _ => scribble(&mut input, &memory, size),
        }
    }
    for (_, queue) in stats.queues() {
        assert_eq!(queue.taken.get(), queue.frames.get() + queue.held.get() + queue.total_drops());
    }
    assert_eq!(stats.tx.queue.trips.get(), written);
}
