//! The recipe for tenants, through an upgrade from the last release's package and a reboot.

use rig::{Host, wait_until};

use super::first_vm::provide_package;
use super::reader::Reader;
use crate::support::tools::Tool::{Ifupdown, LastRelease, Nft, Package, RealGuest, Sudo, Systemd};
use crate::support::tools::{Kvm, LAST_PACKAGE, Lab, PACKAGE, fetched};

once!(a_card_outlives_an_upgrade_and_a_reboot[Lab, Kvm, RealGuest, Sudo, Systemd, Ifupdown, Nft, Package, LastRelease]);

const STATS: &str = "sudo vhost-user-tap stats --socket-path /run/vhost-user-tap/tenant1.sock";
const BRIDGE: &str = "docs/first-vm.md#2-make-a-bridge-with-nat";

/// The guest reaches the host from its own address, and from no other.
fn expect_filter(reader: &mut Reader<'_>) {
    reader.guest().sh("ping -c 1 -W 60 192.168.100.1; ip address add 192.168.100.12/24 dev eth0");
    reader.guest().sh("! ping -c 1 -W 1 -I 192.168.100.12 192.168.100.1");
    reader.guest().sh("ip address del 192.168.100.12/24 dev eth0");
    let output = reader.follow("docs/tenants.md#see-what-is-refused");
    assert!(output.contains("refused    192.168.100.12") && output.contains("forged_"), "{output}");
}

fn a_card_outlives_an_upgrade_and_a_reboot(host: &Host) {
    let mut reader = Reader::with_systemd(host);
    provide_package(host, &mut reader);
    std::fs::copy(fetched(LAST_PACKAGE), host.path("package.deb")).unwrap();
    for step in [
        "docs/first-vm.md#1-install",
        BRIDGE,
        "docs/tenants.md#one-file-for-each-card",
        "docs/tenants.md#start-the-guest",
    ] {
        reader.follow(step);
    }
    reader.guest().sh("ip address add 192.168.100.13/24 dev eth0");
    reader.guest().sh("ping -i 0.1 -I 192.168.100.13 192.168.100.1 > /tmp/forged 2>&1 &");
    let pings = || host.sh("awk '/^Icmp: [0-9]/ { print $10 }' /proc/net/snmp");
    let before = pings();

    reader.sh("sudo vhost-user-tap set --socket-path /run/vhost-user-tap/tenant1.sock --rate-to-guest 10mbit");
    std::fs::copy(fetched(PACKAGE), host.path("package.deb")).unwrap();
    reader.sh("sudo dpkg --install package.deb");
    assert!(!host.sh("nft list tables").contains("tenant1"));
    wait_until("the backend refuses them", || {
        reader.sh(STATS).contains("refused    192.168.100.13")
    });
    assert_eq!(pings(), before);
    reader.guest().sh("killall ping; ip address del 192.168.100.13/24 dev eth0");
    let stats = reader.sh(&format!("{STATS} --json"));
    assert!(
        stats.contains(r#""take_overs": 1"#)
            && stats.contains("\"10mbit:")
            && stats.contains("100mbit:10ms,20kseg"),
        "{stats}"
    );
    expect_filter(&mut reader);

    // The bridge comes late.
    reader.reboot(
        "ip link delete tenant1; ip link delete br0; nft flush ruleset; rm -r /run/network",
    );
    wait_until("the unit waits for it", || {
        reader.sh("sudo systemctl list-units").contains("activating")
    });
    reader.follow(BRIDGE);
    reader.follow("docs/tenants.md#start-the-guest");
    expect_filter(&mut reader);
    reader.sh("sudo systemctl reload vhost-user-tap@tenant1; sudo vhost-user-tap check --tap tenant1 --strict");

    reader.sh("sudo rm /etc/vhost-user-tap/tenant1.conf");
    reader.sh("! sudo systemctl restart vhost-user-tap@tenant1");
    assert_eq!(host.link("tenant1", "carrier"), 0);
    reader.follow("docs/tenants.md#change-or-remove-a-card");
    assert!(!host.sh("ip link; ls /run/vhost-user-tap").contains("tenant1"));
}
