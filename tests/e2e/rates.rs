//! Limits on rates. A busy machine can only be slower, so the tests bound the time from below, and
//! leave accuracy to `benches/run rate`.

use std::time::{Duration, Instant};

use rig::KernelFeature::Backpressure;
use rig::frame::{self, Checker};
use rig::{Driver, Host, TAP, Wire, wait_until};

use crate::common::{as_nobody, plug};
use crate::multiqueue::flows;
use crate::start_up::refuses;

on_both_engines!(
    a_limit_holds_for_all_pairs_together_and_loses_nothing,
    frames_wait_in_the_qdisc_and_in_the_guests_ring_until_a_limit_is_lifted[Backpressure],
    large_frames_are_paid_for,
);

once!(
    a_trickle_goes_on_with_nothing_else_to_wake_the_worker,
    a_limit_releases_the_senders_in_the_end[Backpressure],
    reading_statistics_gives_no_right_to_set
);

fn a_limit_holds_for_all_pairs_together_and_loses_nothing(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, ..Driver::default() });
    let (flows, sender) = (flows(&wire, &mut guest), Wire::sender(TAP).unlimited());
    // Either way, 2,000 frames of 1,000 bytes take half a second.
    for rate in ["32Mbit", "4kpps"] {
        let least = Duration::from_millis(480);
        backend.set(&format!("--rate-to-guest {rate} --rate-from-guest {rate}"));
        let (start, mut checker) = (Instant::now(), Checker::default());
        flows.iter().for_each(|flow| sender.send_flow(*flow, 0..1000, 1000));
        wait_until("all has arrived", || {
            guest.collect(&mut checker);
            checker.frames == 2000
        });
        assert!(start.elapsed() > least && checker.gaps == 0, "{rate} to the guest");

        let (start, mut checker) = (Instant::now(), Checker::default());
        for number in 0..1000 {
            guest
                .tx
                .iter_mut()
                .zip(1..)
                .for_each(|(tx, flow)| tx.send(&frame::build(flow, number, 1000)));
        }
        (0..2000).for_each(|_| checker.check(&wire.receive()));
        assert!(start.elapsed() > least && checker.gaps == 0, "{rate} from the guest");
    }
    backend.expect_asleep();
}

fn frames_wait_in_the_qdisc_and_in_the_guests_ring_until_a_limit_is_lifted(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--rate-to-guest 1bit --rate-from-guest 1bit", Driver::default());
    wire.send_flow(1, 0..200, 60);
    (0..200).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
    backend.expect_asleep();
    let stats = backend.stats();
    assert!(
        stats.get("/tap/qdisc/backlog_frames") > 100 && stats.sum("tx/taken") <= 1,
        "{}",
        stats.0
    );
    assert_eq!(stats.0["modes"]["rate_to_guest"], "1bit:10ms");

    backend.set("--rate-to-guest off");
    guest.rx[0].expect(&mut Checker::default(), 200);
    assert!(backend.stats().sum("tx/taken") <= 1);
    backend.set("--rate-from-guest off");
    let mut checker = Checker::default();
    (0..200).for_each(|_| checker.check(&wire.receive()));
    assert_eq!(checker.gaps, 0);
}

/// They are read straight into the guest, and each costs more than a burst.
fn large_frames_are_paid_for(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--rate-to-guest 40mbit", Driver::default());
    host.sh("ip link set tap0 mtu 65521");
    let start = Instant::now();
    wire.unlimited().send_flow(1, 0..41, 62_500);
    guest.rx[0].expect(&mut Checker::default(), 41);
    assert!(start.elapsed() > Duration::from_millis(480));
}

fn a_limit_releases_the_senders_in_the_end(host: &Host) {
    let (backend, wire, _guest) =
        plug(host, "--rate-to-guest 1kbit --stall-timeout 100ms", Driver::default());
    wire.send_flow(1, 0..2000, 60);
    let stats = backend.wait_until("it counts as slow", rig::Stats::is_slow);
    assert_eq!(stats.sum("rx/stalls"), 0);
}

fn reading_statistics_gives_no_right_to_set(host: &Host) {
    let (backend, ..) = plug(host, "--socket-group 65534 --rate-to-guest 1mbit", Driver::default());
    let args = "set --socket-path tap0.sock --rate-to-guest off";
    refuses(host, &mut as_nobody(host), args, 1, &["own user and root"]);
    host.sh("chmod 666 tap0.sock.admin");
    refuses(host, &mut as_nobody(host), args, 1, &["own user and root"]);
    assert_eq!(backend.stats().0["modes"]["rate_to_guest"], "1mbit:10ms");
}

fn a_trickle_goes_on_with_nothing_else_to_wake_the_worker(host: &Host) {
    let (_backend, wire, mut guest) =
        plug(host, "--rate-to-guest 4pps --aqm off --stall-timeout off", Driver::default());
    wire.send_flow(1, 0..4, 60);
    guest.rx[0].expect(&mut Checker::default(), 4);
}
