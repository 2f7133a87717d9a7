//! What `Documentation/networking/tuntap.rst` promises, and the ways to stay stopped for ever.

use rig::sys::{self, IFF_BACKPRESSURE};
use rig::{Card, Host, TAP};

use crate::subject::{MAX_BATCH, Reader, Subject, expect};

type Check = fn(&Host, Reader);

pub const CHECKS: [(&str, Check); 13] = [
    ("a full ring stops the queue", a_full_ring_stops_the_queue),
    ("one sender loses nothing", one_sender_loses_nothing),
    ("the queue wakes after half the ring", wakes_after_half_the_ring),
    ("the queue wakes when a batch empties the ring", wakes_when_a_batch_empties_the_ring),
    ("a larger ring wakes the queue", a_larger_ring_wakes_the_queue),
    ("a smaller ring leaves nothing stopped", a_smaller_ring_leaves_nothing_stopped),
    ("a ring of 0 leaves nothing stopped", a_ring_of_0_leaves_nothing_stopped),
    ("the purge of a closed queue leaves nothing stopped", a_purge_leaves_nothing_stopped),
    ("a detach and attach leave nothing stopped", a_detach_and_attach_leave_nothing_stopped),
    ("a link that was down is not stopped", a_link_that_was_down_is_not_stopped),
    ("with noqueue a full ring drops", with_noqueue_a_full_ring_drops),
    ("without the flag a full ring drops", without_the_flag_a_full_ring_drops),
    ("several senders keep their order and each loss is counted", several_senders_are_counted),
];

const RING: u64 = 256;
/// The frames that wait in the qdisc behind a full ring.
const EXTRA: u64 = 20;

/// A TAP whose queue is stopped, and its reader, paused.
fn stopped(host: &Host, reader: Reader) -> (Subject<'_>, Box<dyn Card>) {
    let subject = Subject::new(host, reader, RING);
    let card = subject.reader();
    card.pause();
    subject.fill(1, RING, EXTRA);
    (subject, card)
}

fn a_full_ring_stops_the_queue(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    assert_eq!(host.qdisc(TAP).backlog, EXTRA, "the frames in the qdisc");
    card.resume();
    assert_eq!(subject.account(&mut *card, RING + EXTRA, 0), 0, "frames were dropped");
}

fn one_sender_loses_nothing(host: &Host, reader: Reader) {
    let subject = Subject::new(host, reader, RING);
    // A guest with few buffers is slower than the sender, so the queue stops again and again.
    let mut card = subject.stepping_reader(8);
    card.rx().refill();
    assert_eq!(subject.flood(&mut *card, 1, rig::lab::scaled(200_000)), 0, "frames were dropped");
}

/// Has `batch` frames at a time taken from a full ring. The queue must wake with the batch that
/// reaches half the ring, and not before.
fn step_until_the_wake(subject: &Subject<'_>, ring: u64, batch: u16) {
    subject.resize(ring);
    let (mut card, dropped) = (subject.stepping_reader(batch), subject.dropped());
    card.pause();
    let backlog = subject.fill(1, ring, EXTRA);
    card.resume();
    let (mut received, batch) = (0, u64::from(batch));
    // The reader is always one batch ahead of the guest.
    while received + batch < ring / 2 {
        let consumed = received + batch;
        assert_eq!(
            subject.backlog(),
            backlog,
            "the queue woke after {consumed} of {ring} frames, in batches of {batch}"
        );
        card.rx().refill();
        received += batch;
        expect("the reader takes no batch", || {
            while card.rx().take().is_some() {}
            card.rx().frames == received && card.rx().queue.device_awaits_buffer()
        });
    }
    expect(
        &format!("no wake after {} of {ring} frames, in batches of {batch}", received + batch),
        || subject.backlog() < backlog,
    );
    card.rx().refill();
    subject.account(&mut *card, ring + EXTRA - received, dropped);
}

fn wakes_after_half_the_ring(host: &Host, reader: Reader) {
    let subject = Subject::new(host, reader, RING);
    match reader {
        Reader::Read => {
            (1..=MAX_BATCH).for_each(|batch| step_until_the_wake(&subject, RING, batch))
        }
        // It takes a shorter batch only if that is all there is, as in the next check.
        Reader::VhostNet => [128, 130, 256, 258, 384, 386, 1000]
            .into_iter()
            .for_each(|ring| step_until_the_wake(&subject, ring, MAX_BATCH)),
    }
}

fn wakes_when_a_batch_empties_the_ring(host: &Host, reader: Reader) {
    let subject = Subject::new(host, reader, RING);
    let mut card = subject.reader();
    for ring in 1..=MAX_BATCH.into() {
        card.pause();
        subject.resize(ring);
        let dropped = subject.dropped();
        subject.fill(1, ring, 1);
        card.resume();
        expect(&format!("no wake after a batch of {ring}"), || subject.backlog() == 0);
        subject.account(&mut *card, ring + 1, dropped);
    }
}

fn a_larger_ring_wakes_the_queue(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    subject.resize(2 * RING);
    expect("the queue stays stopped with room in the ring", || subject.backlog() == 0);
    card.resume();
    assert_eq!(subject.account(&mut *card, RING + EXTRA, 0), 0, "frames were dropped");
}

fn a_smaller_ring_leaves_nothing_stopped(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    subject.resize(RING / 4);
    card.resume();
    subject.expect_traffic(&mut *card);
}

fn a_ring_of_0_leaves_nothing_stopped(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    subject.resize(0);
    subject.send(2, EXTRA);
    expect("the queue stays stopped with a ring of 0", || subject.backlog() == 0);
    subject.resize(RING);
    card.resume();
    subject.expect_traffic(&mut *card);
}

/// The reader's queue takes the place of one that was stopped when it was closed.
fn a_purge_leaves_nothing_stopped(host: &Host, reader: Reader) {
    let mut subject = Subject::new(host, reader, RING);
    subject.fill(1, RING, EXTRA);
    subject.queue = sys::open_tap(TAP, Subject::FLAGS);
    subject.expect_traffic(&mut *subject.reader());
}

fn a_detach_and_attach_leave_nothing_stopped(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    sys::set_attached(&subject.queue, false);
    sys::set_attached(&subject.queue, true);
    card.resume();
    subject.expect_traffic(&mut *card);
}

fn a_link_that_was_down_is_not_stopped(host: &Host, reader: Reader) {
    let (subject, mut card) = stopped(host, reader);
    host.sh(&format!("ip link set {TAP} down; ip link set {TAP} up"));
    card.resume();
    subject.expect_traffic(&mut *card);
}

fn a_full_ring_drops(subject: &Subject<'_>) {
    let mut card = subject.reader();
    card.pause();
    subject.send(1, RING + EXTRA);
    assert_eq!((subject.backlog(), subject.dropped()), (0, EXTRA), "the backlog and the drops");
    card.resume();
    subject.account(&mut *card, RING + EXTRA, 0);
}

fn with_noqueue_a_full_ring_drops(host: &Host, reader: Reader) {
    a_full_ring_drops(&Subject::with(host, reader, RING, Subject::FLAGS, "noqueue"));
}

fn without_the_flag_a_full_ring_drops(host: &Host, reader: Reader) {
    let flags = Subject::FLAGS - IFF_BACKPRESSURE;
    a_full_ring_drops(&Subject::with(host, reader, RING, flags, "pfifo limit 1000"));
}

fn several_senders_are_counted(host: &Host, reader: Reader) {
    let subject = Subject::new(host, reader, MAX_BATCH.into());
    subject.flood(&mut *subject.reader(), 4, rig::lab::scaled(50_000));
}
