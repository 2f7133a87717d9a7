//! Several queue pairs.

use rig::KernelFeature::Backpressure;
use rig::frame::{self, Checker};
use rig::protocol::{Request, state};
use rig::{Driver, Guest, Host, TAP, Wire, wait_until};

use crate::support::common::plug;

on_both_engines!(
    every_flow_arrives_as_pairs_come_and_go,
    thirty_two_pairs_all_carry_frames,
    a_guest_may_use_fewer_pairs_than_there_are,
    a_full_queue_does_not_hold_up_the_others[Backpressure],
    a_disabled_pair_counts_what_it_discards,
    a_backlog_is_counted_when_a_lower_pair_is_disabled_first[Backpressure],
    disabling_a_middle_pair_costs_the_last_one_nothing,
    a_backlog_behind_a_short_ring_is_not_purged[Backpressure],
    a_disabled_first_pair_holds_no_sender,
);

fn pairs(pairs: usize) -> Driver {
    Driver { pairs, ..Driver::default() }
}

/// Sends a frame of each of 1000 flows, and returns which pairs received any.
pub fn spray(wire: &Wire, guest: &mut Guest, number: u64) -> Vec<usize> {
    let before: Vec<_> = guest.rx.iter().map(|rx| rx.frames).collect();
    let mut checker = Checker::default();
    (0..1000).for_each(|flow| wire.send(&frame::build(flow, number, 60)));
    wait_until("every flow has arrived", || {
        guest.collect(&mut checker);
        checker.frames == 1000
    });
    (0..before.len()).filter(|pair| guest.rx[*pair].frames > before[*pair]).collect()
}

pub fn every_flow_arrives_as_pairs_come_and_go(host: &Host) {
    let (backend, _, mut guest) = plug(host, "--queue-pairs 4", pairs(4));
    let wire = Wire::sender(TAP).unlimited();
    for enabled in [1, 4, 2, 3, 1] {
        guest.enable(enabled);
        assert_eq!(spray(&wire, &mut guest, 0), Vec::from_iter(0..enabled));
    }
    assert_eq!(backend.stats().losses(), 0);
}

pub fn thirty_two_pairs_all_carry_frames(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 32", pairs(32));
    assert_eq!(spray(&Wire::sender(TAP).unlimited(), &mut guest, 0).len(), 32);
    for (tx, flow) in guest.tx.iter_mut().zip(0..) {
        tx.send(&frame::build(flow, 0, 60));
        assert_eq!(frame::flow(&wire.receive()), flow);
    }
    assert_eq!(
        backend.threads("comm").iter().filter(|name| name.starts_with("vut-pair-")).count(),
        32
    );
}

fn a_guest_may_use_fewer_pairs_than_there_are(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "--queue-pairs 128", pairs(2));
    assert_eq!(spray(&Wire::sender(TAP).unlimited(), &mut guest, 0), [0, 1]);
}

/// A flow for each pair. They are none that a test sends from the guest, since the kernel steers a flow
/// to the pair from which that has last come.
pub fn flows(wire: &Wire, guest: &mut Guest) -> Vec<u16> {
    let mut flows = vec![None; guest.rx.len()];
    for flow in 30_000..31_000 {
        wire.send(&frame::build(flow, 0, 60));
        let pair = rig::wait_for("it arrives", || {
            guest.rx.iter_mut().position(|rx| rx.try_receive().is_some())
        });
        flows[pair] = Some(flow);
        if let Some(flows) = flows.iter().copied().collect() {
            return flows;
        }
    }
    panic!("no flow reaches some pair");
}

pub fn a_full_queue_does_not_hold_up_the_others(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2", pairs(2));
    let flows = flows(&wire, &mut guest);
    Wire::sender(TAP).unlimited().send_flow(flows[0], 0..1500, 60);
    backend.wait_until("pair 0 is full", |stats| stats.get("/tap/qdisc/backlog_frames") > 1000);
    std::thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(flows[1], 0..10_000, 60));
        guest.rx[1].expect(&mut Checker::default(), 10_000);
    });
    guest.rx[0].expect(&mut Checker::default(), 1500);
}

fn a_backlog_is_counted_when_a_lower_pair_is_disabled_first(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 3", pairs(3));
    let flows = flows(&wire, &mut guest);
    let before = backend.stats().sum("rx/frames");
    Wire::sender(TAP).unlimited().send_flow(flows[2], 0..420, 60);
    backend.expect_asleep();
    assert!(backend.stats().get("/tap/qdisc/backlog_frames") > 0);
    guest.enable(1);
    let stats = backend.stats();
    assert_eq!(stats.sum("rx/frames") - before + stats.losses(), 420);
}

fn a_disabled_pair_counts_what_it_discards(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2 --txqueuelen 1000", pairs(2));
    let flows = flows(&wire, &mut guest);
    let before = backend.stats().sum("rx/frames");
    wire.send_flow(flows[1], 0..600, 60);
    guest.enable(1);
    guest.tx[1].send(&frame::build(1, 0, 60));
    guest.tx[1].drain();
    let stats = backend.stats();
    assert_eq!(stats.sum("rx/frames") - before + stats.sum("rx/drops/queue_disabled"), 600);
    assert!(stats.sum("rx/drops/queue_disabled") >= 600 - 256);
    assert_eq!((stats.sum("tx/frames"), stats.sum("tx/drops/queue_disabled")), (0, 1));
}

fn set_enabled(guest: &Guest, pair: usize, enabled: bool) {
    guest.front_end.set(Request::SetVringEnable, &[state(2 * pair, enabled.into())], &[]);
    guest.front_end.sync();
}

fn disabling_a_middle_pair_costs_the_last_one_nothing(host: &Host) {
    disable_a_middle_pair(host, "--queue-pairs 3");
}

fn a_backlog_behind_a_short_ring_is_not_purged(host: &Host) {
    disable_a_middle_pair(host, "--queue-pairs 3 --txqueuelen 4 --qdisc pfifo");
}

fn disable_a_middle_pair(host: &Host, options: &str) {
    let (backend, wire, mut guest) = plug(host, options, pairs(3));
    let flows = flows(&wire, &mut guest);
    let before = backend.stats().sum("rx/frames");
    let sender = Wire::sender(TAP).unlimited();
    flows[1..].iter().for_each(|flow| sender.send_flow(*flow, 0..1500, 60));
    backend.expect_asleep();
    set_enabled(&guest, 1, false);
    guest.rx[2].expect(&mut Checker::default(), 1500);
    let stats = backend.stats();
    assert_eq!(stats.sum("rx/frames") - before + stats.losses(), 3000);
}

fn a_disabled_first_pair_holds_no_sender(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", pairs(1));
    set_enabled(&guest, 0, false);
    wire.send_flow(1, 0..5000, 60);
    backend.wait_until("all is discarded", |stats| stats.sum("rx/drops/queue_disabled") == 5000);
    set_enabled(&guest, 0, true);
    guest.exchange(&wire, 60);
}
