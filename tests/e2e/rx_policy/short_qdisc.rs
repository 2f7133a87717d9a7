//! A qdisc that has shrunk with the TAP's short ring.

use rig::KernelFeature::Backpressure;
use rig::frame::Checker;
use rig::{Backend, Driver, Guest, Host, Stats, TAP, Wire};

use crate::cli::check::check;
use crate::support::common::without_buffers;

once!(
    the_fair_queue_stands_in_until_a_reload[Backpressure],
    the_fair_queue_stands_in_until_the_operator_has_mended_it[Backpressure],
    a_restart_repairs_it[Backpressure],
    the_fair_queue_stands_in_after_a_move[Backpressure],
);

/// The default qdisc is the whole host's choice, so the tests name the usual one.
const SHRINK: &str = "tc qdisc del dev tap0 root; tc qdisc show dev tap0 | grep -q pfifo_fast ||
                      tc qdisc replace dev tap0 root pfifo_fast";

fn await_aqm(backend: &Backend, aqm: &str) -> Stats {
    backend.wait_until(&format!("aqm is {aqm}"), |stats| stats.0["modes"]["aqm"] == aqm)
}

fn is_short() -> bool {
    check(Backend::command(), TAP).1.iter().any(|(id, _)| id == "short_qdisc")
}

fn the_fair_queue_stands_in_until_a_reload(host: &Host) {
    for pairs in [1, 2] {
        let options = format!("--queue-pairs {pairs} --stall-timeout 1h");
        let mut backend = Backend::start(host, &options);
        let mut guest = Guest::with(&backend, Driver { pairs, ..without_buffers() });
        host.sh(SHRINK);
        await_aqm(&backend, "fq-codel");
        backend.expect_log("cannot hold a backlog, and drops bursts; fix: sudo tc");

        // Without the fair queue, the backend would take 64 of these, and the kernel hold 128.
        let wire = Wire::sender(TAP).unlimited();
        for start in (0..900).step_by(100) {
            wire.send_flow(1, start..start + 100, 60);
            backend.wait_until("they are read", |stats| stats.sum("rx/held") == start + 100);
        }
        backend.upgrade(host, &options);
        backend.expect_log("replaced the qdisc");
        assert!(backend.stats().0["modes"]["aqm"] == "off" && !is_short());
        wire.send_flow(1, 900..1800, 60);
        guest.rx.iter_mut().for_each(rig::Rx::refill);
        let mut checker = Checker::default();
        (0..1800).for_each(|_| checker.check(&guest.receive()));
        assert_eq!((checker.gaps, backend.stats().losses()), (0, 0));
    }
}

fn the_fair_queue_stands_in_until_the_operator_has_mended_it(host: &Host) {
    let backend = Backend::start(host, "");
    let replace = |kind| format!("tc qdisc replace dev tap0 root handle 2: {kind}");
    for shrink in [replace("pfifo"), SHRINK.into(), replace("noqueue")] {
        host.sh(&shrink);
        await_aqm(&backend, "fq-codel");
        host.sh("tc qdisc replace dev tap0 root pfifo limit 100");
        await_aqm(&backend, "off");
    }
    backend.expect_log("the qdisc can hold a backlog again");
}

fn a_restart_repairs_it(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap; ip link set tap0 up");
    drop(Backend::start(host, "--txqueuelen 64"));
    host.sh(SHRINK);
    assert_eq!(Backend::start(host, "").stats().0["modes"]["aqm"], "fq-codel");
    let backend = Backend::start(host, "--txqueuelen 64");
    assert!(backend.stats().0["modes"]["aqm"] == "off" && !is_short());
}

/// Another device then takes the TAP's name and index, and the TAP comes back with others.
fn the_fair_queue_stands_in_after_a_move(host: &Host) {
    let mut backend = Backend::start(host, "");
    let mut guest =
        Guest::over(rig::protocol::FrontEnd::connect(&backend.socket), Driver::default());
    let index = host.link(TAP, "ifindex");
    host.sh("mount -t tmpfs none /run; ip netns add away; ip link set tap0 netns away");
    await_aqm(&backend, "fq-codel");
    backend.expect_log("has moved to another network namespace");
    host.sh(&format!("ip link add tap0 index {index} mtu 1234 type veth"));
    assert!(backend.stats().0["tap"]["link"].is_null());

    host.sh(&format!(
        "ip -n away link set tap0 name back; ip -n away link set back netns {}
         ip link set back up; tc qdisc replace dev back root pfifo limit 2000",
        nix::unistd::gettid()
    ));
    let stats = await_aqm(&backend, "off");
    assert!(stats.0["tap"]["name"] == "back" && stats.get("/tap/link/mtu") == 1500);
    guest.exchange(&Wire::duplex("back"), 60);
    backend.kill();
}
