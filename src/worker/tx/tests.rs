//! The round, with a real ring and a datagram socket in place of the TAP.
//!
//! A *packet* is a virtio-net header and its frame. Most tests run for each of [`SHAPES`], and so
//! through both `singles` and `chains`.

use std::fs::File;
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};

use super::heads::HEAD_LEN;
use super::*;
use crate::card::Tenant;
use crate::guard::{Guard, Mac};
use crate::offload::{Coalescing, Span};
use crate::packet::{HEADER_LEN, MAX_FRAME, MIN_FRAME};
use crate::rate_limit::{LimitChanges, Rate, Rates, Unit};
use crate::ring::Access;
use crate::ring::tests::{END_OF_MEMORY, Virtqueue, readable};
use crate::stats::DropReason;
use crate::tap::SendBuffer;
use crate::worker::Format;

const BATCH: usize = 4;
const OWN_MAC: Mac = [2, 0, 0, 0, 0, 1];
const OTHER_MAC: Mac = [2, 0, 0, 0, 0, 2];
const LEGACY_HEADER_LEN: usize = 10;

/// The offsets at which a packet is cut into buffers: nowhere, and within each of its two headers.
/// The device may assume nothing about those (virtio 1.2, 2.7.4.1).
const SHAPES: [&[usize]; 2] = [&[], &[5, 20]];

/// Its frame has `len` bytes, which differ with `seed`.
fn packet_from(source: Mac, seed: usize, len: usize) -> Vec<u8> {
    let payload = (seed..seed + len).map(|number| u8::try_from(number % 251).unwrap());
    let mut packet = [&[0; HEADER_LEN][..], &[0xff; 6], &source].concat();
    packet.extend(payload);
    packet.truncate(HEADER_LEN + len);
    packet
}

fn packets(lens: &[usize]) -> Vec<Vec<u8>> {
    lens.iter().enumerate().map(|(seed, len)| packet_from(OWN_MAC, seed, *len)).collect()
}

/// The two sides that the transmit path serves.
struct Ends {
    guest: Virtqueue,
    host: UnixDatagram,
    queue: File,
    config: PairConfig,
}

impl Ends {
    fn new() -> Self {
        let (host, queue) = UnixDatagram::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        queue.set_nonblocking(true).unwrap();
        let format = Format { header_len: HEADER_LEN, ..Format::default() };
        Self {
            guest: Virtqueue::new(1024),
            host,
            queue: OwnedFd::from(queue).into(),
            config: PairConfig { format, ..PairConfig::default() },
        }
    }

    /// The guest may send only from `OWN_MAC`.
    fn of_a_tenant() -> Self {
        let mut ends = Self::new();
        ends.config.tenant = Some(Tenant::new(Guard::new(&[OWN_MAC], None), None).into());
        ends
    }

    fn serve<T>(&self, device: impl FnOnce(&mut Tx<'_>, &mut QueueIo) -> T) -> T {
        let mut tap = QueueIo::new(self.queue.try_clone().unwrap().into(), None, &mut []).unwrap();
        tap.send_buffer = self.config.send_buffer;
        let merger = Merger::new(Coalescing::OFF, Span::Batch, self.config.format.header_len);
        let (stats, warnings) = (&self.guest.stats.tx, &self.guest.warnings);
        self.guest.serve(Access::Read, |ring| {
            device(&mut Tx::new(0, ring, &self.config, BATCH, merger, stats, warnings), &mut tap)
        })
    }

    fn turn(&self) -> Turn {
        self.serve(|tx, tap| tx.poll(Instant::now(), tap).unwrap())
    }

    /// Posts a chain for each packet, and returns the used elements that they should become.
    fn post(&self, packets: &[Vec<u8>], cuts: &[usize]) -> Vec<(u16, u32)> {
        let post_one = |packet: &Vec<u8>| {
            let (mut buffers, mut start) = (Vec::new(), 0);
            for &end in cuts.iter().chain([&packet.len()]) {
                buffers.push(self.guest.buffer(&packet[start..end]));
                start = end;
            }
            (self.guest.post(&buffers), 0)
        };
        packets.iter().map(post_one).collect()
    }

    /// The packets that have reached the host since the last call.
    fn received(&self) -> Vec<Vec<u8>> {
        let (mut packets, mut buffer) = (Vec::new(), vec![0; 2 * MAX_FRAME]);
        while let Ok(len) = self.host.recv(&mut buffer) {
            packets.push(buffer[..len].to_vec());
        }
        packets
    }

    fn stats(&self) -> &TxStats {
        &self.guest.stats.tx
    }

    /// The reasons under which any frame has been counted.
    fn drops(&self) -> Vec<(DropReason, u64)> {
        let drops = self.stats().queue.drops.iter().map(|(reason, count)| (*reason, count.get()));
        drops.filter(|(_, count)| *count > 0).collect()
    }
}

/// Virtio 1.2, 5.1.6.2.
#[test]
fn frames_leave_in_order_and_unchanged() {
    let lens = [60, MIN_FRAME, 1514, 61, MAX_FRAME, 62];
    for cuts in SHAPES {
        let (ends, sent) = (Ends::new(), packets(&lens));
        let used = ends.post(&sent, cuts);
        ends.serve(|tx, tap| {
            assert_eq!(tx.poll(Instant::now(), tap).unwrap(), Turn::Worked);
            assert_eq!(ends.guest.used_since(0), used);
            assert_eq!(tx.poll(Instant::now(), tap).unwrap(), Turn::Idle);
        });
        assert_eq!(ends.received(), sent);
        let stats = &ends.stats().queue;
        assert_eq!([stats.taken.get(), stats.frames.get(), stats.batches.get()], [6, 6, 2]);
        assert_eq!(stats.bytes.get(), lens.iter().sum::<usize>() as u64);
    }
}

#[test]
fn singles_do_not_overtake_longer_chains() {
    let (ends, sent) = (Ends::new(), packets(&[60; 11]));
    let used =
        [ends.post(&sent[..5], &[]), ends.post(&sent[5..6], &[12]), ends.post(&sent[6..], &[])];
    ends.turn();
    assert_eq!((ends.received(), ends.guest.used_since(0)), (sent, used.concat()));
}

/// Virtio 1.2, 5.1.6.1: it has no `num_buffers`.
#[test]
fn a_legacy_header_is_padded_for_the_tap() {
    for cuts in [&[][..], &[LEGACY_HEADER_LEN], &[4, 8, 11]] {
        for mut ends in [Ends::new(), Ends::of_a_tenant()] {
            ends.config.format.header_len = LEGACY_HEADER_LEN;
            let padded = packets(&[MIN_FRAME, 60, HEAD_LEN + 1]);
            let mut legacy = padded.clone();
            for packet in &mut legacy {
                packet.drain(LEGACY_HEADER_LEN..HEADER_LEN);
            }
            ends.post(&legacy, cuts);
            ends.turn();
            assert_eq!(ends.received(), padded, "{cuts:?}");
        }
    }
}

#[test]
fn a_frame_of_a_wrong_length_is_counted_and_completed() {
    for (len, reason) in [(MIN_FRAME - 1, DropReason::Runt), (MAX_FRAME + 1, DropReason::TooBig)] {
        for cuts in SHAPES {
            let (ends, mut sent) = (Ends::new(), packets(&[60, len, 61]));
            let used = ends.post(&sent, cuts);
            ends.turn();
            sent.remove(1);
            assert_eq!((ends.received(), ends.drops()), (sent, vec![(reason, 1)]));
            assert_eq!((ends.guest.used_since(0), ends.stats().queue.taken.get()), (used, 3));
        }
    }
}

#[test]
fn a_chain_shorter_than_the_header_is_a_runt() {
    let ends = Ends::new();
    let used = ends.post(&[vec![], vec![0; HEADER_LEN - 1]], &[]);
    ends.turn();
    assert_eq!((ends.drops(), ends.guest.used_since(0)), (vec![(DropReason::Runt, 2)], used));
}

#[test]
fn a_bad_chain_costs_only_its_own_frame() {
    let (ends, sent) = (Ends::new(), packets(&[60, 61]));
    let mut used = ends.post(&sent[..1], &[]);
    used.push((ends.guest.post(&[ends.guest.buffer(&sent[0]), readable(END_OF_MEMORY, 1)]), 0));
    used.extend(ends.post(&sent[1..], &[]));
    ends.turn();
    assert_eq!((ends.received(), ends.drops()), (sent, vec![(DropReason::BadChain, 1)]));
    assert_eq!(ends.guest.used_since(0), used);
}

#[test]
fn a_disabled_ring_completes_its_frames_and_sends_none() {
    let mut ends = Ends::new();
    ends.config.discard_tx = true;
    let used = ends.post(&packets(&[60; 2]), &[]);
    ends.turn();
    assert_eq!((ends.received().len(), ends.drops()), (0, vec![(DropReason::QueueDisabled, 2)]));
    assert_eq!(ends.guest.used_since(0), used);
}

#[test]
fn a_frame_whose_write_fails_is_counted_and_completed() {
    for cuts in SHAPES {
        let ends = Ends::new();
        ends.host.shutdown(Shutdown::Read).unwrap();
        let used = ends.post(&packets(&[60; 2]), cuts);
        ends.turn();
        assert_eq!(ends.drops(), [(DropReason::Refused, 2)]);
        assert_eq!((ends.guest.used_since(0), ends.stats().queue.frames.get()), (used, 0));
    }
}

#[test]
fn a_full_send_buffer_leaves_chains_in_the_ring() {
    for cuts in SHAPES {
        let (mut ends, sent) = (Ends::new(), packets(&[1514; 12]));
        // The kernel rounds this up to its least, which holds two or three of these frames.
        setsockopt(&ends.queue, sockopt::SndBuf, &1).unwrap();
        ends.config.send_buffer = SendBuffer::Bytes(1);
        let used = ends.post(&sent, cuts);
        ends.serve(|tx, tap| {
            tx.poll(Instant::now(), tap).unwrap();
            let mut received = ends.received();
            assert!(tx.awaits_tap());
            assert!(!tx.request_kick());
            assert_eq!(ends.guest.used_since(0), used[..received.len()]);
            // There is room now, but nobody has said so.
            assert_eq!(tx.poll(Instant::now(), tap).unwrap(), Turn::Idle);
            assert_eq!(ends.stats().sndbuf_waits.get(), 1);

            for _ in 0..sent.len() {
                tx.tap_became_writable();
                tx.poll(Instant::now(), tap).unwrap();
                received.extend(ends.received());
            }
            assert_eq!(received, sent);
        });
        assert_eq!((ends.guest.used_since(0), ends.drops()), (used, vec![]));
        assert_eq!(ends.stats().queue.frames.get(), 12);
    }
}

/// The batch that passes 512 KiB is the last: with frames of 60,000 bytes, the third.
#[test]
fn a_turn_ends_after_256_frames_or_512_kib() {
    for (len, in_a_turn) in [(60, 256), (60_000, 12)] {
        for cuts in SHAPES {
            let mut ends = Ends::new();
            // `/dev/null` is a TAP that is never full.
            ends.queue = File::create("/dev/null").unwrap();
            let packet = packets(&[len]);
            ends.serve(|tx, tap| {
                for _ in 0..=in_a_turn {
                    ends.post(&packet, cuts);
                }
                assert_eq!(tx.poll(Instant::now(), tap).unwrap(), Turn::Yielded);
                assert_eq!(ends.guest.used_index(), in_a_turn);
                assert_eq!(tx.poll(Instant::now(), tap).unwrap(), Turn::Worked);
                assert_eq!(ends.guest.used_index(), in_a_turn + 1);
            });
        }
    }
}

/// Virtio 1.2, 2.7.10.
#[test]
fn kicks_are_off_while_it_works_and_it_looks_again_before_it_sleeps() {
    let (ends, packet) = (Ends::new(), packets(&[60]));
    ends.post(&packet, &[]);
    ends.serve(|tx, tap| {
        tx.poll(Instant::now(), tap).unwrap();
        assert!(!ends.guest.wants_kicks());
        assert!(!tx.request_kick());
        assert!(ends.guest.wants_kicks());
        ends.post(&packet, &[]);
        assert!(tx.request_kick());
    });
}

/// At one bit a second, the first frame leaves a debt of 480 seconds.
#[test]
fn frames_over_the_rate_wait_in_the_ring_until_a_deadline() {
    for cuts in SHAPES {
        let (mut ends, sent) = (Ends::new(), packets(&[60; 3]));
        let rate = Rate { unit: Unit::Bits, per_second: NonZeroU64::MIN, burst: Duration::ZERO };
        let changes = LimitChanges { from_guest: Some(Rates(vec![rate])), to_guest: None };
        changes.apply(&mut ends.config.limits);
        let used = ends.post(&sent, cuts);
        ends.serve(|tx, tap| {
            let start = Instant::now();
            assert_eq!(
                [(); 2].map(|()| tx.poll(Instant::now(), tap).unwrap()),
                [Turn::Worked, Turn::Idle]
            );
            let wait = tx.deadline().unwrap() - start;
            assert!((480..540).contains(&wait.as_secs()), "{wait:?}");
            assert!(!tx.request_kick());
        });
        assert_eq!(ends.received(), sent[..1]);
        assert_eq!((ends.guest.used_since(0), ends.drops()), (used[..1].to_vec(), vec![]));
    }
}

#[test]
fn a_tenants_forged_frame_is_dropped_and_the_rest_of_its_batch_is_sent() {
    for cuts in SHAPES {
        let (ends, mut sent) = (Ends::of_a_tenant(), packets(&[60, 61, 62, 63, 64, 65]));
        sent[1] = packet_from(OTHER_MAC, 1, 61);
        let used = ends.post(&sent, cuts);
        ends.turn();
        sent.remove(1);
        assert_eq!((ends.received(), ends.drops()), (sent, vec![(DropReason::ForgedMac, 1)]));
        assert_eq!(ends.guest.used_since(0), used);
        let refused = ends.config.tenant.unwrap().stats().refused;
        assert_eq!(refused[0].address, "02:00:00:00:00:02");
    }
}

#[test]
fn a_tenants_frame_that_is_longer_than_its_private_head_is_sent_whole() {
    let end_of_head = HEADER_LEN + HEAD_LEN;
    for cuts in [&[][..], &[5, 20], &[end_of_head - 1], &[end_of_head]] {
        let ends = Ends::of_a_tenant();
        let sent = packets(&[HEAD_LEN, HEAD_LEN + 1, 9000, HEAD_LEN]);
        ends.post(&sent, cuts);
        ends.turn();
        assert_eq!(ends.received(), sent, "{cuts:?}");
    }
}

#[test]
fn a_tenants_frame_is_sent_as_it_was_judged() {
    let (ends, sent) = (Ends::of_a_tenant(), packets(&[60]));
    let forge = |bytes: vm_memory::VolatileSlice<'_>| {
        bytes.copy_from(&packet_from(OTHER_MAC, 0, 60));
    };
    ends.serve(|tx, tap| {
        let mut tally = Tally::new(&tx.stats.queue, tx.warnings);
        ends.post(&sent, &[]);
        assert_eq!(tx.singles.peek(&mut tx.ring, 1), Some(1));
        assert!(tx.singles.choose_batch(Traffic::UNLIMITED, tx.filter.as_mut()));
        let mut singles = Vec::new();
        tx.ring.peek_singles(1, &mut singles, |_| true);
        forge(singles[0].bytes);
        tx.singles.send(&mut tx.ring, tap, &mut tally).unwrap();
        assert_eq!(ends.received(), sent);

        ends.post(&sent, &[]);
        tx.ring.pop(1);
        tx.chains.choose_batch(&tx.ring, Traffic::UNLIMITED, tx.filter.as_mut());
        forge(tx.ring.slice(0));
        tx.chains.send(&mut tx.ring, tap, &mut tally).unwrap();
        assert_eq!(ends.received(), sent);
    });
}
