//! The default: it merges only a backlog, and whatever the host does with that, the same arrives.

use rig::KernelFeature::{Nat, Uso, Vxlan};
use rig::packet::{Checksum, Packet};
use rig::{Backend, Driver, Guest, Host, TAP, frame};

use super::OFF;
use crate::support::common::{lossless, plug};
use crate::support::tools::Tool::Nft;

once!(
    only_a_backlog_is_merged,
    it_keeps_to_the_offloads_that_are_offered,
    a_tunnel_on_the_host_gets_each_datagram[Uso, Vxlan],
    routing_and_nat_give_the_same_frames[Uso, Nat, Nft],
);

const RUN: u16 = 40;

/// Frame `number` of a stream from the guest.
fn packet(tcp: bool, number: u16) -> Packet {
    Packet {
        from_guest: true,
        tcp,
        flow: 1,
        id: number,
        sequence: 1000 * u32::from(number),
        checksum: Checksum::Complete,
        payload: vec![number.to_le_bytes()[0]; 1000],
        ..Packet::default()
    }
}

/// Sends the frames at once, and returns how many writes they took.
fn writes_for(host: &Host, guest: &mut Guest, packets: impl Iterator<Item = Packet>) -> u64 {
    let before = host.link(TAP, "statistics/rx_packets");
    for packet in packets {
        guest.tx[0].push([0; 10], &packet.build().1);
    }
    guest.tx[0].drain();
    host.link(TAP, "statistics/rx_packets") - before
}

fn only_a_backlog_is_merged(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "", Driver::default());
    let mut writes = |frames| writes_for(host, &mut guest, (0..frames).map(|n| packet(true, n)));
    assert_eq!([15, 16, 2].map(&mut writes), [15, 1, 2]);
}

fn it_keeps_to_the_offloads_that_are_offered(host: &Host) {
    let (backend, _, mut guest) = plug(host, "--offloads none", Driver::default());
    assert_eq!(writes_for(host, &mut guest, (0..RUN).map(|n| packet(true, n))), u64::from(RUN));
    assert_eq!(backend.stats().0["modes"]["coalesce"], false);
}

/// Sends a run through the host as `wire_up` leaves it, to a guest on `tap1` that has no offloads.
/// That must get the same frames whether they were merged or not.
fn expect_the_same(host: &Host, wire_up: &str, packet: impl Fn(u16) -> Packet) -> Vec<Vec<u8>> {
    let other = Backend::start_on(host, "tap1", &lossless(OFF));
    let mut receiver = Guest::connect(&other);
    host.sh(wire_up);
    let [single, merged] = [(OFF, RUN.into()), ("", 1)].map(|(options, writes)| {
        let (_backend, _, mut guest) = plug(host, options, Driver::default());
        qemu_guest::address_host(host, TAP);
        assert_eq!(writes_for(host, &mut guest, (0..RUN).map(&packet)), writes);
        Vec::from_iter((0..RUN).map(|_| receiver.rx[0].receive().frame().to_vec()))
    });
    assert!(single == merged, "{:?} and {:?}", single[0], merged[0]);
    merged
}

fn a_tunnel_on_the_host_gets_each_datagram(host: &Host) {
    // RFC 7348, section 5: the flag I, and VNI 7.
    const VXLAN: [u8; 8] = [8, 0, 0, 0, 0, 0, 7, 0];
    let inner = |number| Packet { from_guest: false, ..packet(false, number) }.build().1;
    let tunnel = format!(
        "ip link add br0 up type bridge mcast_snooping 0
         ip link add vx0 up master br0 type vxlan id 7 dstport {} nolearning
         ip link set tap1 master br0",
        frame::PORT
    );
    let outer =
        |number| Packet { payload: [&VXLAN, &*inner(number)].concat(), ..packet(false, number) };
    assert!(expect_the_same(host, &tunnel, outer) == Vec::from_iter((0..RUN).map(inner)));
}

fn routing_and_nat_give_the_same_frames(host: &Host) {
    let router = "echo 1 > /proc/sys/net/ipv4/ip_forward
        ip address add 198.51.100.1/24 dev tap1
        ip neighbour add 198.51.100.2 lladdr 52:54:00:00:00:03 dev tap1
        nft 'add table ip t
             add chain ip t in { type nat hook prerouting priority -100; dnat to 198.51.100.2; }
             add chain ip t out { type nat hook postrouting priority 100; masquerade; }'";
    for tcp in [false, true] {
        let frames = expect_the_same(host, router, |number| packet(tcp, number));
        assert_eq!(frames[0][26..34], [198, 51, 100, 1, 198, 51, 100, 2]);
        host.sh("nft flush ruleset");
    }
}
