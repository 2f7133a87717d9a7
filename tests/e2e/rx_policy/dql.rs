//! The short ring, and the limit on frames in flight.
//!
//! Delay is counted here in frames that are ahead of an urgent one; the benchmarks time it.

use std::thread;

use rig::KernelFeature::Backpressure;
use rig::features::{EVENT_IDX, MODERN};
use rig::frame::Checker;
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

use crate::support::common::{plug, without_buffers};

on_both_engines!(
    a_burst_survives_the_short_ring[Backpressure],
    the_limit_keeps_frames_in_the_qdisc[Backpressure],
    the_limit_stalls_no_driver,
    the_limit_starts_afresh_with_its_ring,
);

once!(only_a_new_tap_with_backpressure_gets_a_short_ring[Backpressure],);

fn only_a_new_tap_with_backpressure_gets_a_short_ring(host: &Host) {
    let settings = |options| {
        let backend = Backend::start(host, options);
        let _guest = Guest::connect(&backend);
        let kinds = host.sh("tc qdisc show dev tap0 | cut -d' ' -f2").replace("fq_codel", "pfifo");
        (host.link(TAP, "tx_queue_len"), kinds.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    assert_eq!(settings(""), (64, "pfifo".into()));
    assert_eq!(settings("--queue-pairs 3"), (64, "mq pfifo pfifo pfifo".into()));
    assert_eq!(settings("--txqueuelen 16 --qdisc bfifo"), (16, "bfifo".into()));
    assert_eq!(settings("--backpressure off").0, 1000);
    assert_eq!(settings("--aqm fq-codel").0, 1000);

    host.sh("ip tuntap add tap0 mode tap; ip link set tap0 txqueuelen 777; tc qdisc add dev tap0 root htb");
    assert_eq!(settings(""), (777, "htb".into()));
    assert_eq!(settings("--txqueuelen 32"), (32, "htb".into()));
    assert_eq!(settings("--qdisc pfifo"), (32, "pfifo".into()));

    host.sh("ip link del tap0; ip tuntap add tap0 mode tap multi_queue");
    for _ in 0..2 {
        assert_eq!(settings("--queue-pairs 2 --qdisc bfifo"), (1000, "mq bfifo bfifo".into()));
    }
}

fn a_burst_survives_the_short_ring(host: &Host) {
    // A new TAP, and then an old one whose pfifo_fast would shrink with its ring.
    for (preparation, options) in [("true", ""), ("ip tuntap add tap0 mode tap", "--txqueuelen 16")]
    {
        host.sh(preparation);
        let (_backend, _, mut guest) = plug(host, options, without_buffers());
        Wire::sender(TAP).unlimited().send_flow(1, 0..2000, 60);
        guest.rx[0].refill();
        guest.rx[0].expect(&mut Checker::default(), 2000);
    }
}

fn the_limit_keeps_frames_in_the_qdisc(host: &Host) {
    // The frames in the ring of a slow guest: the lower quartile, since any hiccup adds some.
    let [off, fixed, auto] = ["off", "16", "auto"].map(|limit| {
        let driver = Driver { refill_at: 8, ..Driver::default() };
        let (backend, wire, mut guest) = plug(host, &format!("--rx-limit {limit}"), driver);
        let mut in_ring = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| wire.send_flow(1, 0..8000, 60));
            let mut checker = Checker::default();
            while checker.frames < 7000 {
                guest.rx[0].expect(&mut checker, 8);
                thread::sleep(std::time::Duration::from_micros(500));
                in_ring.push(backend.stats().sum("rx/frames") - checker.frames);
            }
            guest.rx[0].expect(&mut checker, 1000);
        });
        in_ring.sort_unstable();
        in_ring[in_ring.len() / 4]
    });
    assert!(off > 200 && fixed < 100 && auto < 100, "{off} {fixed} {auto}");
}

fn the_limit_stalls_no_driver(host: &Host) {
    let quiet = Driver { features: MODERN - EVENT_IDX, ..Driver::default() };
    let drivers = [
        Driver::freebsd(),
        Driver::windows(),
        Driver::polling(),
        Driver { refill_at: 256, ..Driver::default() },
        Driver { refill_at: 200, polls: true, ..quiet.clone() },
        Driver { refill_at: 200, polls: true, ..Driver::default() },
        Driver { rx_buffers: 2, ..quiet.clone() },
        Driver { rx_layout: vec![24], refill_at: 100, ..quiet },
    ];
    for options in ["--rx-limit auto", "--rx-limit 1", "--aqm fq-codel"] {
        let (backend, wire, mut guest) =
            plug(host, &format!("{options} --txqueuelen 2000"), Driver::default());
        for driver in drivers.clone() {
            guest.reset(driver);
            let (mut checker, lost) = (Checker::default(), backend.stats().losses());
            wire.send_flow(1, 0..1500, 1000);
            // The fair queue may drop on a slow machine, but never a flow's last frame.
            while checker.frames + checker.gaps < 1500 {
                checker.check(guest.rx[0].receive().frame());
            }
            assert_eq!(checker.gaps, backend.stats().losses() - lost);
            assert!(checker.gaps == 0 || options.contains("aqm"));
        }
    }
}

fn the_limit_starts_afresh_with_its_ring(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--txqueuelen 1000", Driver { refill_at: 256, ..Driver::default() });
    let start =
        backend.wait_until("there is a limit", |stats| stats.sum("rx/limit") > 0).sum("rx/limit");
    wire.send_flow(1, 0..200, 60);
    backend.wait_until("the limit has let all pass", |stats| stats.sum("rx/frames") == 200);
    assert!(backend.stats().sum("rx/limit") >= 200);
    guest.reset(Driver::default());
    backend.wait_until("the limit is back", |stats| stats.sum("rx/limit") == start);
}
