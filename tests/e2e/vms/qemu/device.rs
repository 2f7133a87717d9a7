//! The device, as Linux's driver uses it.

use qemu_guest::traffic::{self, Sink};
use qemu_guest::{Config, GUEST, Qemu, Testbed};
use rig::{Backend, Host, TAP, Wire, frame};

on_each_qemu!(
    ping_and_random_bytes_cross_with_offloads,
    a_legacy_driver_without_extras_works,
    streams_are_merged_and_split_for_a_guest_without_offloads[rig::KernelFeature::Uso],
    big_buffers_and_the_largest_mtu_work,
    every_flow_arrives_as_the_guest_changes_its_pairs,
    a_guest_runs_xdp_without_receive_offloads,
);

fn mean_len(backend: &Backend, direction: &str) -> u64 {
    let stats = backend.stats();
    stats.sum(&format!("{direction}/bytes")) / stats.sum(&format!("{direction}/frames"))
}

fn ping_and_random_bytes_cross_with_offloads(host: &Host, qemu: Qemu) {
    let mut bed = Testbed::start(host, qemu, "");
    bed.ping(host);
    bed.vm.sh("agent echo; ping -c 1 192.0.2.1");
    traffic::echo(GUEST);
    assert!(mean_len(&bed.backend, "rx") > 1514 && mean_len(&bed.backend, "tx") > 1514);

    host.sh("echo 0 > /proc/sys/net/ipv6/conf/tap0/disable_ipv6; ip address add 2001:db8::1/64 dev tap0 nodad");
    bed.vm.sh("cd /proc/sys/net/ipv6/conf/eth0; echo 0 > accept_dad; echo 0 > disable_ipv6; ip address add 2001:db8::2/64 dev eth0");
    traffic::echo("2001:db8::2");
    let stats = bed.backend.stats();
    for feature in [
        "VERSION_1",
        "MRG_RXBUF",
        "EVENT_IDX",
        "INDIRECT_DESC",
        "GUEST_TSO6",
        "HOST_TSO6",
        "GUEST_ECN",
    ] {
        assert!(stats.has_feature(feature), "{feature}");
    }
    assert_eq!(stats.sum("rx/drops") + stats.sum("tx/drops"), 0);
    bed.backend.expect_asleep();
}

fn a_legacy_driver_without_extras_works(host: &Host, qemu: Qemu) {
    let off = [
        "mrg_rxbuf",
        "event_idx",
        "indirect_desc",
        "guest_csum",
        "guest_tso4",
        "guest_tso6",
        "guest_ecn",
        "guest_ufo",
    ];
    let device = off.map(|feature| format!(",{feature}=off")).concat() + ",disable-modern=on";
    let mut bed = Testbed::start(host, Config { device, ..qemu.into() }, "");
    bed.vm.sh("agent echo");
    traffic::echo(GUEST);
    let stats = bed.backend.stats();
    assert!(
        !stats.has_feature("VERSION_1")
            && !stats.has_feature("MRG_RXBUF")
            && stats.has_feature("HOST_TSO4")
    );
    assert!(mean_len(&bed.backend, "rx") <= 1514);
}

fn streams_are_merged_and_split_for_a_guest_without_offloads(host: &Host, qemu: Qemu) {
    let options = crate::support::common::lossless("--coalesce on --txqueuelen 1000");
    let mut bed = Testbed::start(host, Config::without_offloads(qemu), &options);
    bed.vm.sh("agent echo");
    for stream in [traffic::echo_datagrams, || traffic::echo(GUEST)] {
        let before = bed.backend.stats();
        stream();
        let after = bed.backend.stats();
        for direction in ["rx", "tx"] {
            let growth = |name| {
                let path = format!("{direction}/{name}");
                after.sum(&path) - before.sum(&path)
            };
            assert!(growth("trips") < growth("frames"), "{}", after.0);
        }
    }
    // A stream would get over frames that a wrong checksum has cost it.
    let errors = "awk '/^Tcp: [0-9]/ { print $16 } /^Udp: [0-9]/ { print $8 }' /proc/self/net/snmp";
    assert_eq!([bed.vm.sh(errors).trim(), host.sh(errors).trim()], ["0\n0"; 2]);
    assert_eq!(bed.backend.stats().losses(), 0);
}

fn big_buffers_and_the_largest_mtu_work(host: &Host, qemu: Qemu) {
    let device = ",mrg_rxbuf=off,host_mtu=65521,rx_queue_size=1024,tx_queue_size=1024".into();
    let mut bed = Testbed::start(host, Config { device, ..qemu.into() }, "");
    bed.backend.expect_log("ip link set tap0 mtu 65521");
    assert_eq!(bed.vm.sh("agent echo; cat /sys/class/net/eth0/mtu"), "65521");
    host.sh(&format!("ip link set tap0 mtu 65521; ping -c 1 -w 60 -M do -s 65493 {GUEST}"));
    traffic::echo(GUEST);
    assert!(bed.backend.stats().sum("rx/direct_frames") > 0);
}

fn every_flow_arrives_as_the_guest_changes_its_pairs(host: &Host, qemu: Qemu) {
    let mut bed = Testbed::start(
        host,
        Config { pairs: 4, ..qemu.into() },
        &crate::support::common::lossless("--queue-pairs 4"),
    );
    bed.vm.sh("agent sink");
    let wire = Wire::sender(TAP);
    for pairs in [1, 4, 2] {
        bed.vm.sh(&format!("ethtool -L eth0 combined {pairs}"));
        let before =
            bed.backend.wait_until("the pairs are active", |stats| stats.active_pairs() == pairs);
        (0..500).for_each(|flow| wire.send(&frame::build(1000 + flow, 0, 60)));
        Sink::collect(500);
        let after = bed.backend.stats();
        let grown = |pair| {
            after.get(&format!("/pairs/{pair}/rx/frames"))
                > before.get(&format!("/pairs/{pair}/rx/frames"))
        };
        assert_eq!(
            (0..4).filter(|pair| grown(*pair)).collect::<Vec<_>>(),
            Vec::from_iter(0..pairs)
        );
    }
}

/// Both recipes of `docs/features.md`: the backend's option, and QEMU's.
fn a_guest_runs_xdp_without_receive_offloads(host: &Host, qemu: Qemu) {
    let mut names = vec!["csum", "tso4", "tso6", "ecn", "ufo"];
    names.extend(["uso4", "uso6"].into_iter().filter(|_| qemu != Qemu::System));
    let switches = names.iter().map(|name| format!(",guest_{name}=off")).collect::<String>();
    let (options, device) = match qemu {
        Qemu::Ten => ("--offloads host_csum,host_tso", String::new()),
        Qemu::System | Qemu::Eleven => ("", switches + ",ctrl_guest_offloads=off"),
    };
    let mut bed = Testbed::start(host, Config { device, ..qemu.into() }, options);
    bed.vm.sh("agent xdp-pass; agent echo");
    traffic::echo(GUEST);
    assert!(mean_len(&bed.backend, "rx") <= 1514 && mean_len(&bed.backend, "tx") > 1514);
    assert_eq!(
        bed.vm.sh("ethtool -S eth0 | awk '/xdp_drops/ { sum += $2 } END { print sum }'"),
        "0"
    );
}
