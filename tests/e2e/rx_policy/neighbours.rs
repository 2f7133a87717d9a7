//! A dead or slow guest must not hold the sockets that also serve others.

use std::time::Duration;

use rig::KernelFeature::Backpressure;
use rig::features::{ACCESS_PLATFORM, MODERN};
use rig::frame::Checker;
use rig::protocol::Request;
use rig::{Backend, Behaviour, Driver, Host, Memory, Neighbours, TAP, Wire, wait_until};

use crate::support::common::{lossless, plug, without_buffers};
use crate::vhost::postcopy::block_rx;

once!(
    a_crawling_guest_releases_a_shared_socket[Backpressure],
    a_guest_that_runs_in_bursts_releases_a_shared_socket[Backpressure],
    without_a_timeout_a_crawling_guest_loses_nothing[Backpressure],
    an_overloaded_guest_loses_nothing[Backpressure],
    a_corrupt_ring_with_a_rising_index_releases_its_sender[Backpressure],
    buffers_that_are_mapped_late_release_their_sender[Backpressure],
    an_interrupted_migration_releases_its_sender[Backpressure],
    endless_removals_of_memory_do_not_hold_frames[Backpressure],
);

fn releases_its_neighbour(host: &Host, behaviour: Behaviour) {
    let mut pair = Neighbours::start(host, &lossless("--stall-timeout 2s"));
    wait_until("the guest is found slow", || {
        pair.run(behaviour, 100);
        pair.backends[0].stats().is_slow()
    });
    pair.backends[0].expect_log("the guest is too slow on pair 0");
    let before = pair.backends[0].stats().sum("rx/frames");
    assert_eq!(pair.run(behaviour, 2000), 2000);
    assert!(pair.backends[0].stats().sum("rx/frames") > before, "the slow guest gets nothing");

    wait_until("it is well again", || {
        pair.run(Behaviour::Healthy, 100);
        !pair.backends[0].stats().is_slow()
    });
    pair.backends[0].expect_log("the guest keeps up on pair 0 again");
    let stops = pair.backends[0].stats().sum("rx/stops");
    Wire::sender(TAP).unlimited().send_flow(1, 0..1000, 60);
    pair.backends[0].wait_until("intake stops as before", |stats| stats.sum("rx/stops") > stops);
}

fn a_crawling_guest_releases_a_shared_socket(host: &Host) {
    releases_its_neighbour(host, Behaviour::Crawls(Duration::from_millis(500)));
}

fn a_guest_that_runs_in_bursts_releases_a_shared_socket(host: &Host) {
    releases_its_neighbour(host, Behaviour::Bursts(Duration::from_secs(1)));
}

fn without_a_timeout_a_crawling_guest_loses_nothing(host: &Host) {
    let mut pair = Neighbours::start(host, &lossless(""));
    assert!(pair.run(Behaviour::Crawls(Duration::from_millis(100)), 3000) < 1500);
    let stats = pair.backends[0].stats();
    assert_eq!((stats.losses(), stats.sum("rx/slow_spells")), (0, 0));
}

fn an_overloaded_guest_loses_nothing(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "--stall-timeout 2s", Driver::default());
    // For twice the timeout, at least, it is the bottleneck.
    let (rounds, burst) = (800, 100);
    std::thread::scope(|scope| {
        scope.spawn(|| wire.send_flow(1, 0..rounds * burst, 60));
        let mut checker = Checker::default();
        for _ in 0..rounds {
            guest.rx[0].expect(&mut checker, burst);
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    assert!(backend.stats().sum("rx/stopped_ns") > 2_000_000_000);
}

const SHORT_TIMEOUT: &str = "--stall-timeout 500ms";

/// Leaves frames in the qdisc, and returns their socket.
fn held_sender() -> Wire {
    let sender = Wire::sender(TAP).unlimited();
    sender.send_flow(1, 0..1000, 60);
    sender
}

/// The guest or its front end makes the `step` over and over.
fn expect_release(backend: &Backend, sender: &Wire, mut step: impl FnMut()) {
    wait_until("the sender is released", || {
        step();
        sender.unsent_bytes() == 0
    });
    let stats = backend.stats();
    assert!(stats.sum("rx/stalls") + stats.sum("rx/slow_spells") > 0, "it was never held");
}

fn a_corrupt_ring_with_a_rising_index_releases_its_sender(host: &Host) {
    let (backend, _, mut guest) = plug(host, SHORT_TIMEOUT, without_buffers());
    backend.distrust_guests();
    let queue = &mut guest.rx[0].queue;
    queue.offer(queue.size);
    queue.publish();
    expect_release(&backend, &held_sender(), || {
        queue.offer(0);
        queue.expose();
    });
    backend.wait_until("it has stalled", rig::Stats::is_stalled);
    assert_eq!(backend.stats().sum("rx/faults"), 1);
}

/// Each buffer is mapped shortly before the guest would stall.
fn buffers_that_are_mapped_late_release_their_sender(host: &Host) {
    let features = MODERN | ACCESS_PLATFORM;
    let driver = Driver { features, rx_layout: vec![4096], ..Driver::default() };
    let (backend, _, guest) = plug(host, SHORT_TIMEOUT, driver);
    let (pages, start) = (guest.rx[0].buffer_pages(), std::time::Instant::now());
    guest.iommu().restrict(pages.clone(), 0);
    let mut mapped = 0;
    expect_release(&backend, &held_sender(), || {
        if start.elapsed() > Duration::from_millis(300 * mapped) {
            mapped += 1;
            guest.iommu().allow_below(pages.start + mapped * Memory::PAGE);
        }
    });
    assert!((1..=mapped).contains(&backend.stats().sum("rx/frames")));
}

fn an_interrupted_migration_releases_its_sender(host: &Host) {
    let (backend, wire, mut guest) = plug(host, SHORT_TIMEOUT, Driver::default());
    let (mut migration, page) = block_rx(&guest, || wire.send_flow(1, 0..1, 60));
    expect_release(&backend, &held_sender(), || ());
    migration.supply(page);
    migration.end(&guest);
    backend.wait_until("it takes a frame again", |stats| {
        wire.send_flow(1, 0..1, 60);
        guest.rx[0].take();
        guest.rx[0].refill();
        !stats.is_stalled()
    });
    backend.expect_asleep();
    while guest.rx[0].try_receive().is_some() {}
    guest.exchange(&wire, 60);
}

/// The workers pause after each removal, in case the region is about to be added again.
fn endless_removals_of_memory_do_not_hold_frames(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--memory-regions 512", Driver::default());
    let remove = |guest: &rig::Guest| {
        guest.front_end.set(Request::RemMemReg, &[0, 1 << 40, 4096, 0, 0], &[]);
        guest.front_end.sync();
    };
    remove(&guest);
    wire.send_flow(1, 0..1, 60);
    for _ in 0..1_000_000 {
        remove(&guest);
        if guest.rx[0].try_receive().is_some() {
            return;
        }
    }
    panic!("the frame was held for as long as the removals came");
}
