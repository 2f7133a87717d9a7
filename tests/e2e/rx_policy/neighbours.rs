//! A dead or slow guest must not hold the sockets that also serve others.

use std::time::Duration;

use rig::KernelFeature::Backpressure;
use rig::frame::Checker;
use rig::{Behaviour, Driver, Host, Neighbours, TAP, Wire, wait_until};

use crate::support::common::{lossless, plug};

once!(
    a_crawling_guest_releases_a_shared_socket[Backpressure],
    a_guest_that_runs_in_bursts_releases_a_shared_socket[Backpressure],
    without_a_timeout_a_crawling_guest_loses_nothing[Backpressure],
    an_overloaded_guest_loses_nothing[Backpressure],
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
