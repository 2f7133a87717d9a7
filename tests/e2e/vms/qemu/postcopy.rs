//! Post-copy migration between two backends on a bridge.

use nix::sys::signal::SIGKILL;
use qemu_guest::traffic::Echo;
use qemu_guest::{Config, GUEST, Qemu, Testbed, Vm};
use rig::protocol::FrontEnd;
use rig::{Backend, Driver, Guest, Host, Wire};

use super::migration::{pair, pair_on};
use crate::support::tools::Tool::{QemuEleven, RealGuest};

on_each_qemu!(a_stream_crosses_a_postcopy_migration);

on_oldest_and_newest_qemu!(
    a_backend_that_is_killed_costs_no_page,
    a_migration_may_end_while_no_backend_runs,
    memory_is_plugged_in_with_several_pairs,
);

once!(
    a_failed_postcopy_migration_leaves_both_backends_serving[RealGuest],
    postcopy_works_with_many_memory_regions[RealGuest, QemuEleven],
);

/// Fills some of the guest's memory, and prints the sum of that.
const FILL: &str = "head -c 24m /dev/urandom > /tmp/data; md5sum /tmp/data";
const CHECK: &str = "md5sum /tmp/data";

fn a_stream_crosses_a_postcopy_migration(host: &Host, qemu: Qemu) {
    cross(host, qemu, "--queue-pairs 3");
}

fn postcopy_works_with_many_memory_regions(host: &Host) {
    cross(host, Qemu::Eleven, "--queue-pairs 3 --memory-regions 16");
}

fn cross(host: &Host, qemu: Qemu, options: &str) {
    let config = Config { pairs: 3, cpus: 2, dimm: true, ..qemu.into() };
    let backends = ["tap0", "tap1"].map(|tap| Backend::start_on(host, tap, options));
    let [(mut source, _old), (mut target, new)] = pair_on(host, config, backends);
    source.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    stream.expect_progress();
    source.migrate_by_postcopy(host, &mut target);
    let stats = new.wait_until("the stream moves while pages are missing", |stats| {
        stats.sum("rx/bytes").min(stats.sum("tx/bytes")) > 1 << 18
    });
    assert!(stats.0["front_end"]["postcopy"] == true && stats.get("/control/page_faults") > 0);
    assert!(stats.active_pairs() == 2 && new.resources()[2] > 1);
    source.finish_migration(&mut target);
    new.wait_until("it has ended", |stats| stats.0["front_end"]["postcopy"] == false);
    stream.expect_progress();
    stream.finish();
    let stats = new.stats();
    assert_eq!(
        stats.sum("rx/faults") + stats.sum("tx/drops") + stats.get("/control/protocol_errors"),
        0
    );
}

fn a_failed_postcopy_migration_leaves_both_backends_serving(host: &Host) {
    let [(mut source, old), (mut target, new)] = pair(host, Qemu::System.into());
    source.migrate_by_postcopy(host, &mut target);
    new.wait_until("the guest runs here", |stats| stats.active_pairs() == 1);
    source.process.signal(SIGKILL);
    Wire::sender("tap1").unlimited().send_flow(1, 0..200, 1500);
    new.wait_until("it waits for a page", |stats| stats.get("/control/page_faults") > 0);
    target.process.signal(SIGKILL);
    host.sh("ip link del bridge0");
    for (backend, tap) in [(old, "tap0"), (new, "tap1")] {
        backend.expect_log("the front end disconnected");
        Guest::over(FrontEnd::connect(&backend.socket), Driver::default())
            .exchange(&Wire::duplex(tap), 60);
    }
}

fn a_backend_that_is_killed_costs_no_page(host: &Host, qemu: Qemu) {
    kill_in_migration(host, qemu, true);
}

fn a_migration_may_end_while_no_backend_runs(host: &Host, qemu: Qemu) {
    kill_in_migration(host, qemu, false);
}

/// The guest has used its RX ring before, so that its buffers have pages which are still to come.
fn kill_in_migration(host: &Host, qemu: Qemu, restart_at_once: bool) {
    host.sh("ip tuntap add tap1 mode tap");
    let [(mut source, _old), (mut target, mut new)] = pair(host, qemu.into());
    let sum = source.sh(&format!("agent echo; {FILL}"));
    let stream = Echo::start(GUEST, 0);
    stream.expect_progress();
    source.migrate_by_postcopy(host, &mut target);
    new.wait_until("the guest runs here", |stats| stats.active_pairs() == 1);
    new.kill();
    if restart_at_once {
        new = Backend::start_on(host, "tap1", "");
        new.expect_log("began under an earlier backend");
        Wire::sender("tap1").unlimited().send_flow(1, 0..500, 1500);
        let stats = new.wait_until("frames have come", |stats| {
            stats.sum("rx/taken") > 0 && stats.sum("blocked_ns") + stats.sum("rx/frames") > 0
        });
        assert_eq!(stats.0["front_end"]["postcopy"], true);
    }
    let errors = |vm: &Vm| vm.console().matches("postcopy_ram_fault_thread").count();
    let errors_before = errors(&target);
    source.finish_migration(&mut target);
    if !restart_at_once {
        new = Backend::start_on(host, "tap1", "");
    }
    new.wait_until("it has ended", |stats| {
        stats.0["front_end"]["postcopy"] == false && stats.active_pairs() == 1
    });
    stream.expect_progress();
    stream.finish();
    assert_eq!(target.sh(CHECK), sum);
    // Those that were on their way to the console, and not tens of thousands.
    assert!(errors(&target) - errors_before < 1000);
    let mut bed = Testbed::new(target, new);
    bed.recount();
    bed.ping(host);
}

fn memory_is_plugged_in_with_several_pairs(host: &Host, qemu: Qemu) {
    let [(mut source, _old), (mut target, new)] =
        pair(host, Config { pairs: 2, cpus: 2, ..qemu.into() });
    source.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    source.migrate_by_postcopy(host, &mut target);
    new.wait_until("the guest runs here", |stats| stats.active_pairs() == 2);
    assert_eq!(target.plug_dimm("late"), "");
    assert_eq!(new.stats().0["front_end"]["postcopy"], true);
    source.finish_migration(&mut target);
    stream.expect_progress();
    stream.finish();
    assert_eq!(new.stats().get("/control/connections"), 1);
}
