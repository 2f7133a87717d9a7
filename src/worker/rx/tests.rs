//! The round, with a real ring and a datagram socket in place of the TAP.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::task::Poll;
use std::time::Duration;

use vhost_user_backend::{VringMutex, VringT};
use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap};

use super::*;
use crate::logging::LogLimiter;
use crate::packet::HEADER_LEN;
use crate::ring::{Access, Context, DeviceMemory, Misses};
use crate::rx_policy::{Backlog, Gso, Health, LimitMode};
use crate::stats::PairStats;
use crate::tap::EarlyDrop;
use crate::worker::Format;

const RING: u16 = 8;
const AVAIL: u64 = 0x400;
const USED: u64 = 0x800;
const BUFFER: u32 = 0x100;

fn rules(backlog: Backlog, limit: LimitMode) -> Rules {
    Rules { batch: 4, limit, backlog, ..Rules::default() }
}

/// The two sides that the receive path serves.
struct Ends {
    host: UnixDatagram,
    queue: UnixDatagram,
    memory: GuestMemoryMmap,
    vring: VringMutex,
    id: Cell<RingId>,
    stats: PairStats,
}

impl Ends {
    fn new() -> Self {
        let (host, queue) = UnixDatagram::pair().unwrap();
        queue.set_nonblocking(true).unwrap();
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x1_0000)]).unwrap();
        let vring = VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), RING).unwrap();
        vring.set_queue_info(0, AVAIL, USED).unwrap();
        vring.set_queue_ready(true);
        Self {
            host,
            queue,
            memory,
            vring,
            id: RingId::unique().into(),
            stats: PairStats::default(),
        }
    }

    fn tap(&self) -> QueueIo {
        let queue = File::from(OwnedFd::from(self.queue.try_clone().unwrap()));
        QueueIo::new(queue.into(), None, &mut []).unwrap()
    }

    fn send(&self, rx: &mut Rx<'_>, lens: &[usize]) {
        lens.iter().for_each(|len| _ = self.host.send(&vec![0; HEADER_LEN + len]).unwrap());
        rx.tap_became_readable();
    }

    fn post(&self, buffers: u16) {
        let start: u16 = self.memory.read_obj(GuestAddress(AVAIL + 2)).unwrap();
        for slot in (start..start + buffers).map(|index| index % RING) {
            let (at, flags) = (u64::from(slot), VRING_DESC_F_WRITE.try_into().unwrap());
            let descriptor = Descriptor::new(0x1000 * (at + 1), BUFFER, flags, 0);
            self.memory.write_obj(descriptor, GuestAddress(16 * at)).unwrap();
            self.memory.write_obj(slot, GuestAddress(AVAIL + 4 + 2 * at)).unwrap();
        }
        self.memory.write_obj(start + buffers, GuestAddress(AVAIL + 2)).unwrap();
    }

    /// One turn under a configuration of its own, as if the front end had sent a message before
    /// each.
    fn turn(&self, rx: &mut Rx<'_>) -> Status {
        let (mut state, warnings) = (self.vring.get_mut(), LogLimiter::new(String::new()));
        let memory = DeviceMemory { regions: self.memory.clone().into(), ..Default::default() };
        let context = Context {
            name: "RX",
            memory: &memory,
            misses: &Misses::default(),
            access: Access::Write(HEADER_LEN),
            log: None,
            error_fd: None,
            stats: &self.stats.rx.queue,
            warnings: &warnings,
        };
        let format = Format { header_len: HEADER_LEN, mergeable: true, ..Format::default() };
        let Poll::Ready(ring) = Ring::open(&mut state, context) else { unreachable!() };
        let ring = ring.map(|ring| (self.id.get(), ring));
        let mut guest = rx.attach(&PairConfig { format, ..PairConfig::default() }, ring);
        rx.poll(&mut self.tap(), guest.as_mut()).unwrap();
        let status = rx.status.clone();
        rx.detach(guest);
        status
    }

    /// The frames that have been read, that wait, and that the guest has got.
    fn counts(&self) -> [u64; 3] {
        let queue = &self.stats.rx.queue;
        [&queue.taken, &queue.held, &queue.frames].map(|counter| counter.get())
    }
}

#[test]
fn frames_stay_in_the_tap_until_half_a_batch_has_left() {
    let ends = Ends::new();
    let mut rx = Rx::new(0, rules(Backlog::Qdisc, LimitMode::Off), Coalescing::OFF, &ends.stats.rx);
    ends.send(&mut rx, &[60; 8]);
    for counts in [[4, 4, 0], [4, 3, 1], [6, 4, 2]] {
        ends.turn(&mut rx);
        assert_eq!(ends.counts(), counts);
        assert_eq!(rx.sleep(), Sleep { tap: false, kick: Some(Kick::NextBuffer), deadline: None });
        ends.post(1);
    }
    assert_eq!([&ends.stats.rx.stops, &ends.stats.rx.wakes].map(|count| count.get()), [2, 1]);
}

#[test]
fn only_the_fair_queue_reads_what_the_guest_cannot_take() {
    for (backlog, read) in [(Backlog::Qdisc, 4), (Backlog::TapRing, 4), (Backlog::FairQueue, 8)] {
        let ends = Ends::new();
        let mut rx = Rx::new(0, rules(backlog, LimitMode::Auto), Coalescing::OFF, &ends.stats.rx);
        ends.send(&mut rx, &[60; 8]);
        ends.turn(&mut rx);
        assert_eq!(
            (ends.counts(), rx.policy.gauges().intake_stopped),
            ([read, read, 0], read == 4)
        );
    }
}

#[test]
fn a_stall_outlives_a_plan_and_lets_pass_what_fits() {
    let ends = Ends::new();
    let impatient =
        Rules { stall_timeout: Some(Duration::ZERO), ..rules(Backlog::TapRing, LimitMode::Off) };
    let mut rx = Rx::new(0, impatient, Coalescing::OFF, &ends.stats.rx);
    let stalled = |room| Status {
        health: Health::Stalled,
        early_drop: Some(EarlyDrop::LongerThan(room)),
        gso: Gso::All,
    };
    ends.post(4);
    ends.send(&mut rx, &[300, 600]);
    assert_eq!([ends.turn(&mut rx), ends.turn(&mut rx)], [stalled(500), stalled(500)]);
    ends.send(&mut rx, &[501, 60]);
    assert_eq!((ends.turn(&mut rx), ends.counts()), (stalled(244), [4, 0, 2]));
    ends.post(1);
    assert_eq!(ends.turn(&mut rx), Status::default());
}

#[test]
fn drained_frames_are_all_delivered() {
    let ends = Ends::new();
    let mut rx = Rx::new(0, rules(Backlog::Qdisc, LimitMode::Off), Coalescing::OFF, &ends.stats.rx);
    ends.send(&mut rx, &[60; 8]);
    ends.turn(&mut rx);
    rx.drain(&mut ends.tap()).unwrap();
    assert_eq!(ends.counts(), [8, 8, 0]);
    ends.post(RING);
    ends.turn(&mut rx);
    assert_eq!(ends.counts(), [8, 0, 8]);
}

#[test]
fn a_successor_goes_on_with_the_same_policy_and_tracker() {
    let (ends, rules) = (Ends::new(), rules(Backlog::Qdisc, LimitMode::Auto));
    let [mut old, mut new] = [(); 2].map(|()| Rx::new(0, rules, Coalescing::OFF, &ends.stats.rx));
    ends.post(3);
    ends.send(&mut old, &[300; 8]);
    ends.turn(&mut old);
    let (frames, policy_state) = old.take_snapshot();
    new.restore_snapshot(frames.iter(), Some(policy_state));
    assert_eq!(new.policy, old.policy);

    let (counts, stops) = (ends.counts(), ends.stats.rx.stops.get());
    ends.id.set(RingId::unique());
    ends.turn(&mut new);
    assert_eq!((&new.in_flight, new.policy.gauges()), (&old.in_flight, old.policy.gauges()));
    assert_eq!((ends.counts(), new.stats.stops.get()), (counts, stops));
}

/// `/dev/zero` is a TAP that is never empty.
#[test]
fn a_flush_under_a_steady_flood_ends_in_time() {
    let stats = PairStats::default();
    let mut rx = Rx::new(0, rules(Backlog::FairQueue, LimitMode::Off), Coalescing::OFF, &stats.rx);
    let mut tap = QueueIo::new(File::open("/dev/zero").unwrap().into(), None, &mut []).unwrap();
    rx.flush(&mut tap, DropReason::Disconnected).unwrap();
    // No machine zeroes 64 GiB in that time.
    let taken = stats.rx.queue.taken.get();
    assert!((1..1 << 20).contains(&taken) && taken == stats.rx.queue.total_drops());
}
