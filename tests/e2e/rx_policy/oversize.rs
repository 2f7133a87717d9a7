//! Frames that are longer than all the buffers that the guest has posted.

use std::time::Duration;

use rig::features::{EVENT_IDX, MODERN};
use rig::frame::{self, Checker};
use rig::{Backend, Driver, Guest, Host, Stats, TAP, Wire};

use crate::support::common::{lossless, plug};
use crate::support::tools::Tool::FirstRelease;
use crate::take_over::first_release;

on_both_engines!(
    a_frame_larger_than_all_buffers_costs_only_itself,
    a_frame_that_needs_a_refill_that_never_comes_costs_only_itself,
    a_paused_guest_keeps_the_frames_that_will_fit,
    a_frame_larger_than_all_buffers_does_not_stall_for_good,
    a_stall_outlives_a_change_of_memory,
);

once!(
    a_busy_guest_keeps_its_frames_over_a_restart_or_a_take_over,
    a_busy_guest_keeps_its_frames_over_a_take_over_from_the_first_release[FirstRelease],
);

const JUMBO: &str = "ip link set tap0 mtu 65521";

fn a_frame_larger_than_all_buffers_costs_only_itself(host: &Host) {
    for (features, timeout) in itertools::iproduct!([MODERN, MODERN - EVENT_IDX], ["off", "1min"]) {
        let driver = Driver { features, rx_buffers: 4, rx_layout: vec![2048], ..Driver::default() };
        let (backend, wire, mut guest) = plug(host, &format!("--stall-timeout {timeout}"), driver);
        host.sh(JUMBO);
        let mut checker = Checker::default();
        for start in [0, 100, 200] {
            wire.send_flow(2, 0..1, 9000);
            wire.send_flow(1, start..start + 100, 60);
            guest.rx[0].expect(&mut checker, 100);
        }
        let stats = backend.stats();
        assert_eq!((stats.sum("rx/drops/too_big"), stats.losses()), (3, 3));
    }
}

fn a_frame_that_needs_a_refill_that_never_comes_costs_only_itself(host: &Host) {
    for features in [MODERN, MODERN - EVENT_IDX] {
        let (backend, wire, mut guest) =
            plug(host, "", Driver { features, ring_size: 64, ..Driver::default() });
        host.sh(JUMBO);
        let mut checker = Checker::default();
        wire.send_flow(1, 0..30, 60);
        guest.rx[0].expect(&mut checker, 30);
        wire.send_flow(2, 0..1, 65_000);
        wire.send_flow(1, 30..130, 60);
        guest.rx[0].expect(&mut checker, 100);
        assert_eq!(backend.stats().losses(), 1);
    }
}

fn a_paused_guest_keeps_the_frames_that_will_fit(host: &Host) {
    for features in [MODERN, MODERN - EVENT_IDX] {
        let driver = Driver { features, ring_size: 64, refill_at: 1, ..Driver::default() };
        let (backend, wire, mut guest) = plug(host, "", driver);
        host.sh(JUMBO);
        wire.send_flow(1, 0..15, 9000);
        // It outlasts every grace, and then reads on in search of a frame that fits.
        backend.wait_until("all are read", |stats| stats.sum("rx/taken") == 15);
        backend.expect_asleep();
        guest.rx[0].expect(&mut Checker::default(), 15);
    }
}

fn a_frame_larger_than_all_buffers_does_not_stall_for_good(host: &Host) {
    let driver = Driver { rx_buffers: 2, rx_layout: vec![500], ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--stall-timeout 10ms", driver);
    wire.send_flow(1, 0..1, 1400);
    backend.wait_until("it is discarded", |stats| stats.sum("rx/drops") == 1);
    backend.expect_asleep();
    guest.exchange(&wire, 900);
    backend.wait_until("it is well", |stats| !stats.is_stalled());
}

fn a_stall_outlives_a_change_of_memory(host: &Host) {
    let driver = Driver { refill_at: 1, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--stall-timeout 300ms", driver);
    host.sh(JUMBO);
    // 42 frames fill all but four buffers.
    wire.send_flow(1, 0..50, 9000);
    backend.wait_until("it stalls", Stats::is_stalled);
    for cuts in [&[1 << 30][..], &[]] {
        guest.share_memory(cuts);
        guest.front_end.sync();
        backend.expect_asleep();
        let shed = backend.stats().get("/tap/shed");
        wire.send_flow(1, 50..150, 9000);
        let stats = backend.stats();
        assert!(stats.is_stalled());
        assert_eq!((stats.get("/tap/shed") - shed, stats.sum("rx/stalls")), (100, 1));
    }
    assert_eq!(frame::number(guest.rx[0].receive().frame()), 0);
    backend.wait_until("it resumes", |stats| !stats.is_stalled());
}

/// 51 frames fill all but one of the guest's buffers. It takes none for a second after `event`.
fn keeps_its_frames(
    host: &Host,
    start: fn(&Host, &str) -> Backend,
    event: fn(&Host, &mut Backend, &Guest),
) {
    for features in [MODERN, MODERN - EVENT_IDX] {
        let mut backend = start(host, &lossless(""));
        host.sh("ip link set tap0 mtu 9000");
        let driver = Driver { features, rx_layout: vec![2048], ..Driver::default() };
        let mut guest = Guest::with(&backend, driver);
        Wire::sender(TAP).unlimited().send_flow(1, 0..400, 9014);
        backend.wait_until("the ring is full", |stats| stats.sum("rx/frames") == 51);
        event(host, &mut backend, &guest);
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(backend.stats().losses(), 0);
        guest.rx[0].expect(&mut Checker::default(), 400);
    }
}

fn upgrade(host: &Host, backend: &mut Backend, _: &Guest) {
    backend.upgrade(host, &lossless(""));
}

fn a_busy_guest_keeps_its_frames_over_a_restart_or_a_take_over(host: &Host) {
    keeps_its_frames(host, Backend::start, upgrade);
    keeps_its_frames(host, Backend::start, |_, _, guest| {
        guest.stop();
        guest.start();
    });
}

fn a_busy_guest_keeps_its_frames_over_a_take_over_from_the_first_release(host: &Host) {
    keeps_its_frames(host, first_release, upgrade);
}
