//! A card behind an IOMMU, in whose map no two pages are neighbours.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::SIGCONT;
use rig::KernelFeature::Backpressure;
use rig::features::*;
use rig::frame::{self, Checker};
use rig::lab::scaled;
use rig::packet::Packet;
use rig::protocol::{FrontEnd, Request};
use rig::{
    Backend, Driver, Host, Iommu, Memory, Stats, TAP, TIMEOUT, Wire, holds_within, wait_until,
};

use super::lifecycle::{dirty_pages, start_logging};
use super::multiqueue::flows;
use crate::support::common::{lossless, plug, plug_with_mtu, run};

on_both_engines!(
    rings_tables_and_buffers_span_mappings,
    large_frames_cross_with_offloads,
    nothing_is_touched_once_its_invalidation_is_acknowledged,
);

once!(
    it_is_offered_only_to_a_front_end_that_can_serve_misses,
    a_miss_holds_its_frames_and_nothing_else[Backpressure],
    an_unanswered_miss_costs_its_ring,
    a_late_answer_brings_the_ring_back,
    invalidations_do_not_hide_a_stalled_guest,
    a_large_frame_waits_for_its_last_buffer,
    invalidated_rings_wait_and_go_on,
    the_table_has_a_bound,
    it_outlives_take_overs_and_reconnections,
    the_dirty_log_has_the_guests_own_addresses,
);
register!(commands_are_translated, "", "auto", [], commands_are_translated, Crosvm);

const ALL: std::ops::Range<u64> = 0..u64::MAX;

fn behind_iommu(more: u64) -> Driver {
    Driver { features: MODERN | ACCESS_PLATFORM | more, ..Driver::default() }
}

fn it_is_offered_only_to_a_front_end_that_can_serve_misses(host: &Host) {
    use protocol::{BACKEND_REQ, REPLY_ACK};
    let backend = Backend::start(host, "");
    for (accepted, offered) in
        [(0, 0), (!BACKEND_REQ, 0), (!REPLY_ACK, 0), (u64::MAX, ACCESS_PLATFORM)]
    {
        let mut front_end = FrontEnd::connect(&backend.socket);
        front_end.negotiate(accepted);
        assert_eq!(front_end.get(Request::GetFeatures, &[]) & ACCESS_PLATFORM, offered);
    }
}

/// Each area of a ring of 4,096 has several pages, and each indirect table crosses one now and then.
fn rings_tables_and_buffers_span_mappings(host: &Host) {
    for indirect in [0, INDIRECT_DESC] {
        let driver = Driver {
            ring_size: 4096,
            rx_layout: vec![7, 4000, 5200],
            tx_cuts: vec![5, 30],
            tx_len: 9014,
            ..behind_iommu(indirect)
        };
        let (backend, wire, mut guest) = plug_with_mtu(host, "", driver, Some(9000));
        (0..4200).for_each(|round| guest.exchange(&wire, 60 + round * 37 % 8955));
        let stats = backend.stats();
        assert!(stats.get("/control/iotlb_misses") > 1000 && stats.losses() == 0);
    }
}

fn large_frames_cross_with_offloads(host: &Host) {
    let driver =
        Driver { tx_len: 65_000, ..behind_iommu(CSUM | GUEST_CSUM | GUEST_TSO4 | HOST_TSO4) };
    let (backend, _, mut guest) = plug(host, "", driver);
    let wire = Wire::duplex(TAP).with_offloads();
    for round in 0..50 {
        let payload = frame::build(1, round, 60_000);
        let large = Packet { tcp: true, segment: Some(1400), payload, ..Packet::default() };
        guest.iommu().invalidate(guest.rx[0].buffer_pages());
        wire.send(&large.with_header());
        assert!(guest.rx[0].receive().frame() == large.build().1);
        guest.rx[0].refill();

        let (header, frame) = Packet { from_guest: true, ..large }.build();
        guest.tx[0].push(header, &frame);
        guest.tx[0].drain();
        assert!(wire.receive()[10..] == frame);
        guest.iommu().invalidate(guest.tx[0].buffer_pages());
    }
    assert_eq!(backend.stats().losses(), 0);
}

/// With translations that are all there, a worker is in the middle of a turn when they go.
fn nothing_is_touched_once_its_invalidation_is_acknowledged(host: &Host) {
    let driver = Driver { rx_layout: vec![1024], refill_at: 1, ..behind_iommu(0) };
    let (backend, wire, mut guest) = plug(host, "--rx-limit off --txqueuelen 1000", driver);
    let (sender, mut checker) = (Wire::sender(TAP).unlimited(), Checker::default());
    let (rx_pages, tx_pages) = (guest.rx[0].buffer_pages(), guest.tx[0].buffer_pages());
    (0..256).for_each(|_| guest.exchange(&wire, 1000));
    for round in 0..scaled(200) {
        guest.rx[0].refill();
        backend.freeze();
        sender.send_flow(2, 250 * round..250 * (round + 1), 1000);
        (0..250).for_each(|number| guest.tx[0].send(&frame::build(3, number, 1000)));
        backend.signal(SIGCONT);
        let (queue, pages) = match round % 2 {
            0 => (&guest.tx[0].queue, tx_pages.clone()),
            _ => (&guest.rx[0].queue, rx_pages.clone()),
        };
        assert!(queue.spin(TIMEOUT));
        guest.iommu().restrict(pages, 0);

        // A buffer is completed in the turn that uses it, and a message waits for that turn's end.
        let acknowledged = queue.used_index();
        guest.send_part(Request::SetVringCall, 0);
        assert_eq!(queue.used_index(), acknowledged, "round {round}");

        guest.iommu().allow_all();
        guest.rx[0].expect(&mut checker, 250);
        guest.tx[0].drain();
        wire.expect(250);
    }
}

fn a_miss_holds_its_frames_and_nothing_else(host: &Host) {
    let driver = Driver { pairs: 2, rx_layout: vec![4096], ..behind_iommu(0) };
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2 --stall-timeout 1min", driver);
    let (flows, sender) = (flows(&wire, &mut guest), Wire::sender(TAP).unlimited());
    let before = backend.stats();
    let fifth = guest.rx[0].buffer_pages().start + (guest.rx[0].frames + 4) % 256 * Memory::PAGE;
    guest.iommu().restrict(fifth..fifth + Memory::PAGE, Iommu::READ);
    guest.iommu().restrict(guest.tx[1].buffer_pages(), Iommu::WRITE);

    let mut checker = Checker::default();
    sender.send_flow(flows[0], 0..500, 60);
    (0..100).for_each(|number| guest.tx[1].send(&frame::build(2000, number, 60)));
    guest.rx[0].expect(&mut checker, 4);
    wait_until("both miss", || {
        let misses = guest.iommu().unanswered();
        misses.contains(&(fifth, Iommu::WRITE)) && misses.iter().any(|miss| miss.1 == Iommu::READ)
    });
    sender.send_flow(flows[1], 0..500, 60);
    guest.rx[1].expect(&mut Checker::default(), 500);
    guest.tx[0].send(&frame::build(2001, 0, 60));
    assert_eq!(frame::flow(&wire.receive()), 2001);
    backend.expect_asleep();
    assert!(!holds_within(Duration::from_millis(600), || guest.rx[0].try_receive().is_some()));

    guest.iommu().allow_all();
    guest.rx[0].expect(&mut checker, 496);
    wire.expect(100);
    let stats = backend.stats();
    let growth = |path| stats.get(path) - before.get(path);
    assert!(growth("/pairs/0/blocked_ns") > 600_000_000);
    assert!(growth("/pairs/0/rx/stop_reasons_ns/blocked") > 600_000_000);
    assert!(growth("/pairs/0/rx/stop_reasons_ns/no_buffers") < 600_000_000);
    assert_eq!(
        [stats.losses(), stats.sum("rx/stalls"), growth("/control/iotlb_invalidations")],
        [0, 0, 2]
    );
    let table =
        run(Backend::command().arg("stats").arg("--socket-path").arg(&backend.socket), "").1;
    assert!(
        table.contains("invalidations 2") && table.contains("for translations or pages"),
        "{table}"
    );
}

fn an_unanswered_miss_costs_its_ring(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..behind_iommu(0) });
    guest.exchange(&wire, 60);
    let (buffers, used_ring) = (guest.tx[0].buffer_pages(), guest.rx[1].queue.used);
    guest.enable(1);
    guest.iommu().restrict(buffers.clone(), 0);
    guest.iommu().restrict(used_ring..used_ring + Memory::PAGE, Iommu::READ);
    guest.tx[0].send(&frame::build(1, 0, 60));
    guest.enable(2);
    for (name, address) in [("TX", buffers.start + 2112), ("RX", used_ring)] {
        backend.expect_log(&format!(
            "{name} ring stopped until it is reset: the front end has not answered the IOTLB miss at {address:#x}"
        ));
    }
    backend.wait_until("they are counted", |stats| {
        ["rx/faults", "tx/faults"].map(|path| stats.sum(path)) == [1, 1]
    });
    guest.enable(1);
    wire.send_flow(1, 0..1, 60);
    guest.rx[0].receive();
    guest.tx[1].send(&frame::build(1, 0, 60));
    guest.tx[1].drain();
    backend.expect_asleep();
    guest.reset(behind_iommu(0));
    guest.exchange(&wire, 60);
}

/// The frames wait for the limit when their translations go.
fn a_late_answer_brings_the_ring_back(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--rate-from-guest 20pps:1ms", behind_iommu(0));
    (0..40).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
    backend.wait_until("some are sent", |stats| stats.sum("tx/frames") > 1);
    guest.iommu().restrict(guest.tx[0].buffer_pages(), 0);
    backend.expect_log("TX ring stopped");
    backend.expect_asleep();
    assert!(backend.cpu_time() < Duration::from_secs(2));
    guest.iommu().allow_all();
    wire.expect(40);
}

fn invalidations_do_not_hide_a_stalled_guest(host: &Host) {
    let driver = Driver { prefilled: false, ..behind_iommu(0) };
    let (backend, wire, guest) = plug(host, "--stall-timeout 500ms", driver);
    wire.send_flow(1, 0..10, 60);
    let invalidates = |stats: &Stats| {
        guest.iommu().invalidate(ALL);
        stats.is_stalled()
    };
    backend.wait_until("it stalls", invalidates);
    assert!(!holds_within(Duration::from_millis(200), || !invalidates(&backend.stats())));
}

/// The buffers in front of the miss are too few for it, and the driver is idle. Had it posted no
/// others, the frame would be dropped, as the first one is.
fn a_large_frame_waits_for_its_last_buffer(host: &Host) {
    let driver = Driver { rx_layout: vec![4096], rx_buffers: 3, ..behind_iommu(0) };
    let (backend, wire, mut guest) = plug_with_mtu(host, "", driver, Some(20_000));
    wire.send_flow(1, 0..1, 20_000);
    backend.wait_until("it is dropped", |stats| stats.losses() == 1);
    (0..3).for_each(|_| guest.exchange(&wire, 60));

    let third = guest.rx[0].buffer_pages().start + 2 * Memory::PAGE;
    guest.iommu().restrict(third..third + Memory::PAGE, 0);
    wire.send_flow(1, 0..1, 9000);
    wait_until("it misses", || !guest.iommu().unanswered().is_empty());
    backend.expect_asleep();
    assert_eq!(backend.stats().losses(), 1);
    guest.iommu().allow_all();
    guest.rx[0].expect(&mut Checker::default(), 1);
}

fn invalidated_rings_wait_and_go_on(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", behind_iommu(0));
    let mut checker = Checker::default();
    for round in 0..5 {
        wire.send_flow(2, 50 * round..50 * round + 25, 60);
        guest.iommu().restrict(ALL, 0);
        // The device clears these flags whenever it asks for a kick.
        guest.memory.write(guest.tx[0].queue.used, &[0xfe; 2]);
        guest.tx[0].send(&frame::build(1, round, 60));
        let memory = guest.memory.snapshot();
        wire.send_flow(2, 50 * round + 25..50 * round + 50, 60);
        wait_until("it misses", || !guest.iommu().unanswered().is_empty());
        backend.expect_asleep();
        assert!(memory == guest.memory.snapshot() && wire.try_receive(&mut [0; 60]).is_none());
        assert_eq!(guest.memory.word(guest.tx[0].queue.used).load(Relaxed), 0xfefe);
        guest.iommu().allow_all();
        guest.rx[0].expect(&mut checker, 50);
        assert_eq!(frame::number(&wire.receive()), round);
    }
}

fn the_table_has_a_bound(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", behind_iommu(0));
    let (mut most, memory) = (0, backend.own_memory());
    for thousand in 0..70 {
        (0..1000)
            .for_each(|page| guest.iommu().update((1 << 40) + (1000 * thousand + page) * 8192, 0));
        most = most.max(backend.stats().get("/front_end/iotlb_mappings"));
        guest.exchange(&wire, 60);
        assert!(backend.own_memory() < memory + (8 << 20));
    }
    assert!((64_000..=65_536).contains(&most), "{most}");
    guest.stop();
    // Thousands were left. Only answers that were on their way may come after the stop, and each of
    // the two rings awaits at most 64.
    assert!(backend.stats().get("/front_end/iotlb_mappings") <= 128);
}

fn it_outlives_take_overs_and_reconnections(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap");
    let (mut backend, wire, mut guest) = plug(host, "", behind_iommu(0));
    let mut checker = Checker::default();
    for round in 0..10 {
        if round % 2 == 1 {
            guest.iommu().restrict(guest.rx[0].buffer_pages(), 0);
        }
        wire.send_flow(2, 100 * round..100 * (round + 1), 60);
        wait_until("it misses", || round % 2 == 0 || !guest.iommu().unanswered().is_empty());
        backend.upgrade(host, &lossless(""));
        guest.iommu().allow_all();
        guest.rx[0].expect(&mut checker, 100);
        guest.exchange(&wire, 1514);
    }
    // The next backend would send a frame again that this one has not completed.
    guest.tx[0].drain();
    backend.kill();
    backend = Backend::start(host, &lossless(""));
    guest.reconnect(FrontEnd::connect(&backend.socket));
    guest.exchange(&wire, 1514);
    assert!(backend.stats().get("/control/iotlb_updates") > 0);
}

fn the_dirty_log_has_the_guests_own_addresses(host: &Host) {
    let driver = Driver { ring_size: 1024, rx_layout: vec![5000], ..behind_iommu(0) };
    let (backend, wire, mut guest) = plug_with_mtu(host, "--rx-limit off", driver, Some(9000));
    let log = Memory::new(1 << 20);
    start_logging(&guest, &log);
    guest.front_end.set(Request::SetFeatures, &[guest.driver.features | LOG_ALL], &[]);
    guest.send_addresses(true);
    for round in 1..=40 {
        let [changed, marked] = dirty_pages(&mut guest, &log, |_| {
            wire.send_flow(1, 0..7, 9000);
            backend.wait_until("they arrive", |stats| stats.sum("rx/frames") == 7 * round);
        });
        assert!(
            changed.iter().all(|page| marked.contains(page)),
            "{changed:?} changed, {marked:?} marked"
        );
        assert!(changed.len() > 14 && marked.len() <= changed.len() + 6);
    }
}

fn commands_are_translated(host: &Host) {
    let (backend, _, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..behind_iommu(0) });
    for pairs in [1, 2, 1] {
        guest.iommu().invalidate(ALL);
        guest.enable(pairs);
        assert_eq!(backend.stats().active_pairs(), pairs);
    }
}
