//! What a card's file does to the host, at a start and at a reload.

use rig::KernelFeature::{Backpressure, VlanFiltering};
use rig::frame::Checker;
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

use super::frames::datagram;
use super::{ADDRESSES, Network, card, lan, refused, tenant};
use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, lossless};

once!(
    a_wrong_file_is_refused_and_changes_nothing,
    a_file_with_only_options_gives_a_plain_tap,
    a_reload_applies_the_file_and_the_counters_go_on,
    a_reload_loses_no_frame,
    only_its_file_lifts_a_filter,
    a_card_takes_the_mtu_of_its_bridge,
    a_port_gets_its_vlan_and_its_isolation[VlanFiltering],
    thousands_of_addresses_work,
    no_other_user_can_add_a_queue,
    the_first_start_alone_sets_the_ring_and_qdisc[Backpressure],
);

const START: &str = "--socket-path s --tap tap0";
const RELOAD: &str = "--take-over --socket-path tap0.sock --tap tap0";
const OPEN: &str = "BRIDGE=br0\nADDRESSES=any\n";

fn a_wrong_file_is_refused_and_changes_nothing(host: &Host) {
    lan(host);
    let cases = [
        (
            "BRIDGE=br0\nMACADDR=x".into(),
            2,
            "card.conf:2: there is no key MACADDR; the nearest is MAC",
        ),
        (format!("{OPEN}OPTIONS=--batch 0"), 2, "card.conf:3: OPTIONS: invalid value '0'"),
        (format!("{OPEN}OPTIONS=--tap other"), 2, "card.conf:3: OPTIONS"),
        (format!("{OPEN}MTU=1400\nVLAN=7"), 1, "br0 does not filter VLANs"),
        ("BRIDGE=port\nADDRESSES=any".into(), 1, "port is not a bridge"),
        ("#".repeat(2 << 20), 2, "over 1 MiB"),
    ];
    let refuse_all = |start: &str| {
        for (text, code, words) in &cases {
            refuses(
                host,
                &mut Backend::command(),
                &format!("{start} {}", card(host, text)),
                *code,
                &[words],
            );
        }
        refuses(
            host,
            &mut Backend::command(),
            &format!("{start} --card none"),
            2,
            &["none: No such"],
        );
    };
    refuse_all(START);
    rig::wait_until("no TAP is left", || !host.sh("ip link").contains(TAP));

    let backend = Backend::start(host, &format!("--cpus 0 {}", tenant(host, ADDRESSES)));
    let mut network = Network::around(backend, Driver::default());
    refuse_all(RELOAD);
    assert!(
        host.link(TAP, "mtu") == 1500 && network.backend.stats().get("/control/take_overs") == 0
    );
    assert_eq!(
        ["192.0.2.2", "192.0.2.3"].map(|it| network.passes(&datagram(it, 100))),
        [true, false]
    );
}

fn a_file_with_only_options_gives_a_plain_tap(host: &Host) {
    let option = card(host, "\u{feff}OPTIONS = --batch 7\r\nRUST_LOG=debug\r\n");
    let backend = Backend::start(host, &option);
    drop(Guest::connect(&backend));
    backend.expect_log("debug: front end");
    assert_eq!(backend.stats().get("/modes/batch"), 7);
    drop(backend);
    drop(Backend::start(host, "--card /nowhere --card-optional"));
    rig::wait_until("no TAP is left", || !host.sh("ip link").contains(TAP));
    assert_eq!(host.sh("ls"), "card.conf\ntap0.log\n");
}

fn a_reload_applies_the_file_and_the_counters_go_on(host: &Host) {
    let mut network = Network::new(host, ADDRESSES, "--rate-to-guest 1gbit", Driver::default());
    let [old, new] = ["192.0.2.2", "192.0.2.9"].map(|source| datagram(source, 100));
    for (addresses, passing, count) in [
        (ADDRESSES, [true, false], 1),
        ("192.0.2.9", [false, true], 2),
        ("2001:db8::2", [false; 2], 4),
        ("any", [true; 2], 4),
    ] {
        network.backend.upgrade(host, &format!("--cpus 0 {}", tenant(host, addresses)));
        assert_eq!([&old, &new].map(|frame| network.passes(frame)), passing);
        assert_eq!(refused(&network.backend.stats()), [("forged_ipv4".into(), count)]);
    }
    assert!(network.backend.stats().0["modes"]["rate_to_guest"].is_null());

    // A bridge that no file has named is the operator's.
    host.sh("ip link add br1 up type bridge");
    for (script, text, bridge) in [
        ("true", "BRIDGE=br1\nADDRESSES=any", Some("br1")),
        ("true", "ADDRESSES=any", None),
        ("ip link set tap0 master br0", "", Some("br0")),
    ] {
        host.sh(script);
        network.backend.upgrade(host, &card(host, text));
        assert_eq!(network.backend.stats().0["tap"]["link"]["bridge"].as_str(), bridge);
    }
    let capable = |status: &String| !status.contains("CapPrm:\t0000000000000000");
    assert!(!network.backend.threads("status").iter().any(capable));
}

fn a_reload_loses_no_frame(host: &Host) {
    let options = lossless("--txqueuelen 30000");
    let mut network = Network::new(host, ADDRESSES, &options, Driver::default());
    let (wire, mut checker) = (Wire::sender("br0").unlimited(), Checker::default());
    for (round, line) in (0..).zip(["ISOLATED=yes", "MTU=1400", "", "ISOLATED=no"]) {
        wire.send_flow(1, 1000 * round..1000 * (round + 1), 60);
        (0..200).for_each(|_| network.guest.tx[0].send(&datagram("192.0.2.2", 100)));
        let text = format!(
            "BRIDGE=br0\nMAC=52:54:00:00:00:02\nADDRESSES=192.0.2.2 10.0.0.{round}\n{line}"
        );
        network.backend.upgrade(host, &format!("{options} {}", card(host, &text)));
        network.guest.rx[0].expect(&mut checker, 1000);
    }
    network.guest.tx[0].drain();
    assert_eq!(network.backend.stats().sum("tx/frames"), 800);
}

fn only_its_file_lifts_a_filter(host: &Host) {
    let network = Network::new(host, ADDRESSES, "", Driver::default());
    let refuse_all = |start: &str| {
        for option in ["", "--card none --card-optional", &card(host, "OPTIONS=--batch 4")] {
            let mut command = Backend::command();
            refuses(
                host,
                &mut command,
                &format!("{start} {option}"),
                1,
                &["has had a tenant's filter"],
            );
        }
    };
    refuse_all(RELOAD);
    drop(network);
    refuse_all("--socket-path tap0.sock --tap tap0");
    drop(Backend::start(host, &card(host, OPEN)));
    drop(Backend::start(host, ""));
}

fn a_card_takes_the_mtu_of_its_bridge(host: &Host) {
    lan(host);
    host.sh("ip link set port mtu 9000");
    let mtus = || [TAP, "br0"].map(|device| host.link(device, "mtu"));
    let mut backend = Backend::start(host, &card(host, OPEN));
    assert_eq!(mtus(), [9000; 2]);
    backend.upgrade(host, &card(host, &format!("{OPEN}MTU=1400")));
    assert_eq!(mtus(), [1400; 2]);
    drop(backend);
    let mut backend = Backend::start(host, &card(host, OPEN));
    assert_eq!(mtus(), [9000; 2]);

    // The bridge grows while the card has an MTU of its own.
    backend.upgrade(host, &card(host, &format!("{OPEN}MTU=9500")));
    host.sh("ip link set port mtu 9500");
    backend.upgrade(host, &card(host, OPEN));
    assert_eq!(mtus(), [9500; 2]);
}

fn a_port_gets_its_vlan_and_its_isolation(host: &Host) {
    host.sh("ip link add br0 up type bridge vlan_filtering 1");
    let port = || {
        let vlans = host.sh("bridge vlan show dev tap0 | tail -n +2");
        (
            Vec::from_iter(vlans.split_whitespace().skip(1)).join(" "),
            host.link(TAP, "brport/isolated"),
        )
    };
    let mut backend = Backend::start(host, &card(host, &format!("{OPEN}VLAN=7\nISOLATED=yes")));
    assert_eq!(port(), ("7 PVID Egress Untagged".into(), 1));
    for (lines, vlan, isolated) in
        [("VLAN=2\nISOLATED=Yes", 2, 1), ("VLAN=4094", 4094, 0), ("", 1, 0)]
    {
        backend.upgrade(host, &card(host, &format!("{OPEN}{lines}")));
        assert_eq!(port(), (format!("{vlan} PVID Egress Untagged"), isolated));
    }
    host.sh("bridge vlan add dev tap0 vid 9; bridge link set dev tap0 isolated on");
    backend.upgrade(host, &card(host, OPEN));
    assert_eq!(port(), ("1 PVID Egress Untagged 9".into(), 1));
}

fn thousands_of_addresses_work(host: &Host) {
    let addresses = Vec::from_iter((0..3000).map(|number| format!("2001:db8::{:x}", 2 * number)));
    let mut network = Network::new(host, &addresses.join(" "), "", Driver::default());
    let sources = ["2001:db8::1002", "2001:db8::1003"];
    let frame = |source| super::frames::ip(source, 17, &super::frames::udp(9, 9, [0; 6]));
    assert_eq!(sources.map(|source| network.passes(&frame(source))), [true, false]);
}

fn no_other_user_can_add_a_queue(host: &Host) {
    lan(host);
    drop(Backend::start(host, &card(host, OPEN)));
    refuses(host, &mut as_nobody(host), START, 1, &["no permission"]);
    let _backend = Backend::start_on(host, "tap1", "--queue-pairs 2");
    assert_eq!(host.link("tap1", "owner"), 0);
}

fn the_first_start_alone_sets_the_ring_and_qdisc(host: &Host) {
    lan(host);
    let backend = Backend::start(host, &format!("--queue-pairs 3 {}", card(host, OPEN)));
    assert!(host.link(TAP, "tx_queue_len") == 64 && !backend.log().contains("fix:"));
    assert!(host.sh("cat /sys/class/net/br0/brif/tap0/../address").starts_with("fe:"));
    drop(backend);
    host.sh("tc qdisc replace dev tap0 root handle 7: htb");
    drop(Backend::start(host, &format!("--queue-pairs 3 {}", card(host, OPEN))));
    assert_eq!(host.qdisc(TAP).kind, "htb");
    let backend = Backend::start_on(host, "tap1", &tenant(host, ADDRESSES));
    assert!(!backend.log().contains("fix:"));
}
