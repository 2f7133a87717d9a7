//! Front ends, backends and memory come and go.

use std::os::fd::AsFd;
use std::thread;

use rig::features::*;
use rig::frame::{self, Checker, GUEST_MAC};
use rig::lab::scaled;
use rig::protocol::{FrontEnd, Request};
use rig::{Backend, Driver, Guest, Host, Memory, TAP, Wire, wait_until};

use crate::support::common::{plug, without_buffers};

on_both_engines!(
    the_carrier_follows_the_front_end,
    five_hundred_connections_leak_nothing,
    the_memory_table_is_replaced_under_load,
    regions_are_added_and_removed_one_by_one,
    a_region_that_is_removed_and_added_again_is_never_missed,
    a_killed_backend_leaks_no_guest_buffer,
    every_changed_page_is_in_the_dirty_log,
    rings_that_start_during_a_migration_wait_for_the_log,
    send_rarp_announces_the_guest,
);

pub fn the_carrier_follows_the_front_end(host: &Host) {
    let backend = Backend::start(host, "--txqueuelen 1000");
    assert_eq!(host.link(TAP, "carrier"), 0);
    let guest = Guest::with(&backend, without_buffers());
    assert_eq!(host.link(TAP, "carrier"), 1);
    let wire = Wire::duplex(TAP);
    wire.send_flow(1, 0..200, 60);
    drop(guest);
    assert_eq!(host.link(TAP, "carrier"), 0);
    // The next guest gets none of the last one's frames.
    assert_eq!(backend.stats().sum("rx/drops/disconnected"), 200);
    Guest::connect(&backend).exchange(&wire, 100);
}

fn five_hundred_connections_leak_nothing(host: &Host) {
    let backend = Backend::start(host, "--queue-pairs 2");
    let wire = Wire::duplex(TAP);
    let before = backend.stats();
    backend.expect_asleep();
    let resources = backend.resources();
    let connections = scaled(500);
    for _ in 0..connections {
        Guest::with(&backend, Driver { ring_size: 8, ..Driver::default() }).exchange(&wire, 60);
    }
    wait_until("all is released", || backend.resources() == resources);
    assert_eq!(
        backend.stats().get("/control/connections") - before.get("/control/connections"),
        connections
    );
}

/// Runs `change` between bursts in both directions, of which no frame may be lost.
fn under_load(
    wire: &Wire,
    guest: &mut Guest,
    rounds: u64,
    mut change: impl FnMut(&mut Guest, u64),
) {
    let (mut received, mut sent) = (Checker::default(), Checker::default());
    thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..100 * rounds, 1400));
        for round in 0..rounds {
            (100 * round..100 * (round + 1))
                .for_each(|number| guest.tx[0].send(&frame::build(1, number, 1400)));
            change(guest, round);
            guest.rx[0].expect(&mut received, 100);
        }
    });
    (0..100 * rounds).for_each(|_| sent.check(&wire.receive()));
    assert_eq!(sent.gaps, 0);
}

pub fn the_memory_table_is_replaced_under_load(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--txqueuelen 20000", Driver::default());
    // The cuts fall inside RX and TX buffers.
    let buffers = [guest.rx[0].queue.used + 4096, guest.tx[0].queue.used + 4096];
    under_load(&wire, &mut guest, 100, |guest, round| {
        guest.share_memory(&buffers.map(|start| start + 4096 * (1 + round % 50)));
    });
}

fn regions_are_added_and_removed_one_by_one(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--txqueuelen 20000 --memory-regions 512", Driver::default());
    let (extra, mappings) = (Memory::new(4096), backend.resources()[2]);
    let region = |index: u64| [0, (1 << 40) + 4096 * index, 4096, 4096 * index, 0];
    // QEMU 7.2 sends each message once for each pair.
    under_load(&wire, &mut guest, 100, |guest, round| {
        for _ in 0..2 {
            match round < 50 {
                true => {
                    guest.front_end.set(Request::AddMemReg, &region(round), &[extra.file.as_fd()])
                }
                false => guest.front_end.set(Request::RemMemReg, &region(round - 50), &[]),
            }
        }
        assert_eq!(
            backend.resources()[2] - mappings,
            usize::try_from(if round < 50 { round + 1 } else { 99 - round }).unwrap()
        );
    });
}

fn a_region_that_is_removed_and_added_again_is_never_missed(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--memory-regions 512", Driver::default());
    let region = [0, 0, guest.memory.size(), Memory::FRONT_END_BASE, 0];
    backend.freeze();
    guest.front_end.send(Request::RemMemReg, &region, &[]);
    guest.front_end.send(Request::AddMemReg, &region, &[guest.memory.file.as_fd()]);
    backend.signal(nix::sys::signal::SIGCONT);
    guest.front_end.sync();
    guest.exchange(&wire, 60);
    assert_eq!(backend.stats().sum("rx/faults") + backend.stats().sum("tx/faults"), 0);
}

pub fn a_killed_backend_leaks_no_guest_buffer(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap");
    let driver = Driver { rx_layout: vec![400], ..Driver::default() };
    let (mut backend, wire, mut guest) = plug(host, "", driver);
    let mut checker = Checker::default();
    for round in 0..20 {
        wire.send_flow(1, 1000 * round..1000 * round + 500, 1400);
        (0..200).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
        backend.kill();
        backend = Backend::start(host, "");
        guest.reconnect(FrontEnd::connect(&backend.socket));
        guest.tx[0].drain();
        wire.send_flow(1, 1000 * round + 999..1000 * round + 1000, 1400);
        while {
            let frame = guest.rx[0].receive().frame();
            checker.check(frame);
            frame::number(frame) % 1000 != 999
        } {}
    }
    // All buffers still come back, four for each frame.
    guest.rx[0].refill();
    wire.send_flow(2, 0..64, 1400);
    wait_until("every buffer is used", || {
        while guest.rx[0].take().is_some() {}
        guest.rx[0].queue.outstanding() == 0
    });
}

pub fn start_logging(guest: &Guest, log: &Memory) {
    guest.front_end.get_with(Request::SetLogBase, &[log.size(), 0], &[log.file.as_fd()]);
}

/// Runs `traffic`, which must not write to the guest's memory, and returns the pages that changed
/// and the pages in the log.
pub fn dirty_pages(
    guest: &mut Guest,
    log: &Memory,
    traffic: impl FnOnce(&mut Guest),
) -> [Vec<usize>; 2] {
    let before = guest.memory.snapshot();
    let mut bits = vec![0; before.len() / 4096 / 8 + 1];
    log.write(0, &bits);
    traffic(guest);
    // A message for all rings waits for their workers.
    guest.share_memory(&[]);
    let after = guest.memory.snapshot();
    log.read(0, &mut bits);
    let pages = 0..before.len() / 4096;
    let changed =
        pages.clone().filter(|page| before[page * 4096..][..4096] != after[page * 4096..][..4096]);
    [changed.collect(), pages.filter(|page| bits[page / 8] >> (page % 8) & 1 == 1).collect()]
}

fn every_changed_page_is_in_the_dirty_log(host: &Host) {
    // With 512 entries, avail_event is alone on a page with half an entry.
    let driver = Driver { ring_size: 512, rx_layout: vec![5, 3000, 6000], ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--rx-limit off", driver);
    host.sh("ip link set tap0 mtu 65521");
    let log = Memory::new(1 << 20);
    start_logging(&guest, &log);
    for (logged, len) in
        [(true, 60), (false, 5000), (true, 5000), (true, 60_000), (false, 60), (true, 9000)]
    {
        guest.front_end.set(
            Request::SetFeatures,
            &[MODERN | if logged { LOG_ALL } else { 0 }],
            &[],
        );
        guest.send_addresses(logged);
        guest.share_memory(&[1 << 30]);
        guest.rx[0].refill();
        backend.expect_asleep();
        backend.freeze();
        guest.tx[0].send(&frame::build(1, 0, 60));
        let goal = guest.rx[0].frames + 15;
        let [changed, marked] = dirty_pages(&mut guest, &log, |_| {
            backend.signal(nix::sys::signal::SIGCONT);
            wire.send_flow(1, 0..15, len);
            backend.wait_until("they arrive", |stats| stats.sum("rx/frames") == goal);
        });
        assert!(changed.len() >= 17);
        if logged {
            assert!(
                changed.iter().all(|page| marked.contains(page)),
                "{changed:?} changed, {marked:?} marked"
            );
            assert!(marked.len() <= changed.len() + 4);
        } else {
            assert_eq!(marked, [0; 0]);
        }
        guest.rx[0].expect(&mut Checker::default(), 15);
    }
}

fn rings_that_start_during_a_migration_wait_for_the_log(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "", Driver { features: MODERN | LOG_ALL, ..Driver::default() });
    let log = Memory::new(1 << 20);
    let [changed, marked] = dirty_pages(&mut guest, &log, |guest| {
        wire.send_flow(1, 0..10, 1000);
        backend.wait_until("they wait", |stats| stats.sum("rx/held") == 10);
        start_logging(guest, &log);
        backend.wait_until("they arrive", |stats| stats.sum("rx/frames") == 10);
    });
    assert!(!changed.is_empty() && changed.iter().all(|page| marked.contains(page)));
}

fn send_rarp_announces_the_guest(host: &Host) {
    let (_backend, wire, guest) = plug(host, "", Driver::default());
    let body = u64::from_ne_bytes([&GUEST_MAC[..], &[0, 0]].concat().try_into().unwrap());
    guest.front_end.send(Request::SendRarp, &[body], &[]);
    let frame = wire.receive();
    assert_eq!(
        frame[..22],
        [&[0xff; 6][..], &GUEST_MAC, &[0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3]].concat()
    );
    assert_eq!((&frame[22..28], &frame[32..38], frame.len()), (&GUEST_MAC[..], &GUEST_MAC[..], 60));
}
