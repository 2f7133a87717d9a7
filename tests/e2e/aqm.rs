//! The built-in fair queue, and the kernel's early drop of floods for it.

use rig::frame::{self, Checker};
use rig::sys::{self, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, Stats, TAP, Wire, wait_until};

use crate::support::common::{plug, without_buffers};

on_both_engines!(
    a_sparse_flow_passes_a_flood_in_the_fair_queue,
    the_fair_queue_marks_what_it_need_not_drop,
    the_fair_queue_is_out_of_the_way_while_the_guest_keeps_up,
    a_burst_of_jumbo_frames_is_held_and_its_memory_given_back,
    an_inherited_queue_without_the_flag_gets_the_fair_queue,
);

once!(the_kernel_drops_a_flood_early_and_no_other_flow,);

const FAIR: &str = "--backpressure off --aqm fq-codel --txqueuelen 30000";

fn a_sparse_flow_passes_a_flood_in_the_fair_queue(host: &Host) {
    let (backend, wire, mut guest) = plug(host, FAIR, without_buffers());
    wire.send_flow(1, 0..20_000, 1000);
    // One flow in a thousand shares the flood's queue, so there are three.
    (2..5).for_each(|flow| wire.send_flow(flow, 0..1, 60));
    let stats = backend.wait_until("the TAP is empty", |stats| {
        stats.sum("rx/taken") + stats.get("/tap/shed") == 20_003
    });
    assert!(stats.sum("rx/drops/aqm_overflow") > 0 && stats.sum("rx/held") <= 10_241);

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

fn a_burst_of_jumbo_frames_is_held_and_its_memory_given_back(host: &Host) {
    let (backend, wire, mut guest) = plug(host, FAIR, without_buffers());
    host.sh("ip link set tap0 mtu 9000");
    let memory = backend.own_memory();
    wire.send_flow(1, 0..900, 9000);
    backend.wait_until("all wait", |stats| stats.sum("rx/held") == 900);
    assert!(backend.own_memory() > memory + (7 << 20));
    guest.rx[0].refill();
    let mut checker = Checker::default();
    while checker.frames + checker.gaps < 900 {
        checker.check(guest.rx[0].receive().frame());
    }
    // CoDel acts only if the guest takes more than its interval over them.
    assert_eq!(checker.gaps, backend.stats().sum("rx/drops/aqm_delay"));
    wait_until("the queue is freed", || backend.own_memory() < memory + (3 << 20));
}

fn an_inherited_queue_without_the_flag_gets_the_fair_queue(host: &Host) {
    let queue = sys::open_tap(TAP, TAP_FLAGS);
    host.sh("ip link set tap0 up");
    let backend = Backend::start_on_queues(host, [&queue], "--stall-timeout off");
    let _guest = Guest::with(&backend, without_buffers());
    Wire::sender(TAP).send_flow(1, 0..500, 60);
    let stats = backend.wait_until("all are read", |stats| stats.sum("rx/held") == 500);
    assert_eq!(stats.0["modes"]["aqm"], "fq-codel");
}

/// A frame of `flow`, with `headers` between its MAC addresses and its IP header.
fn wrapped(headers: &[u8], flow: u16) -> Vec<u8> {
    let frame = frame::build(flow, 0, 60);
    [&frame[..12], headers, &frame[14..]].concat()
}

fn the_kernel_drops_a_flood_early_and_no_other_flow(host: &Host) {
    const VLAN: &[u8] = &[0x81, 0, 0, 7, 8, 0];
    let ip_in_ip = [&[8, 0, 0x45, 0, 0, 66, 0, 0, 0, 0, 64, 4, 0, 0][..], &[10; 8]].concat();
    let wrappings = [
        &[8, 0],
        VLAN,
        &[0x88, 0x64, 0x11, 0, 0, 1, 0, 48, 0, 0x21],
        &[0x88, 0x47, 0, 1, 1, 64],
        &ip_in_ip,
    ];
    // A bridge takes the first VLAN tag out of a frame, and carries it beside it.
    for (headers, bridged) in wrappings.into_iter().map(|one| (one, false)).chain([(VLAN, true)]) {
        let (backend, _, _guest) = plug(host, FAIR, without_buffers());
        let feeder = bridged.then(|| {
            let feeder = sys::open_tap("feeder", TAP_FLAGS);
            host.sh("ip link add br0 up type bridge mcast_snooping 0
                     ip link set feeder master br0 up; ip link set tap0 master br0");
            feeder
        });
        let wire = Wire::sender(TAP);
        let send = |frame: &[u8], count| match feeder.as_ref() {
            Some(mut feeder) => (0..count).for_each(|_| {
                std::io::Write::write_all(&mut feeder, &[&[0; 10], frame].concat()).unwrap();
            }),
            None => _ = wire.send_all(&vec![frame.into(); count]),
        };
        let mut others = Vec::from_iter(wrappings.map(|headers| wrapped(headers, 1)));
        others.retain(|frame| !frame[12..].starts_with(headers));
        others.extend([wrapped(headers, 2), wrapped(headers, 1)[..14].into()]);

        // The filter comes and goes, so try until it has been there before and after the others.
        let sampled = |stats: &Stats| stats.get("/tap/thinned_flows") == 1;
        wait_until("the other flows have met the filter", || {
            let start = host.link(TAP, "statistics/tx_dropped");
            send(&wrapped(headers, 1), 2000);
            let (before, dropped) = (backend.stats(), host.link(TAP, "statistics/tx_dropped"));
            others.iter().for_each(|frame| send(frame, 4));
            assert_eq!(host.link(TAP, "statistics/tx_dropped"), dropped, "{headers:?}");
            sampled(&before) && sampled(&backend.stats()) && dropped - start > 1800
        });
        let stats = backend.wait_until("the filter goes with the flood", |stats| !sampled(stats));
        assert_eq!(stats.get("/tap/shed"), stats.get("/tap/tx_dropped"));
    }
}
