//! Single turns, and what happens between two of them.

use std::fs::File;

use super::driver::{Memory, Shape};
use super::model::{Frame, Model, Rig, Setting, Worker};
use super::*;
use crate::rx_policy::{Backlog, Gso, Health, Kick};
use crate::stats::{DropReason, PairStats, StopReason};
use crate::tap::EarlyDrop;
use crate::tap_io::QueueIo;
use crate::worker::Status;
use crate::worker::rx::{Rx, Sleep};

/// A ring of eight, whose buffers have 256 bytes.
fn rig(backlog: Backlog, limit: LimitMode, memory: Memory) -> Rig {
    let rules = Rules { backlog, ..rules(4, limit) };
    let shape = Shape { size: 8, buffer_len: 256, refill_at: None, event_idx: false, memory };
    Rig::new(Setting { rules, shape, rate: None })
}

fn with_timeout(rig: Rig) -> Rig {
    let rules = Rules { stall_timeout: Some(SECOND), ..rig.setting.rules };
    Rig::new(Setting { rules, ..rig.setting })
}

fn post(worker: &mut Worker<'_, '_>, buffers: u16) {
    let mut driver = worker.model.world.driver;
    driver.posted += buffers;
    driver.kicked = true;
    worker.set_driver(driver);
    worker.settle();
}

fn send(worker: &mut Worker<'_, '_>, buffers: &[u16]) {
    buffers.iter().for_each(|buffers| worker.send(Frame::Plain(*buffers)));
    worker.settle();
}

/// The frames that have been read, that wait, and that the guest has got.
fn counts(rig: &Rig) -> [u64; 3] {
    let queue = &rig.stats.rx.queue;
    [&queue.taken, &queue.held, &queue.frames].map(|counter| counter.get())
}

#[test]
fn frames_stay_in_the_tap_until_half_a_batch_has_left() {
    let rig = rig(Backlog::Qdisc, LimitMode::Off, Memory::Direct);
    Model::new(&rig).resume(|worker| {
        send(worker, &[1; 8]);
        for (seen, expected) in [(0, [4, 4, 0]), (1, [4, 3, 1]), (2, [6, 4, 2])] {
            assert_eq!(counts(&rig), expected);
            let kick = Some(Kick { seen, buffers: 1 });
            assert_eq!(worker.model.rx.sleep(), Sleep { tap: false, kick, deadline: None });
            post(worker, 1);
        }
    });
    assert_eq!([&rig.stats.rx.stops, &rig.stats.rx.wakes].map(|count| count.get()), [2, 1]);
}

#[test]
fn only_the_fair_queue_reads_what_the_guest_cannot_take() {
    for (backlog, read) in [(Backlog::Qdisc, 4), (Backlog::TapRing, 4), (Backlog::FairQueue, 8)] {
        let rig = rig(backlog, LimitMode::Auto, Memory::Direct);
        let mut model = Model::new(&rig);
        model.resume(|worker| send(worker, &[1; 8]));
        let stopped = model.rx.policy.gauges().intake_stopped;
        assert_eq!((counts(&rig), stopped), ([read, read, 0], read == 4));
    }
}

#[test]
fn a_stall_outlives_a_pause_and_lets_pass_what_fits() {
    let rig = with_timeout(rig(Backlog::TapRing, LimitMode::Off, Memory::Direct));
    let stalled = |room| Status {
        health: Health::Stalled,
        early_drop: Some(EarlyDrop::LongerThan(room)),
        gso: Gso::All,
    };
    let mut model = Model::new(&rig);
    model.resume(|worker| {
        post(worker, 4);
        send(worker, &[2, 3]);
        worker.pass(SECOND, Duration::ZERO);
    });
    assert_eq!(model.rx.status, stalled(500));
    model.resume(|worker| send(worker, &[3, 1]));
    assert_eq!((&model.rx.status, counts(&rig)), (&stalled(244), [4, 0, 2]));
    model.resume(|worker| post(worker, 1));
    assert_eq!(model.rx.status, Status::default());
}

#[test]
fn a_blocked_ring_is_a_reason_for_a_stop() {
    for memory in [Memory::Iommu, Memory::Postcopy] {
        let rig = rig(Backlog::Qdisc, LimitMode::Auto, memory);
        rig.ring.grant(2);
        Model::new(&rig).resume(|worker| {
            post(worker, 8);
            send(worker, &[1; 8]);
            worker.pass(SECOND, Duration::ZERO);
            assert_eq!(rig.delivered(), 2);
            assert_eq!(worker.model.rx.sleep(), Sleep::default());
            rig.ring.grant(8);
            post(worker, 0);
        });
        assert_eq!(counts(&rig), [8, 0, 8]);
        assert_eq!(rig.stats.rx.stop_reasons_ns[&StopReason::Blocked].get(), 1_000_000_000);
    }
}

#[test]
fn drained_frames_are_all_delivered() {
    let rig = rig(Backlog::Qdisc, LimitMode::Off, Memory::Direct);
    let mut model = Model::new(&rig);
    model.resume(|worker| send(worker, &[1; 8]));
    model.drain();
    assert_eq!(counts(&rig), [8, 8, 0]);
    model.resume(|worker| post(worker, 8));
    assert_eq!(counts(&rig), [8, 0, 8]);
}

#[test]
fn a_successor_goes_on_with_what_the_policy_has_learnt() {
    let rig = with_timeout(rig(Backlog::Qdisc, LimitMode::Auto, Memory::Direct));
    let mut model = Model::new(&rig);
    model.resume(|worker| {
        post(worker, 2);
        send(worker, &[1; 8]);
        worker.pass(SECOND - MS, Duration::ZERO);
    });
    let state = |model: &Model<'_>| {
        let saved = model.rx.policy.save(model.rx.time(model.world.now));
        (saved, model.rx.policy.gauges(), counts(&rig), rig.stats.rx.stops.get())
    };
    let before = state(&model);
    assert_eq!(before.0.ring.as_ref().unwrap().frame_ends, [1, 2]);
    model.take_over();
    model.start_ring();
    model.resume(|worker| worker.settle());
    assert_eq!(state(&model), before);
    model.resume(|worker| worker.pass(MS, Duration::ZERO));
    assert_eq!(model.rx.status.health, Health::Stalled);
}

/// `/dev/zero` is a TAP that is never empty.
#[test]
fn a_flush_under_a_steady_flood_ends_in_time() {
    let stats = PairStats::default();
    let rules = Rules { backlog: Backlog::FairQueue, ..rules(4, LimitMode::Off) };
    let mut rx = Rx::new(0, rules, &stats.rx);
    let mut tap = QueueIo::new(File::open("/dev/zero").unwrap().into(), None, &mut []).unwrap();
    rx.flush(&mut tap, DropReason::Disconnected).unwrap();
    // No machine zeroes 64 GiB in that time.
    let taken = stats.rx.queue.taken.get();
    assert!((1..1 << 20).contains(&taken) && taken == stats.rx.queue.total_drops());
}
