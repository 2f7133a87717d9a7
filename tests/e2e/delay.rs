//! The short ring, the limit on frames in flight, and the built-in fair queue.
//!
//! Delay is counted here in frames that are ahead of an urgent one; the benchmarks time it.

use std::thread;

use rig::KernelFeature::Backpressure;
use rig::features::{EVENT_IDX, MODERN};
use rig::frame::{self, Checker};
use rig::{Backend, Driver, Guest, Host, TAP, Wire, wait_until};

use crate::common::{plug, without_buffers};

on_both_engines!(
    a_burst_survives_the_short_ring[Backpressure],
    the_limit_keeps_frames_in_the_qdisc[Backpressure],
    the_limit_stalls_no_driver,
    the_limit_starts_afresh_with_its_ring,
    a_sparse_flow_passes_a_flood_in_the_fair_queue,
    the_fair_queue_marks_what_it_need_not_drop,
    the_fair_queue_is_out_of_the_way_while_the_guest_keeps_up,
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

const FAIR: &str = "--backpressure off --aqm fq-codel --txqueuelen 30000";

fn a_sparse_flow_passes_a_flood_in_the_fair_queue(host: &Host) {
    let (backend, wire, mut guest) = plug(host, FAIR, without_buffers());
    let memory = backend.own_memory();
    wire.send_flow(1, 0..20_000, 1000);
    // One flow in a thousand shares the flood's queue, so there are three.
    (2..5).for_each(|flow| wire.send_flow(flow, 0..1, 60));
    let stats = backend.wait_until("the TAP is empty", |stats| stats.sum("rx/taken") == 20_003);
    assert!(stats.sum("rx/drops/aqm_overflow") > 15_000 && stats.get("/tap/tx_dropped") == 0);
    assert!(backend.own_memory() - memory < 8 << 20);

    guest.rx[0].refill();
    let (mut checker, mut flows) = (Checker::default(), Vec::new());
    wait_until("every frame has come or is counted", || {
        while let Some(received) = guest.rx[0].try_receive() {
            checker.check(received.frame());
            flows.push(frame::flow(received.frame()));
        }
        checker.frames + backend.stats().losses() == 20_003
    });
    assert!(flows[..8].iter().any(|flow| *flow != 1), "{:?}", &flows[..8]);
}

fn the_fair_queue_marks_what_it_need_not_drop(host: &Host) {
    for (ecn, counter, other) in
        [(2, "rx/ecn_marks", "rx/drops"), (0, "rx/drops/aqm_delay", "rx/ecn_marks")]
    {
        let (backend, wire, mut guest) =
            plug(host, FAIR, Driver { ring_size: 2, refill_at: 1, ..Driver::default() });
        let mut frame = frame::build(1, 0, 100);
        frame[15] = ecn;
        frame[24..26].fill(0);
        let sum = frame::checksum(&frame[14..34]);
        frame[24..26].copy_from_slice(&sum.to_be_bytes());
        wire.send_all(&vec![frame; 2000]);
        let mut marked = false;
        wait_until("CoDel acts on the slow guest", || {
            let received = guest.rx[0].receive().frame();
            assert_eq!(frame::checksum(&received[14..34]), 0);
            marked |= received[15] == 3;
            backend.stats().sum(counter) > 0 && marked == (ecn != 0)
        });
        assert_eq!(backend.stats().sum(other), 0);
    }
}

fn the_fair_queue_is_out_of_the_way_while_the_guest_keeps_up(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, &format!("{FAIR} --rx-limit off"), Driver { refill_at: 1, ..Driver::default() });
    // A queue would take turns between the two flows.
    let frames: Vec<_> = (0..200)
        .map(|number| frame::build((number / 100).try_into().unwrap(), number, 1000))
        .collect();
    backend.freeze();
    wire.send_all(&frames);
    backend.signal(nix::sys::signal::SIGCONT);
    assert!(frames.iter().all(|frame| guest.rx[0].receive().frame() == frame));
}
