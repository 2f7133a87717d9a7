//! A real guest under a flood.

use std::thread;
use std::time::Duration;

use qemu_guest::traffic::Sink;
use qemu_guest::{Qemu, Testbed};
use rig::KernelFeature::Backpressure;
use rig::lab::scaled;
use rig::{Host, TAP, Wire};
use serde_json::json;

use crate::support::common::lossless;
use crate::support::tools::Tool;

on_each_qemu!(a_flood_loses_frames_without_backpressure);

// These may have to run in the lab, where a guest is slow to boot. So they boot one for each QEMU.
once!(
    qemu_7_loses_nothing_with_backpressure [Tool::RealGuest, Backpressure],
    qemu_10_loses_nothing_with_backpressure [Tool::RealGuest, Tool::QemuTen, Backpressure],
);

fn qemu_7_loses_nothing_with_backpressure(host: &Host) {
    // This limit is below the point at which Linux refills its ring.
    loses_nothing(host, Qemu::System, "--io plain --rx-limit 8");
}

fn qemu_10_loses_nothing_with_backpressure(host: &Host) {
    loses_nothing(host, Qemu::Ten, "");
}

fn loses_nothing(host: &Host, qemu: Qemu, options: &str) {
    let mut bed = start(host, qemu, &format!("--backpressure on {options}"));
    a_paused_or_downed_guest_loses_nothing(host, &mut bed);
    a_flood_loses_nothing(&mut bed);
}

fn frames() -> u64 {
    scaled(30_000)
}

fn start(host: &Host, qemu: Qemu, options: &str) -> Testbed {
    let mut bed = Testbed::start(host, qemu, &lossless(options));
    bed.vm.sh("agent sink");
    bed
}

/// Floods a guest that is slow for certain, since it is stopped and continued all the time.
/// Returns the longest backlog seen in the qdisc.
fn flood(bed: &mut Testbed, senders: u16) -> u64 {
    let mut backlog = 0;
    thread::scope(|scope| {
        let send = |flow| {
            scope.spawn(move || {
                Wire::sender(TAP).send_flow(flow, 0..frames() / u64::from(senders), 60)
            })
        };
        bed.vm.execute("stop", json!({}));
        let threads: Vec<_> = (1..=senders).map(send).collect();
        let sent = || threads.iter().all(|thread| thread.is_finished());
        while {
            let stats = bed.backend.wait_until("it backs up", |stats| {
                stats.get("/tap/qdisc/backlog_frames") > 0 || sent()
            });
            backlog = backlog.max(stats.get("/tap/qdisc/backlog_frames"));
            bed.vm.execute("cont", json!({}));
            !sent()
        } {
            thread::sleep(Duration::from_millis(20));
            bed.vm.execute("stop", json!({}));
        }
    });
    backlog
}

fn a_flood_loses_nothing(bed: &mut Testbed) {
    assert!(flood(bed, 1) > 0);
    assert_eq!((Sink::collect(frames()).reordered, bed.backend.stats().losses()), (0, 0));

    flood(bed, 2);
    let stats = bed
        .backend
        .wait_until("the qdisc is empty", |stats| stats.get("/tap/qdisc/backlog_frames") == 0);
    assert_eq!(
        Sink::collect(frames() - stats.get("/tap/tx_dropped") - stats.get("/tap/qdisc/drops"))
            .reordered,
        0
    );
}

fn a_flood_loses_frames_without_backpressure(host: &Host, qemu: Qemu) {
    let mut bed = start(host, qemu, "--backpressure off");
    // The sender is never held back, so the guest's first stop lasts to the end.
    flood(&mut bed, 1);
    let lost = bed.backend.stats().get("/tap/tx_dropped");
    assert!(lost > 0);
    Sink::collect(frames() - lost);
}

fn a_paused_or_downed_guest_loses_nothing(host: &Host, bed: &mut Testbed) {
    host.sh("tc qdisc replace dev tap0 root pfifo limit 10000");
    let pile_up = |bed: &Testbed| {
        Wire::sender(TAP).unlimited().send_flow(1, 0..5000, 60);
        bed.backend.expect_asleep();
        assert!(bed.backend.stats().get("/tap/qdisc/backlog_frames") > 4000);
    };
    bed.vm.execute("stop", json!({}));
    pile_up(bed);
    bed.vm.execute("cont", json!({}));
    assert_eq!(Sink::collect(5000).reordered, 0);

    bed.vm.sh("ip link set eth0 down");
    let before = bed.vm.frames()[0];
    pile_up(bed);
    bed.vm.sh("ip link set eth0 up");
    rig::wait_until("the driver has all frames", || bed.vm.frames()[0] >= before + 5000);
    assert_eq!(bed.backend.stats().losses(), 0);
    // The sink has only those that came after the guest's link was up.
    assert_eq!(Sink::take().reordered, 0);
}
