//! QEMU under KVM.

use qemu_guest::{Config, GUEST, Nic, Qemu, Vm};
use rig::{Backend, Host, TAP};
use serde_json::json;

use super::Port;
use crate::support::tools::Kvm;
use crate::support::tools::Tool::{QemuEleven, RealGuest};

register!(a_guests_life, "::qemu_7", "auto", [RealGuest, Kvm], |host| {
    a_guests_life(host, Qemu::System)
});
register!(a_guests_life, "::qemu_11", "auto", [RealGuest, Kvm, QemuEleven], |host| {
    a_guests_life(host, Qemu::Eleven)
});

fn a_guests_life(host: &Host, qemu: Qemu) {
    let (mut port, config) = (Port::new(host, 2), Config { pairs: 2, ..qemu.into() });
    let mut vm = Vm::boot(host, &config, &[Nic::Connect(&port.backend.socket)]);
    port.traffic_crosses(&mut vm);
    notifications_bypass_qemu(&port, &mut vm);

    vm.sh("agent sink");
    for pairs in [2, 1, 2] {
        vm.sh(&format!("ethtool -L eth0 combined {pairs}"));
        port.flows_spread_over(pairs);
    }
    port.a_pause_loses_nothing(|paused| {
        vm.execute(if paused { "stop" } else { "cont" }, json!({}));
    });
    port.a_take_over_goes_unnoticed();
    port.the_driver_is_reloaded(&mut vm);
    port.the_vmm_reconnects();
    the_guest_migrates(&mut port, &mut vm, config);
}

/// Without irqfd QEMU's main loop would read the call descriptor for each interrupt, and without
/// ioeventfd each kick would leave KVM for QEMU.
fn notifications_bypass_qemu(port: &Port<'_>, vm: &mut Vm) {
    const PINGS: u64 = 100;
    port.announce("irqfd and ioeventfd");
    let exits = |vm: &mut Vm| {
        let names = json!([{ "provider": "kvm", "names": ["mmio_exits"] }]);
        let exits = vm.execute("query-stats", json!({ "target": "vcpu", "providers": names }));
        exits[0]["stats"][0]["value"].as_u64().unwrap()
    };
    let counts = |vm: &Vm| {
        let stats = port.backend.stats();
        [stats.sum("rx/interrupts"), vm.process.main_thread_reads(), stats.sum("tx/kicks")]
    };
    // QEMU's other work comes in bursts, and only adds to its counts. So one quiet round is proof.
    rig::wait_until("a round of pings bypasses QEMU", || {
        // The monitor reads too, so its commands stay outside the other counts.
        let (exits_before, before) = (exits(vm), counts(vm));
        port.host.sh(&format!("ping -q -A -c {PINGS} -w 80 {GUEST}"));
        let (after, exits) = (counts(vm), exits(vm) - exits_before);
        let [interrupts, reads, kicks] = std::array::from_fn(|at| after[at] - before[at]);
        let bypassed = reads < interrupts / 2 && exits < kicks / 2;
        if !bypassed {
            eprintln!("{reads} reads for {interrupts} interrupts, {exits} exits for {kicks} kicks");
        }
        bypassed
    });
}

fn the_guest_migrates(port: &mut Port<'_>, source: &mut Vm, config: Config) {
    let host = port.host;
    let backend = Backend::start_on(host, "tap1", &port.options);
    host.sh(&format!(
        "ip address flush {TAP}; ip link add bridge0 type bridge mcast_snooping 0
         for port in {TAP} tap1; do ip link set $port master bridge0; done"
    ));
    qemu_guest::address_host(host, "bridge0");
    let nics = [Nic::Connect(&backend.socket)];
    let mut target = Vm::boot(host, &Config { incoming: true, ..config }, &nics);
    port.under_traffic("a migration", |port| {
        source.migrate_slowly(host, &mut target);
        let before = port.backend.wait_until("logging is on", |stats| stats.has_feature("LOG_ALL"));
        port.backend.wait_until("frames are logged", |stats| {
            stats.sum("rx/bytes") > before.sum("rx/bytes") + (1 << 20)
        });
        source.finish_migration(&mut target);
    });
    assert!(backend.stats().sum("rx/bytes") > 1 << 19);
    target.sh("ping -c 1 -W 60 192.0.2.1");
}
