//! The recipes of the README and of `docs/usage.md` that need no systemd.

use qemu_guest::GUEST;
use rig::KernelFeature::{Backpressure, FqCodel};
use rig::protocol::FrontEnd;
use rig::{Driver, Guest, Host, TAP, Wire};

use super::reader::{Reader, USER};
use crate::support::tools::Tool::{RealGuest, Sudo};

once!(
    the_readme_attaches_a_vm[Sudo, RealGuest],
    a_bridge_with_qemu_and_an_upgrade[Sudo, RealGuest],
    multiqueue[Sudo, RealGuest],
    no_root[Sudo, Backpressure, FqCodel],
    no_root_with_several_pairs[Sudo, Backpressure, FqCodel],
    descriptors_from_a_manager[Sudo],
    limit_a_tenant[Sudo],
);

const STATS: &str = "vhost-user-tap stats --socket-path /run/vm0.sock";

fn ping(host: &Host) {
    host.sh(&format!("ping -q -c 3 -i 0.02 -w 60 {GUEST}"));
}

/// A software guest on `socket` exchanges frames with the host's `device`.
fn exchange(socket: impl AsRef<std::path::Path>, device: &str) {
    let mut guest = Guest::over(FrontEnd::connect(socket.as_ref()), Driver::default());
    rig::wait_until("there is a carrier", || {
        std::fs::read_to_string(format!("/sys/class/net/{device}/operstate")).unwrap() == "up\n"
    });
    guest.exchange(&Wire::duplex(device), 1000);
}

fn the_readme_attaches_a_vm(host: &Host) {
    let mut reader = Reader::new(host);
    reader.follow("README.md#attach-your-vm");
    ping(host);
    let cards = reader.sh("vhost-user-tap stats");
    assert!(cards.contains(" running "), "{cards}");
    assert_eq!(reader.sh("ps -o user= -C qemu-system-x86_64,qemu-system-x86").trim(), USER);
}

fn a_bridge_with_qemu_and_an_upgrade(host: &Host) {
    let mut reader = Reader::new(host);
    host.sh("ip link add br0 up type bridge; ip address add 192.0.2.1/24 dev br0");
    for section in ["a-bridge", "qemu"] {
        reader.follow(&format!("docs/usage.md#{section}"));
    }
    ping(host);
    reader.follow("docs/usage.md#upgrade-in-place");
    ping(host);
    assert!(reader.sh(&format!("{STATS} --json")).contains(r#""take_overs": 1"#));
}

fn multiqueue(host: &Host) {
    let mut reader = Reader::new(host);
    reader.follow("docs/usage.md#multiqueue");
    host.sh("ip address add 192.0.2.1/24 dev tap0");
    ping(host);
    assert!(reader.sh(STATS).contains("active pairs [0, 1, 2, 3]"));
}

fn without_root(host: &Host, section: &str) {
    let mut reader = Reader::new(host);
    let log = reader.follow(&format!("docs/usage.md#{section}"));
    assert!(log.contains("backpressure is on") && !log.contains("fix:"), "{log}");
    exchange(host.path("vm0.sock"), TAP);
}

fn no_root(host: &Host) {
    without_root(host, "no-root");
}

fn no_root_with_several_pairs(host: &Host) {
    without_root(host, "no-root-with-several-pairs");
}

fn descriptors_from_a_manager(host: &Host) {
    let mut reader = Reader::new(host);
    drop(crate::daemon::attach::macvtap(host));
    // Other namespaces have macvtaps with the same index, so the node goes into a /dev of its own.
    reader.sh(&format!(
        "mkdir dev; sudo mount -t tmpfs none dev; sudo chown {USER} macvtap
         sudo cp -a /dev/null dev; sudo cp -a macvtap dev/tap$(cat /sys/class/net/macvtap0/ifindex)
         sudo mount --bind dev /dev"
    ));
    reader.follow("docs/usage.md#file-descriptors-from-a-manager");
    let mut guest = Guest::over(FrontEnd::connect(&host.path("vm0.sock")), Driver::default());
    Wire::sender("peer").send_flow(1, 0..10, 1000);
    guest.rx[0].expect(&mut rig::frame::Checker::default(), 10);
}

fn limit_a_tenant(host: &Host) {
    let mut reader = Reader::new(host);
    reader.follow("docs/usage.md#limit-a-tenant");
    exchange("/run/vm0.sock", TAP);
    let stats = reader.sh(STATS);
    assert!(stats.contains("1gbit:") && !stats.contains("from the guest\n"), "{stats}");
}
