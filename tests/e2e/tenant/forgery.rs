//! What a software guest can and cannot get past its filter.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rig::KernelFeature::{Backpressure, Uso};
use rig::features::*;
use rig::frame::GUEST_MAC;
use rig::lab::scaled;
use rig::packet::Packet;
use rig::protocol::Request;
use rig::{Backend, Behaviour, Driver, Guest, Host, Neighbours, TAP, Wire};

use super::frames::*;
use super::{ADDRESSES, Network, card, refused, tenant};
use crate::cli::check::check;
use crate::daemon::attach::macvtap;
use crate::support::common::run;

on_both_engines!(
    own_frames_pass_and_each_forged_one_is_counted,
    a_guest_that_rewrites_its_frames_forges_none,
);

once!(
    a_checksum_cannot_rewrite_what_the_filter_has_read,
    merged_frames_are_filtered[Uso],
    a_macvtap_is_filtered,
    nothing_on_the_host_lifts_the_filter,
    with_any_address_only_the_macs_are_enforced,
    check_names_the_address_of_a_guest_that_is_cut_off,
    a_tenant_holds_no_sender[Backpressure],
);

/// Runs `test` on each way that a frame can take to the TAP.
fn on_each_path(host: &Host, test: impl Fn(&mut Network)) {
    let driver = Driver { tx_len: 4000, ..Driver::default() };
    for (options, driver) in [
        ("", driver.clone()),
        ("--coalesce on", driver.clone()),
        ("--rate-from-guest 10mseg", Driver { tx_cuts: vec![5, 12, 20, 41], ..driver.clone() }),
        ("", Driver { features: MODERN & !(VERSION_1 | MRG_RXBUF), ..driver }),
    ] {
        test(&mut Network::new(host, ADDRESSES, options, driver));
        host.sh("for device in tap0 br0 port; do ip link delete $device; done");
    }
}

fn own_frames_pass_and_each_forged_one_is_counted(host: &Host) {
    on_each_path(host, |network| {
        for frame in allowed() {
            assert!(
                network.passes(&frame),
                "{:?}: {frame:02x?}",
                refused(&network.backend.stats())
            );
        }
        for mac in [OTHER_MAC, GUEST_MAC] {
            let mac = u64::from_le_bytes([&mac[..], &[0; 2]].concat().try_into().unwrap());
            network.guest.front_end.set(Request::SendRarp, &[mac], &[]);
        }
        assert_eq!(network.far_end.receive()[6..14], [&GUEST_MAC[..], &[0x80, 0x35]].concat());
        for (reason, frame) in forged() {
            let count =
                |network: &Network| network.backend.stats().sum(&format!("tx/drops/{reason}"));
            let before = count(network);
            assert!(!network.passes(&frame), "{frame:02x?}");
            assert_eq!(count(network), before + 1, "{reason}: {frame:02x?}");
        }
    });
}

/// Another thread keeps changing the source address in each buffer. A run of the frames can be merged.
fn a_guest_that_rewrites_its_frames_forges_none(host: &Host) {
    const LAST_OF_SOURCE: usize = 29;
    on_each_path(host, |Network { guest, backend, far_end }| {
        host.sh("for device in tap0 port far; do ip link set $device mtu 4000; done");
        let (done, memory, tx) = (AtomicBool::new(false), guest.memory.clone(), &mut guest.tx[0]);
        let frames = [100, 3000].map(|len| {
            Packet { from_guest: true, payload: vec![0; len], ..Packet::default() }.build()
        });
        let mut places = Vec::new();
        for _ in 0..256 {
            places.push(tx.next_frame_address() + LAST_OF_SOURCE as u64);
            tx.send(&frames[0].1);
            tx.drain();
            far_end.receive();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in [2, 3].into_iter().cycle().take_while(|_| !done.load(Relaxed)) {
                    places.iter().for_each(|place| memory.write(*place, &[byte]));
                }
            });
            for round in 0..scaled(300) {
                let (header, frame) = &frames[usize::from(round % 8 == 0)];
                (0..64).for_each(|_| tx.push(*header, frame));
                tx.drain();
            }
            done.store(true, Relaxed);
        });
        let (mut frame, mut passed) = ([0; 4000], 0);
        while far_end.try_receive(&mut frame).is_some() {
            assert_eq!(frame[LAST_OF_SOURCE], 2);
            passed += 1;
        }
        assert!(passed > 0 && backend.stats().sum("tx/drops/forged_ipv4") > 0);
    });
}

fn a_checksum_cannot_rewrite_what_the_filter_has_read(host: &Host) {
    let mut network = Network::new(host, ADDRESSES, "", Driver::default());
    let datagram = ip("192.0.2.2", UDP, &[&udp(9, 9, GUEST_MAC)[..], &[0; 50]].concat());
    let (ping, tunnel) = (ip(LINK_LOCAL, ICMPV6, &[128; 60]), ip("192.0.2.2", 47, &[0; 60]));
    let (request, arp) = (release("192.0.2.2"), arp(2, GUEST_MAC, "192.0.2.2"));
    for (frame, start, offset, passes) in [
        (&datagram, 34, 6, true),
        (&datagram, 84, 6, true),
        (&tunnel, 58, 16, true),
        (&request, 34, 6, true),
        (&datagram, 34, 0, false),
        (&datagram, 64, 6, false),
        (&ping, 54, 0, false),
        (&tunnel, 20, 6, false),
        (&request, 200, 84, false),
        (&arp, 20, 10, false),
    ] {
        let before = network.backend.stats().sum("tx/drops/offload");
        network.guest.tx[0].push([1, 0, 0, 0, 0, 0, start, 0, offset, 0], frame);
        network.guest.tx[0].drain();
        let dropped = network.backend.stats().sum("tx/drops/offload") - before;
        assert_eq!(dropped, u64::from(!passes), "at {start} + {offset}");
        assert!(!passes || network.far_end.receive() == *frame);
    }
}

fn merged_frames_are_filtered(host: &Host) {
    let mut network = Network::new(host, "192.0.2.9", "--coalesce on", Driver::default());
    let run = Packet { from_guest: true, payload: vec![0; 100], ..Packet::default() };
    for packet in [&run, &Packet { vlans: 1, ..run.clone() }] {
        let (header, frame) = packet.build();
        (0..20).for_each(|_| network.guest.tx[0].push(header, &frame));
        network.guest.tx[0].drain();
    }
    let stats = network.backend.stats();
    assert_eq!(refused(&stats), [("forged_ipv4".into(), 20), ("other_protocol".into(), 20)]);
    assert_eq!(stats.sum("tx/trips"), 0);
}

fn a_macvtap_is_filtered(host: &Host) {
    let option = card(host, "MAC=52:54:00:00:00:02\nADDRESSES=192.0.2.2");
    let backend = Backend::start_on_queues(host, [&macvtap(host)], &option);
    let mut network =
        Network { guest: Guest::connect(&backend), backend, far_end: Wire::duplex("peer") };
    let sources = ["192.0.2.2", "192.0.2.3"];
    assert_eq!(sources.map(|source| network.passes(&datagram(source, 100))), [true, false]);
}

/// The frames never reach the TAP, so no shaper there can let them pass either.
fn nothing_on_the_host_lifts_the_filter(host: &Host) {
    let mut network = Network::new(host, ADDRESSES, "", Driver::default());
    host.sh("ip link set tap0 alias mine; tc qdisc add dev tap0 ingress");
    network.backend.upgrade(host, &format!("--cpus 0 {}", tenant(host, ADDRESSES)));
    host.sh("ip link set tap0 down; ip link set tap0 name other; ip link set other up");
    network.await_forwarding();
    let before = host.link("other", "statistics/rx_packets");
    (0..10).for_each(|_| network.guest.tx[0].send(&datagram("192.0.2.3", 100)));
    network.guest.tx[0].push([1, 0, 0, 0, 0, 0, 54, 0, 0, 0], &ip(LINK_LOCAL, ICMPV6, &[128; 60]));
    network.guest.tx[0].drain();
    assert_eq!(host.link("other", "statistics/rx_packets"), before);
    assert!(network.passes(&datagram("192.0.2.2", 100)));
}

fn with_any_address_only_the_macs_are_enforced(host: &Host) {
    super::lan(host);
    let option = card(host, "BRIDGE=br0\nMAC=52:54:00:00:00:02, 00:00:5e:00:01:07\nADDRESSES=any");
    let mut network =
        Network::around(Backend::start(host, &format!("--cpus 0 {option}")), Driver::default());
    let frame = tagged(datagram("203.0.113.1", 100), &[0x81, 0, 0, 7]);
    let sources = [GUEST_MAC, [0, 0, 0x5e, 0, 1, 7], OTHER_MAC];
    assert_eq!(
        sources.map(|mac| network.passes(&with(frame.clone(), 6, &mac))),
        [true, true, false]
    );
}

fn check_names_the_address_of_a_guest_that_is_cut_off(host: &Host) {
    let mut network =
        Network::new(host, ADDRESSES, "--rate-from-guest 1gbit,20kseg", Driver::default());
    let fix =
        || check(Backend::command(), TAP).1.into_iter().find(|(id, _)| id == "address_refused");
    assert_eq!(fix(), None);
    assert!(!network.passes(&arp(1, GUEST_MAC, "192.0.2.9")));
    assert!(fix().unwrap().1.contains("add 192.0.2.9 to the card's file"));
    let (code, output) = run(&mut Backend::command(), "check --strict --tap tap0");
    assert!(code == 1 && output.contains("cut off as 192.0.2.9"), "{output}");

    let stats = |format| {
        run(
            &mut Backend::command(),
            &format!("stats {format} --socket-path {}", network.backend.socket.display()),
        )
        .1
    };
    assert!(stats("").contains("refused    192.0.2.9") && stats("").contains("forged_arp"));
    for sample in [
        r#"direction="tx",reason="forged_arp"} 1"#,
        r#"vhost_user_tap_filtered{tap="tap0"} 1"#,
        r#"rate_limit_per_second{tap="tap0",direction="tx",unit="bit",limit="0"} 1000000000"#,
        r#"rate_limit_burst_seconds{tap="tap0",direction="tx",unit="seg",limit="1"} 0.01"#,
    ] {
        assert!(stats("--prometheus").contains(sample), "{sample}");
    }
    network.backend.upgrade(host, &tenant(host, "192.0.2.9"));
    assert_eq!(fix(), None);
}

/// It takes 500 of the 1,000 datagrams a second, and so is never late.
fn a_tenant_holds_no_sender(host: &Host) {
    let option = card(host, "MAC=52:54:00:00:00:02\nADDRESSES=10.0.0.0/16");
    let mut neighbours = Neighbours::start(host, &format!("--qdisc pfifo {option}"));
    let pace = Behaviour::Crawls(std::time::Duration::from_millis(2));
    assert_eq!(neighbours.run(pace, 2000), 2000);
}
