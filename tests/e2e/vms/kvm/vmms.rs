//! The VMMs that share no code with QEMU.

use qemu_guest::Machine;
use qemu_guest::OwnBuild::{CloudHypervisor, Crosvm};
use rig::Host;

use super::Port;
use crate::support::tools::Kvm;
use crate::support::tools::Tool::{Alioth, RealGuest};

once!(
    alioth[RealGuest, Kvm, Alioth],
    cloud_hypervisor[RealGuest, Kvm, CloudHypervisor],
    crosvm[RealGuest, Kvm, Crosvm],
);

/// A VMM that passes on the control ring.
fn the_backend_follows_ethtool(port: &Port<'_>, guest: &mut Machine) {
    guest.sh("agent sink");
    for pairs in [1, 2] {
        guest.sh(&format!("ethtool -L eth0 combined {pairs}"));
        port.flows_spread_over(pairs);
    }
}

fn alioth(host: &Host) {
    let mut port = Port::new(host, 2);
    let mut guest = Machine::alioth(host, &port.backend.socket);
    port.traffic_crosses(&mut guest);
    the_backend_follows_ethtool(&port, &mut guest);
    port.a_take_over_goes_unnoticed();
    port.the_driver_is_reloaded(&mut guest);
}

fn cloud_hypervisor(host: &Host) {
    let mut port = Port::new(host, 2);
    let (mut guest, remote) = Machine::cloud_hypervisor(host, &port.backend.socket, 2);
    port.traffic_crosses(&mut guest);

    // It enables every pair, whatever the guest's CPUs and choices, and Linux takes frames on all.
    assert_eq!(guest.sh("agent sink; nproc"), "1");
    port.flows_spread_over(2);
    for pairs in [2, 1] {
        guest.sh(&format!("ethtool -L eth0 combined {pairs}"));
        port.flows_spread_over(2);
    }
    port.a_pause_loses_nothing(|paused| remote.set_paused(host, paused));
    port.a_take_over_goes_unnoticed();
    port.the_driver_is_reloaded(&mut guest);
    port.the_vmm_reconnects();

    port.announce("a reboot");
    guest.sh("reboot -f");
    // It disconnects for that, and the TAP has no carrier meanwhile.
    port.lost = port.backend.stats().losses();
    port.traffic_crosses(&mut guest);
}

/// It ends with its guest's reboot, and with its backend.
fn crosvm(host: &Host) {
    let mut port = Port::new(host, 2);
    let (mut guest, remote) = Machine::crosvm(host, &port.backend.socket);
    port.traffic_crosses(&mut guest);
    the_backend_follows_ethtool(&port, &mut guest);
    port.a_pause_loses_nothing(|paused| remote.set_paused(host, paused));
    port.a_take_over_goes_unnoticed();
    port.the_driver_is_reloaded(&mut guest);

    port.backend.kill();
    guest.process.wait();
}
