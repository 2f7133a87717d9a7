//! The recipe for tenants, through an upgrade of the package and a reboot.

use rig::{Host, wait_until};

use super::first_vm::provide_package;
use super::reader::Reader;
use crate::support::tools::Tool::{Ifupdown, Nft, Package, RealGuest, Sudo, Systemd};
use crate::support::tools::{Kvm, Lab};

once!(a_card_outlives_an_upgrade_and_a_reboot[Lab, Kvm, RealGuest, Sudo, Systemd, Ifupdown, Nft, Package]);

const STATS: &str = "sudo vhost-user-tap stats --socket-path /run/vhost-user-tap/tenant1.sock";
const BRIDGE: &str = "docs/first-vm.md#2-make-a-bridge-with-nat";

/// The guest reaches the host from its own address, and from no other.
fn expect_filter(reader: &mut Reader<'_>) {
    reader.guest().sh("ping -c 1 -W 60 192.168.100.1; ip address add 192.168.100.12/24 dev eth0");
    reader.guest().sh("! ping -c 1 -W 1 -I 192.168.100.12 192.168.100.1");
    reader.guest().sh("ip address del 192.168.100.12/24 dev eth0");
    let counters = reader.follow("docs/tenants.md#see-what-is-refused");
    assert!(
        counters.contains("forged_ipv4 {\n\t\tpackets 1 ")
            || counters.contains("forged_ipv4 {\n\t\tpackets 2 "),
        "{counters}"
    );
}

fn a_card_outlives_an_upgrade_and_a_reboot(host: &Host) {
    let mut reader = Reader::with_systemd(host);
    provide_package(host, &mut reader);
    for step in [
        "docs/first-vm.md#1-install",
        BRIDGE,
        "docs/tenants.md#one-file-for-each-card",
        "docs/tenants.md#start-the-guest",
    ] {
        reader.follow(step);
    }
    expect_filter(&mut reader);

    reader.sh("sudo vhost-user-tap set --socket-path /run/vhost-user-tap/tenant1.sock --rate-to-guest 10mbit");
    reader.sh("sudo dpkg --install package.deb");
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
        reader.sh("sudo systemctl list-units").contains("start-pre")
    });
    reader.follow(BRIDGE);
    reader.follow("docs/tenants.md#start-the-guest");
    expect_filter(&mut reader);
    reader.sh("sudo vhost-user-tap check --tap tenant1 --strict");

    reader.sh("echo nonsense | sudo tee /usr/share/vhost-user-tap/tenant.nft");
    reader.sh("! sudo systemctl restart vhost-user-tap@tenant1");
    assert_eq!(host.link("tenant1", "carrier"), 0);
    reader.follow("docs/tenants.md#change-or-remove-a-card");
    assert!(!host.sh("ip link; nft list ruleset").contains("tenant1"));
}
