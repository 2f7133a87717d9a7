//! Live migration between two backends on a bridge.

use qemu_guest::traffic::Echo;
use qemu_guest::{Config, GUEST, Nic, Qemu, Testbed, Vm};
use rig::{Backend, Host, wait_until};

use crate::support::tools::Tool::{FirstRelease, RealGuest};
use crate::take_over::first_release;

on_each_qemu!(a_stream_crosses_a_migration, the_bridge_learns_where_a_silent_guest_went,);

once!(
    a_guest_migrates_here_from_the_first_release[RealGuest, FirstRelease],
);

/// Without KVM, QEMU before 9.0 loses some of the guest's own writes in a migration, unless the
/// size of its memory is no multiple of 256 KiB. See `docs/features.md`.
const MEMORY_KIB: u32 = (Config::MEMORY_MIB << 10) + 8;

/// A running guest on `tap0`, and a QEMU that waits for it on `tap1`.
pub fn pair(host: &Host, config: Config) -> [(Vm, Backend); 2] {
    let options = format!("--queue-pairs {}", config.pairs);
    pair_on(host, config, ["tap0", "tap1"].map(|tap| Backend::start_on(host, tap, &options)))
}

pub fn pair_on(host: &Host, config: Config, backends: [Backend; 2]) -> [(Vm, Backend); 2] {
    host.sh("ip link add bridge0 type bridge mcast_snooping 0; for d in tap0 tap1; do ip link set $d master bridge0; done");
    qemu_guest::address_host(host, "bridge0");
    let mut incoming = [false, true].into_iter();
    backends.map(|backend| {
        let config =
            Config { incoming: incoming.next().unwrap(), memory_kib: MEMORY_KIB, ..config.clone() };
        (Vm::boot(host, &config, &[Nic::Connect(&backend.socket)]), backend)
    })
}

fn a_stream_crosses_a_migration(host: &Host, qemu: Qemu) {
    let [(mut source, mut old), (mut target, new)] = pair(host, qemu.into());
    source.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    stream.expect_progress();
    source.migrate_slowly(host, &mut target);
    old.wait_until("logging is on", |stats| stats.has_feature("LOG_ALL"));
    old.upgrade(host, "");
    stream.expect_progress();
    source.finish_migration(&mut target);
    stream.expect_progress();
    stream.finish();
    assert!(new.stats().sum("rx/bytes") > 1 << 20);

    let mut bed = Testbed::new(target, new);
    bed.recount();
    bed.ping(host);
}

fn a_guest_migrates_here_from_the_first_release(host: &Host) {
    let backends = [first_release(host, ""), Backend::start_on(host, "tap1", "")];
    let [(mut source, _old), (mut target, _new)] = pair_on(host, Qemu::System.into(), backends);
    source.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    source.start_migration(host, &mut target);
    source.finish_migration(&mut target);
    stream.expect_progress();
    stream.finish();
}

fn the_bridge_learns_where_a_silent_guest_went(host: &Host, qemu: Qemu) {
    for (announce, by_backend) in [("on", false), ("off", true)] {
        let config = Config { device: format!(",guest_announce={announce}"), ..qemu.into() };
        let [(mut source, _old), (mut target, new)] = pair(host, config);
        let port =
            || host.sh("bridge fdb show br bridge0 | grep 52:54:00:00:00:02 | cut -d' ' -f3");
        source.sh("arp -s 192.0.2.1 52:54:00:00:00:01; ping -c 1 -W 60 192.0.2.1");
        assert_eq!(port(), "tap0\n");
        source.start_migration(host, &mut target);
        source.finish_migration(&mut target);
        wait_until("the bridge has learnt", || port() == "tap1\n");
        assert_eq!(new.stats().get("/control/announcements") > 0, by_backend);
        host.sh("ip link del bridge0");
    }
}
