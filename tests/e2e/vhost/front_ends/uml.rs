//! User-mode Linux, which passes all that the backend offers to Linux's own driver.

use qemu_guest::{GUEST, Machine, traffic};
use rig::{Backend, Host, TAP};

use crate::support::tools::Tool::{RealGuest, Uml};

on_both_engines!(
    traffic_crosses_and_returns_after_a_driver_reload[RealGuest, Uml],
    the_card_returns_after_a_restart_of_the_backend[RealGuest, Uml],
);

once!(the_guest_sees_the_configuration_and_gives_commands[RealGuest, Uml]);

fn start(host: &Host, options: &str) -> Backend {
    let backend = Backend::start(host, &format!("--mac 52:54:00:00:00:02 {options}"));
    qemu_guest::address_host(host, TAP);
    backend
}

fn traffic_crosses_and_returns_after_a_driver_reload(host: &Host) {
    let backend = start(host, "--queue-pairs 2");
    let mut uml = Machine::uml(host, &backend.socket);
    uml.sh("agent echo");
    for _ in 0..3 {
        traffic::echo(GUEST);
        uml.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up; ping -c 1 192.0.2.1");
    }
    let stats = backend.stats();
    assert!(stats.sum("rx/bytes") / stats.sum("rx/frames") > 1514, "no offloads in {}", stats.0);
    assert_eq!(stats.sum("rx/faults") + stats.sum("tx/faults") + stats.sum("tx/drops"), 0);
}

/// It does not reconnect by itself, and removes a card whose backend has gone.
fn the_card_returns_after_a_restart_of_the_backend(host: &Host) {
    let driver = "cd /sys/bus/platform/drivers/virtio-uml; echo virtio-uml.0";
    let backend = start(host, "");
    let mut uml = Machine::uml(host, &backend.socket);
    uml.sh(&format!("agent echo; ping -c 1 192.0.2.1; {driver} > unbind"));
    drop(backend);
    let mut backend = start(host, "");
    uml.sh(&format!("{driver} > bind; nic-up"));
    traffic::echo(GUEST);
    backend.kill();
    uml.sh("while [ -e /sys/class/net/eth0 ]; do sleep 0.1; done");
}

fn the_guest_sees_the_configuration_and_gives_commands(host: &Host) {
    // With coalescing the TAP keeps its offloads, whatever the guest asks for.
    let backend = start(host, "--queue-pairs 3 --coalesce off");
    host.sh("ip link set tap0 mtu 3000");
    let mut uml = Machine::uml(host, &backend.socket);
    assert_eq!(uml.sh("cd /sys/class/net/eth0; cat address mtu"), "52:54:00:00:00:02\n3000");
    for (change, carrier) in [("down", 0), ("up", 1)] {
        host.sh(&format!("ip link set tap0 {change}"));
        uml.sh(&format!("until grep {carrier} /sys/class/net/eth0/carrier; do sleep 0.1; done"));
    }
    for pairs in [3, 1] {
        uml.sh(&format!("ethtool -L eth0 combined {pairs}"));
        assert_eq!(backend.stats().active_pairs(), pairs);
    }
    for switch in ["off", "on"] {
        uml.sh(&format!("ethtool -K eth0 rx-gro-hw {switch}"));
        assert!(
            host.sh("ethtool -k tap0").contains(&format!("tcp-segmentation-offload: {switch}"))
        );
    }
}
