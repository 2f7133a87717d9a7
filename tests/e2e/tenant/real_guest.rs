//! Linux behind the filter: it gets its addresses in the usual ways, and can use no others.

use std::process::Command;

use qemu_guest::{Config, GUEST, Nic, Qemu, Vm, traffic};
use rig::KernelFeature::Ipv6;
use rig::{Backend, Host, Process, bridge, wait_until};

use super::{refused, tenant};
use crate::support::tools::Tool::{Dnsmasq, RealGuest};

once!(dhcp_slaac_and_announcements_work_and_forgeries_do_not[Ipv6, Dnsmasq, RealGuest]);

const SLAAC: &str = "2001:db8::5054:ff:fe00:2";

fn dhcp_slaac_and_announcements_work_and_forgeries_do_not(host: &Host) {
    bridge(host, &[]);
    host.sh("echo 0 > /proc/sys/net/ipv6/conf/br0/disable_ipv6; echo 0 > /proc/sys/net/ipv6/conf/br0/accept_dad
         ip address add 192.0.2.1/24 dev br0; ip address add 2001:db8::1/64 dev br0 nodad
         ip address add 2001:db8::7/64 dev br0 nodad");
    let options = format!("--coalesce on {}", tenant(host, &format!("dhcp {SLAAC} 2001:db8::7")));
    let mut backend = Backend::start(host, &options);
    let mut vm =
        Vm::boot(host, &Config::without_offloads(Qemu::System), &[Nic::Connect(&backend.socket)]);
    let mut dnsmasq = Command::new("dnsmasq");
    dnsmasq.args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--port=0",
        "--leasefile-ro",
        "--no-ping",
    ]);
    dnsmasq
        .args([format!("--dhcp-range={GUEST},{GUEST}"), "--dhcp-range=2001:db8::,ra-only".into()]);
    let server = Process::spawn(&mut dnsmasq, host.path("dnsmasq.log"));
    server.expect_log("router advertisement");

    assert!(
        vm.sh("ip address flush eth0; udhcpc -q -n -t 20").contains(&format!("lease of {GUEST}"))
    );
    vm.sh("nic-up; agent echo; echo 0 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
    wait_until("the guest has its address", || {
        vm.sh("ip -6 address").contains(&format!("{SLAAC}/64 scope global dynamic"))
    });
    wait_until("it has found no duplicate", || !vm.sh("ip -6 address").contains("tentative"));
    [GUEST, SLAAC].into_iter().for_each(traffic::echo);
    assert!(backend.stats().sum("tx/trips") < backend.stats().sum("tx/frames"));
    vm.sh("ip address add 2001:db8::7/64 dev eth0");
    wait_until("it finds a duplicate", || vm.sh("ip -6 address").contains("dadfailed"));

    // What follows a migration: QEMU has the guest announce itself.
    host.sh("bridge fdb del 52:54:00:00:00:02 dev tap0 master");
    vm.monitor("announce_self");
    wait_until("the bridge knows it again", || host.sh("bridge fdb").contains("52:54:00:00:00:02"));
    assert_eq!(refused(&backend.stats()), []);

    backend.upgrade(host, &options);
    vm.sh("ping -c 1 -W 60 192.0.2.1");
    backend.kill();
    backend = Backend::start(host, &options);
    host.sh(&format!("ping -c 1 -w 60 {GUEST}"));

    vm.sh("ip address add 192.0.2.3/24 dev eth0; ! ping -c 1 -W 1 -I 192.0.2.3 192.0.2.1");
    vm.sh("ip link set eth0 address 52:54:00:00:00:03 || true; ! arping -c 1 -w 1 -I eth0 -s 192.0.2.3 192.0.2.1");
    let reasons = Vec::from_iter(refused(&backend.stats()).into_iter().map(|(reason, _)| reason));
    assert!(
        reasons.iter().filter(|reason| reason.starts_with("forged_")).count() > 1,
        "{reasons:?}"
    );
}
