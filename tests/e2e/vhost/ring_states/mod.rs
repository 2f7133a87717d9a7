//! The life cycle of a ring: pauses, and rings that lack a part. `orders` tests it as a property.

mod orders;

use std::os::fd::AsFd;

use nix::sys::eventfd::EventFd;
use rig::features::{LOG_ALL, MODERN, PROTOCOL_FEATURES};
use rig::frame::{self, Checker};
use rig::protocol::{Request::*, state};
use rig::{Backend, Driver, Halt, Host, TAP, Wire};

use crate::support::common::plug;
use crate::vhost::multiqueue::{flows, spray};

/// Runs a `fn(&Host)` with software guests that play each VMM that can pause.
macro_rules! on_each_pause {
    ($($test:ident),* $(,)?) => {$(
        register!($test, "::qemu", "auto", [], $test, Qemu);
        register!($test, "::cloud_hypervisor", "auto", [], $test, CloudHypervisor);
        register!($test, "::crosvm", "auto", [], $test, Crosvm);
    )*};
}

on_each_pause!(frames_wait_through_a_pause, the_stall_timeout_ends_their_wait);

once!(
    a_ring_that_is_enabled_and_incomplete_is_logged_once,
    a_ring_in_unshared_memory_is_logged,
    a_pair_that_a_pause_leaves_disabled_gives_up_its_queue,
    a_ring_that_waits_for_the_log_is_logged,
    a_ring_that_is_set_up_anew_never_runs_with_the_wrong_size,
    a_front_end_that_cannot_enable_rings_may_start_fewer_pairs,
    a_misaligned_ring_costs_the_connection,
    a_kick_on_an_unused_ring_is_no_sign_of_private_memory,
);

fn two_pairs() -> Driver {
    Driver { pairs: 2, ..Driver::default() }
}

fn frames_wait_through_a_pause(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2", two_pairs());
    let (flows, sender) = (flows(&wire, &mut guest), Wire::sender(TAP).unlimited());
    // More than the guest has buffers for, so that some wait when the pause begins.
    flows.iter().for_each(|flow| sender.send_flow(*flow, 0..400, 60));
    guest.pause();
    flows.iter().for_each(|flow| sender.send_flow(*flow, 400..440, 60));
    let frame = frame::build(1, 0, 60);
    guest.tx.iter_mut().for_each(|tx| tx.send(&frame));
    backend.expect_asleep();
    assert_eq!(backend.stats().sum("tx/taken"), 0);

    guest.resume();
    guest.rx.iter_mut().for_each(|rx| rx.expect(&mut Checker::default(), 440));
    assert_eq!([wire.receive(), wire.receive()], [frame.clone(), frame]);
    assert_eq!(backend.stats().losses(), 0);
}

fn the_stall_timeout_ends_their_wait(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--stall-timeout 50ms", Driver::default());
    guest.pause();
    wire.send_flow(1, 0..40, 60);
    backend.wait_until("they are given up", |stats| {
        stats.is_stalled() && stats.sum("rx/drops/stalled") + stats.get("/tap/shed") == 40
    });
    guest.resume();
    backend.wait_until("it has recovered", |stats| !stats.is_stalled());
    guest.exchange(&wire, 60);
}

fn complaints(backend: &Backend) -> Vec<String> {
    let log = backend.log();
    log.lines().filter_map(|line| Some(line.split_once("tap0: ring ")?.1.into())).collect()
}

fn a_ring_that_is_enabled_and_incomplete_is_logged_once(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 3", Driver::default());
    // The first of them is never enabled.
    for ring in [2, 3] {
        guest.front_end.set(SetVringKick, &[ring], &[EventFd::new().unwrap().as_fd()]);
    }
    guest.front_end.set(SetVringEnable, &[state(3, 1)], &[]);
    backend.expect_log("ring 3");
    guest.front_end.set(SetVringNum, &[state(5, 8)], &[]);
    guest.front_end.set(SetVringEnable, &[state(5, 1)], &[]);
    backend.expect_log("ring 5");
    assert_eq!(
        complaints(&backend),
        [
            "3 is enabled and cannot start; it lacks its size (SET_VRING_NUM), \
             its addresses (SET_VRING_ADDR)",
            "5 is enabled and cannot start; it lacks its addresses (SET_VRING_ADDR), \
             its kick descriptor (SET_VRING_KICK)",
        ]
    );
    guest.exchange(&wire, 60);
}

fn a_ring_in_unshared_memory_is_logged(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    guest.front_end.set(SetVringAddr, &[0, 4096, 8192, 12_288, 0], &[]);
    backend.expect_log("ring 0 is enabled and cannot start; it lacks shared memory");
    guest.send_addresses(false);
    guest.exchange(&wire, 60);
}

fn a_pair_that_a_pause_leaves_disabled_gives_up_its_queue(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2", two_pairs());
    let flow = flows(&wire, &mut guest)[1];
    (0..4).for_each(|ring| guest.halt_ring(ring, Halt::Disable));
    wire.send_flow(flow, 0..40, 60);
    (0..2).for_each(|ring| guest.send_part(SetVringEnable, ring));
    backend.wait_until("they are counted", |stats| stats.sum("rx/drops/queue_disabled") == 40);
    assert_eq!(spray(&Wire::sender(TAP).unlimited(), &mut guest, 0), [0]);
}

fn a_ring_that_waits_for_the_log_is_logged(host: &Host) {
    let (backend, _, guest) = plug(host, "", Driver::default());
    // After this line, the backend has looked at all that came before.
    guest.front_end.set(SetVringEnable, &[state(2, 1)], &[]);
    backend.expect_log("ring 2");
    guest.front_end.set(SetFeatures, &[MODERN | LOG_ALL], &[]);
    backend.expect_log("ring 0 is enabled and cannot start; it lacks the log");
}

fn a_ring_that_is_set_up_anew_never_runs_with_the_wrong_size(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver { ring_size: 8, ..Driver::default() });
    guest.front_end.set(SetVringNum, &[state(0, 1024)], &[]);
    wire.send_flow(1, 0..1, 60);
    backend.wait_until("it waits", |stats| stats.sum("rx/held") == 1);
    assert_eq!(backend.stats().active_pairs(), 0);
    guest.load(Driver { ring_size: 1024, ..Driver::default() });
    guest.rx[0].expect(&mut Checker::default(), 1);
}

fn a_front_end_that_cannot_enable_rings_may_start_fewer_pairs(host: &Host) {
    let driver =
        |pairs| Driver { features: MODERN - PROTOCOL_FEATURES, pairs, ..Driver::default() };
    let (_backend, _, mut guest) = plug(host, "--queue-pairs 2", driver(2));
    guest.reset(driver(1));
    assert_eq!(spray(&Wire::sender(TAP).unlimited(), &mut guest, 0), [0]);
}

fn a_misaligned_ring_costs_the_connection(host: &Host) {
    let (backend, _, guest) = plug(host, "", Driver::default());
    let base = rig::Memory::FRONT_END_BASE;
    guest.front_end.send(SetVringAddr, &[0, base + 4097, base + 8192, base + 12_288, 0], &[]);
    guest.front_end.expect_close();
    backend.expect_log("SET_VRING_ADDR");
    assert_eq!(backend.stats().get("/control/protocol_errors"), 1);
}

/// Cloud Hypervisor kicks every ring when a pause ends.
fn a_kick_on_an_unused_ring_is_no_sign_of_private_memory(host: &Host) {
    let driver = Driver { prefilled: false, ..two_pairs() };
    let (backend, _, mut guest) = plug(host, "--queue-pairs 2", driver);
    guest.rx[0].refill();
    backend.expect_asleep();
    let kicks = |stats: &rig::Stats| stats.sum("rx/kicks") + stats.sum("tx/kicks");
    let before = kicks(&backend.stats());
    for queue in [&guest.tx[0].queue, &guest.rx[1].queue, &guest.tx[1].queue] {
        queue.kick.write(1).unwrap();
    }
    backend.wait_until("it has seen them", |stats| kicks(stats) == before + 3);
    backend.expect_asleep();
    assert!(!backend.log().contains("share=on"));
}
