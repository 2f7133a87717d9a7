//! What happens to a VM in its life.

use nix::sys::signal::{SIGKILL, SIGTERM};
use qemu_guest::traffic::{self, Echo};
use qemu_guest::{Config, GUEST, Nic, Qemu, Testbed, Vm};
use rig::{Backend, Host, TAP, wait_until};
use serde_json::json;

on_each_qemu!(
    traffic_returns_after_reboots_reloads_and_replugs,
    the_next_qemu_is_served,
    a_stream_survives_a_killed_backend,
    an_upgrade_goes_unnoticed,
    a_snapshot_is_restored_behind_a_new_backend,
);

on_oldest_and_newest_qemu!(only_a_reconnection_undoes_set_link);

fn traffic_returns_after_reboots_reloads_and_replugs(host: &Host, qemu: Qemu) {
    let config = Config { pairs: 2, ..qemu.into() };
    let mut bed = Testbed::start(host, config.clone(), "--queue-pairs 2");
    for orderly in [true, false] {
        bed.ping(host);
        if orderly {
            bed.vm.start("reboot -f")
        } else {
            drop(bed.vm.execute("system_reset", json!({})))
        }
        bed.vm.finish();
    }
    bed.ping(host);
    bed.vm.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up");
    bed.ping(host);

    bed.vm.execute("device_del", json!({ "id": "nic0" }));
    wait_until("the card is gone", || {
        !bed.vm.monitor("info network").contains("model=virtio-net-pci")
    });
    assert_eq!(bed.vm.monitor(&format!("device_add {}", config.card(0))), "");
    bed.vm.sh("nic-up; agent echo");
    bed.recount();
    traffic::echo(GUEST);
}

fn the_next_qemu_is_served(host: &Host, qemu: Qemu) {
    for (options, signals) in [("", &[SIGKILL, SIGTERM][..]), ("--client", &[SIGKILL])] {
        let backend = Backend::start(host, options);
        qemu_guest::address_host(host, TAP);
        let nics = [if options.is_empty() {
            Nic::Connect(&backend.socket)
        } else {
            Nic::Listen(&backend.socket)
        }];
        for signal in signals {
            let mut vm = Vm::boot(host, &qemu.into(), &nics);
            vm.sh("ping -c 1 -W 60 192.0.2.1");
            vm.process.signal(*signal);
            wait_until("the TAP has no carrier", || host.link(TAP, "carrier") == 0);
        }
    }
}

fn a_stream_survives_a_killed_backend(host: &Host, qemu: Qemu) {
    host.sh("ip tuntap add tap0 mode tap");
    let mut bed = Testbed::start(host, qemu, "");
    bed.vm.sh("agent echo");
    let stream = Echo::start(GUEST, 0);
    for _ in 0..3 {
        stream.expect_progress();
        bed.backend.kill();
        bed.backend = Backend::start(host, "");
        bed.backend.wait_until("QEMU is back", |stats| stats.active_pairs() == 1);
        qemu_guest::address_host(host, TAP);
    }
    stream.expect_progress();
    stream.finish();
    bed.recount();
    bed.ping(host);
}

fn an_upgrade_goes_unnoticed(host: &Host, qemu: Qemu) {
    let mut bed = Testbed::start(host, Config { pairs: 2, ..qemu.into() }, "--queue-pairs 2");
    let changes = "cat /sys/class/net/eth0/carrier_changes";
    let before = bed.vm.sh(&format!("ethtool -L eth0 combined 2; agent echo; {changes}"));
    let stream = Echo::start(GUEST, 0);
    for _ in 0..3 {
        stream.expect_progress();
        bed.backend.upgrade(host, "--queue-pairs 2");
    }
    stream.finish();
    assert_eq!((bed.vm.sh(changes), bed.backend.stats().get("/control/connections")), (before, 1));
    bed.vm.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up");
    bed.recount();
    bed.ping(host);
}

fn a_snapshot_is_restored_behind_a_new_backend(host: &Host, qemu: Qemu) {
    let (file, config) = (host.path("snapshot"), Config { cpus: 2, ..qemu.into() });
    {
        let mut bed = Testbed::start(host, config.clone(), "");
        bed.vm.sh("agent echo");
        traffic::echo(GUEST);
        bed.vm.save_to(&file);
        bed.vm.execute("cont", json!({}));
    }
    let backend = Backend::start(host, "");
    qemu_guest::address_host(host, TAP);
    let mut vm =
        Vm::boot(host, &Config { incoming: true, ..config }, &[Nic::Connect(&backend.socket)]);
    vm.load_from(&file);
    traffic::echo(GUEST);
}

/// `net_vhost_user_event` sets the link up whenever QEMU has connected. See `docs/features.md`.
fn only_a_reconnection_undoes_set_link(host: &Host, qemu: Qemu) {
    host.sh("ip tuntap add tap0 mode tap");
    let mut bed = Testbed::start(host, qemu, "");
    let has_carrier = |vm: &mut Vm| vm.sh("cat /sys/class/net/eth0/carrier") == "1";
    bed.vm.execute("set_link", json!({ "name": "nic0", "up": false }));
    wait_until("the link is down", || !has_carrier(&mut bed.vm));
    bed.backend.upgrade(host, "");
    assert!(!has_carrier(&mut bed.vm) && bed.backend.stats().active_pairs() == 0);
    bed.backend.kill();
    bed.backend = Backend::start(host, "");
    wait_until("the link is up", || has_carrier(&mut bed.vm));
    bed.recount();
}
