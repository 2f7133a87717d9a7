//! The operator's first page, from the package to a guest that reaches the outside, and then the
//! recipes that build on its unit.

use rig::KernelFeature::Backpressure;
use rig::{Host, wait_until};

use super::page::Page;
use super::reader::Reader;
use crate::support::tools::Tool::{Ifupdown, Nft, Package, RealGuest, Sudo, Systemd};
use crate::support::tools::{Kvm, Lab, PACKAGE, fetched};

once!(leads_to_a_monitored_guest[Lab, Kvm, Backpressure, RealGuest, Sudo, Systemd, Ifupdown, Nft, Package]);

const PAGE: &str = "docs/first-vm.md";

/// A host at 203.0.113.1 that has no route to the guest's network, and so answers only through NAT.
fn connect_outside(host: &Host) {
    host.sh("ip netns add outside; ip link add uplink up type veth peer eth0 netns outside
         ip address add 203.0.113.2/24 dev uplink
         ip -n outside address add 203.0.113.1/24 dev eth0; ip -n outside link set eth0 up");
}

/// The package has been built beforehand. apt has no archive, and knows only the packages that the
/// page needs, since reading the host's database would take minutes in an emulated lab.
pub fn provide_package(host: &Host, reader: &mut Reader<'_>) {
    std::fs::copy(fetched(PACKAGE), host.path("package.deb")).unwrap();
    reader.sh(r#"mkdir packaging; echo 'echo package.deb' > packaging/build-deb; chmod +x packaging/*
        fields='Package: ${Package}\nStatus: ${Status}\nVersion: ${Version}\nArchitecture: amd64\n\n'
        dpkg-query -W -f "$fields" libc6 libgcc-s1 qemu-system-x86 ifupdown nftables iputils-ping > status
        for directory in /etc/apt /var/lib/{apt,dpkg}; do sudo mount -t tmpfs none $directory; done
        sudo mkdir /etc/apt/{apt.conf,sources.list}.d /var/lib/dpkg/{info,updates}; sudo cp status /var/lib/dpkg"#);
}

fn leads_to_a_monitored_guest(host: &Host) {
    let mut reader = Reader::with_systemd(host);
    provide_package(host, &mut reader);
    connect_outside(host);
    let steps =
        Page::read(PAGE).anchors.into_iter().filter(|step| step.starts_with(char::is_numeric));
    let output: String = steps.map(|step| reader.follow(&format!("{PAGE}#{step}"))).collect();
    for promised in [
        "3 packets received",
        "tap0: backpressure works\n",
        "active pairs [0, 1]",
        "ring of 64, dropped 0 towards",
    ] {
        assert!(output.contains(promised), "no {promised:?} in: {output}");
    }
    assert!(!output.contains("advice:") && output.contains("waited"), "{output}");

    reader.follow("docs/usage.md#systemd");
    reader.guest().sh("ping -c 1 -W 60 203.0.113.1");
    let metrics = reader.follow("docs/usage.md#monitor-a-fleet");
    let take_overs =
        metrics.lines().find(|line| line.starts_with("vhost_user_tap_take_overs_total"));
    assert!(take_overs.unwrap().ends_with(" 1"), "{metrics}");
    wait_until("the timer has written the metrics", || {
        std::fs::read_to_string("/var/lib/prometheus/node-exporter/vhost-user-tap.prom")
            .is_ok_and(|text| text.contains("vhost_user_tap_connected"))
    });
}
