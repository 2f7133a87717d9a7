//! A real guest under a flood.

use std::thread;
use std::time::Duration;

use rig::{Host, TAP, Wire};
use serde_json::json;
use vm::traffic::{self, Sink};
use vm::{Lab, Qemu};

on_each_qemu!(
    a_flood_loses_nothing_with_backpressure,
    a_flood_loses_frames_without_it,
    a_paused_or_downed_guest_loses_nothing,
    htb_classes_share_by_priority_only_with_backpressure,
);

const FRAMES: u64 = 30_000;

fn start(host: &Host, qemu: Qemu, options: &str) -> Lab {
    let mut lab = Lab::start(host, qemu, &format!("--stall-timeout off {options}"));
    lab.vm.sh("agent sink");
    lab
}

/// Floods a guest that is slow for certain, since it is stopped and continued all the time.
/// Returns the longest backlog seen in the qdisc.
fn flood(lab: &mut Lab, senders: u16) -> u64 {
    let mut backlog = 0;
    thread::scope(|scope| {
        let send = |flow| {
            scope.spawn(move || {
                Wire::sender(TAP).send_flow(flow, 0..FRAMES / u64::from(senders), 60)
            })
        };
        lab.vm.execute("stop", json!({}));
        let threads: Vec<_> = (1..=senders).map(send).collect();
        let sent = || threads.iter().all(|thread| thread.is_finished());
        while {
            let stats = lab.backend.wait_until("it backs up", |stats| {
                stats.get("/tap/qdisc/backlog_frames") > 0 || sent()
            });
            backlog = backlog.max(stats.get("/tap/qdisc/backlog_frames"));
            lab.vm.execute("cont", json!({}));
            !sent()
        } {
            thread::sleep(Duration::from_millis(20));
            lab.vm.execute("stop", json!({}));
        }
    });
    backlog
}

fn a_flood_loses_nothing_with_backpressure(host: &Host, qemu: Qemu) {
    if host.lacks_backpressure() {
        return;
    }
    let mut lab = start(host, qemu, "--backpressure on");
    assert!(flood(&mut lab, 1) > 0);
    assert_eq!((Sink::collect(FRAMES).reordered, lab.backend.stats().losses()), (0, 0));

    flood(&mut lab, 2);
    let stats = lab
        .backend
        .wait_until("the qdisc is empty", |stats| stats.get("/tap/qdisc/backlog_frames") == 0);
    assert_eq!(
        Sink::collect(FRAMES - stats.get("/tap/tx_dropped") - stats.get("/tap/qdisc/drops"))
            .reordered,
        0
    );
}

fn a_flood_loses_frames_without_it(host: &Host, qemu: Qemu) {
    let mut lab = start(host, qemu, "--backpressure off");
    // The sender is never held back, so the guest's first stop lasts to the end.
    flood(&mut lab, 1);
    let lost = lab.backend.stats().get("/tap/tx_dropped");
    assert!(lost > 0);
    Sink::collect(FRAMES - lost);
}

fn a_paused_or_downed_guest_loses_nothing(host: &Host, qemu: Qemu) {
    if host.lacks_backpressure() {
        return;
    }
    // This limit is below the point at which Linux refills its ring.
    let mut lab = start(host, qemu, "--rx-limit 8");
    host.sh("tc qdisc replace dev tap0 root pfifo limit 10000");
    let pile_up = |lab: &Lab| {
        Wire::sender(TAP).unlimited().send_flow(1, 0..5000, 60);
        lab.backend.expect_asleep();
        assert!(lab.backend.stats().get("/tap/qdisc/backlog_frames") > 4000);
    };
    lab.vm.execute("stop", json!({}));
    pile_up(&lab);
    lab.vm.execute("cont", json!({}));
    assert_eq!(Sink::collect(5000).reordered, 0);

    lab.vm.sh("ip link set eth0 down");
    let before = lab.vm.frames()[0];
    pile_up(&lab);
    lab.vm.sh("ip link set eth0 up");
    rig::wait_until("the driver has all frames", || lab.vm.frames()[0] >= before + 5000);
    assert_eq!(lab.backend.stats().losses(), 0);
}

fn htb_classes_share_by_priority_only_with_backpressure(host: &Host, qemu: Qemu) {
    const EACH: u64 = 3000;
    if host.lacks_backpressure() {
        return;
    }
    let [with, without] = ["--backpressure on", "--backpressure off"].map(|options| {
        let mut lab = start(host, qemu, options);
        traffic::prioritise(host, TAP);
        lab.vm.execute("stop", json!({}));
        let wires =
            [0x20, 0x10].map(|class| (class, Wire::sender(TAP).unlimited().in_class(class)));
        for number in 0..EACH {
            wires.iter().for_each(|(class, wire)| wire.send_flow(*class, number..number + 1, 60));
        }
        lab.vm.execute("cont", json!({}));
        // The share of the urgent class in the first half of what arrives.
        let flows = Sink::collect(2 * EACH - lab.backend.stats().losses()).flows;
        let first = &flows[..flows.len() / 2];
        100 * first.iter().filter(|flow| **flow == 0x10).count() / first.len()
    });
    assert!(with >= 90 && (40..=60).contains(&without), "{with}% with, {without}% without");
}
