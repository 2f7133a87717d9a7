//! The control ring, where the front end leaves it to the backend.

use rig::features::*;
use rig::packet::Packet;
use rig::{Descriptor, Driver, Host, TAP, Wire};

use crate::support::common::plug;
use crate::vhost::multiqueue::spray;

with_control_ring!(
    a_driver_turns_its_receive_offloads_off_and_on,
    a_bad_command_is_refused_and_changes_nothing,
    a_bad_control_ring_costs_only_itself,
    settings_outlive_a_suspension_and_not_a_reset,
);

const OFFLOADS: u64 = GUEST_CSUM | GUEST_TSO4;

fn with_offloads(pairs: usize) -> Driver {
    Driver { features: MODERN | OFFLOADS, pairs, ..Driver::default() }
}

/// Sends a large frame, and returns the frames as which it has come.
fn segments(guest: &mut rig::Guest) -> usize {
    let large =
        Packet { tcp: true, segment: Some(1000), payload: vec![0; 4000], ..Packet::default() };
    Wire::sender(TAP).with_offloads().send(&large.with_header());
    let count = 4000 / (guest.rx[0].receive().frame().len() - 54);
    (1..count).for_each(|_| _ = guest.rx[0].receive());
    count
}

fn a_driver_turns_its_receive_offloads_off_and_on(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "", with_offloads(1));
    for (wanted, count) in [(0, 4), (OFFLOADS, 1), (GUEST_CSUM, 4)] {
        assert!(guest.control.as_mut().unwrap().set_offloads(wanted));
        assert_eq!(segments(&mut guest), count);
    }
}

fn a_bad_command_is_refused_and_changes_nothing(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "--queue-pairs 2", with_offloads(2));
    let control = guest.control.as_mut().unwrap();
    assert!(!control.set_pairs(0) && !control.set_pairs(3) && !control.set_offloads(GUEST_TSO6));
    for (class, number, data) in
        [(0, 0, &[1][..]), (4, 1, &[1, 0]), (4, 0, &[1]), (4, 0, &[1; 4000])]
    {
        assert!(!control.command(class, number, data));
    }
    assert!(control.command(3, 0, &[]));
    // A loop with no place for the answer, and an answer outside memory.
    for (address, flags) in [(0, Descriptor::NEXT), (u64::MAX, Descriptor::WRITE)] {
        Descriptor { address, len: 1, flags, next: 9 }.store(&guest.memory, control.queue.table, 9);
        assert_eq!(control.submit(9), 0);
    }
    assert_eq!(spray(&Wire::sender(TAP).unlimited(), &mut guest, 0), [0, 1]);
}

fn a_bad_control_ring_costs_only_itself(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    for (head, count) in [(64, 1), (0, 1000)] {
        let queue = &mut guest.control.as_mut().unwrap().queue;
        (0..count).for_each(|_| queue.offer(head));
        queue.publish();
        backend.expect_asleep();
        guest.exchange(&wire, 60);
        guest.reset(Driver::default());
    }
    assert_eq!(backend.log().matches("control ring stopped until it is reset").count(), 2);
}

fn settings_outlive_a_suspension_and_not_a_reset(host: &Host) {
    let (backend, _, mut guest) = plug(host, "--queue-pairs 2", with_offloads(2));
    assert!(guest.control.as_mut().unwrap().set_offloads(0));
    guest.stop();
    guest.start();
    assert_eq!(backend.stats().active_pairs(), 2);
    guest.enable(1);
    assert_eq!(segments(&mut guest), 4);
    guest.reset(with_offloads(1));
    assert_eq!(segments(&mut guest), 1);
}
