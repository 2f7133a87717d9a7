//! The card that a front end is offered: its features and its configuration.

use std::io::Read;

use rig::features::*;
use rig::protocol::{FrontEnd, Request, header};
use rig::{Backend, Driver, Guest, Host, TAP, TIMEOUT, Vmm, Wire, frame};

use crate::support::common::plug;

once!(
    only_the_listed_offloads_are_offered,
    the_configuration_has_the_address_pairs_and_mtu,
    the_first_message_decides_the_offer,
    libkrun_has_a_plain_card_without_a_mac,
    a_frame_with_two_vlan_tags_fits_the_mtu
);
register!(a_driver_hears_of_the_link, "", "auto", [], a_driver_hears_of_the_link, Crosvm);
with_control_ring!(a_frame_longer_than_the_mtu_that_was_read_is_dropped);

const STATUS_AT: u32 = 6;
const MTU_AT: u32 = 10;

fn offered(host: &Host, options: &str) -> u64 {
    let backend = Backend::start(host, options);
    let mut front_end = FrontEnd::connect(&backend.socket);
    front_end.negotiate(protocol::MQ);
    front_end.get(Request::GetFeatures, &[])
}

fn only_the_listed_offloads_are_offered(host: &Host) {
    let rest = offered(host, "--offloads none");
    assert_eq!(rest & (CSUM | GUEST_CSUM | MAC | IN_ORDER), IN_ORDER);
    for (options, extra) in [
        ("--offloads csum", CSUM | GUEST_CSUM),
        ("--offloads Host_Csum,host-tso", CSUM | HOST_TSO4 | HOST_TSO6),
        ("--offloads csum,guest_tso4,guest_ecn", CSUM | GUEST_CSUM | GUEST_TSO4 | GUEST_ECN),
        ("--offloads NONE --mac 02:00:00:00:00:01", MAC),
    ] {
        assert_eq!(offered(host, options), rest | extra, "{options}");
    }
}

fn the_configuration_has_the_address_pairs_and_mtu(host: &Host) {
    let backend = Backend::start(host, "--mac 52-54-00-AB-cd-01 --queue-pairs 3");
    let mut front_end = FrontEnd::connect(&backend.socket);
    front_end.negotiate(u64::MAX);
    host.sh("ip link set tap0 mtu 9000");
    assert_eq!(front_end.config(0), [0x52, 0x54, 0, 0xab, 0xcd, 1, 1, 0, 3, 0, 0x28, 0x23, 0, 0]);
    assert_eq!(front_end.config(4000), [0; 4]);
    front_end.set_config(4, &[7; 8]);
    assert_eq!(front_end.config(3), [0xab, 7, 7, 1, 0, 3, 0]);
}

fn a_driver_hears_of_the_link(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "", Driver::default());
    let mut requests = guest.requests.take().unwrap();
    requests.set_read_timeout(Some(TIMEOUT)).unwrap();
    for (change, status) in [("down mtu 9000", 0), ("up", 1)] {
        host.sh(&format!("ip link set tap0 {change}"));
        let mut request = [0; 12];
        requests.read_exact(&mut request).unwrap();
        assert_eq!(request[..], header(2, 1, 0));
        assert_eq!(guest.front_end.config(STATUS_AT), [status, 0]);
    }
    assert_eq!(guest.front_end.config(MTU_AT), 1500_u16.to_le_bytes());
    guest.stop();
    assert_eq!(guest.front_end.config(MTU_AT), 9000_u16.to_le_bytes());
    guest.start();
    guest.exchange(&Wire::duplex(TAP), 60);
}

fn a_frame_longer_than_the_mtu_that_was_read_is_dropped(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "", Driver::default());
    assert_eq!(guest.front_end.config(MTU_AT), 1500_u16.to_le_bytes());
    host.sh("ip link set tap0 mtu 9000");
    for dropped in 1..=2 {
        wire.send_flow(1, 0..1, 9014);
        guest.exchange(&wire, 1514);
        assert_eq!(backend.stats().sum("rx/drops/too_big"), dropped);
        backend.upgrade(host, "");
    }
    // The next driver reads the new one.
    guest.stop();
    assert_eq!(guest.front_end.config(MTU_AT), 9000_u16.to_le_bytes());
    guest.load(Driver { tx_len: 9100, ..Driver::default() });
    guest.exchange(&wire, 9014);
}

fn the_first_message_decides_the_offer(host: &Host) {
    let both = protocol::CONFIG | protocol::MEM_SLOTS;
    let (qemu, alioth, others): (Greeting, Greeting, Greeting) = (
        |front_end| _ = front_end.get_asking(Request::GetFeatures, false),
        |front_end| _ = front_end.get_asking(Request::GetFeatures, true),
        |front_end| front_end.send(Request::SetOwner, &[], &[]),
    );
    for (options, greet, expected) in [
        ("", qemu, 0),
        ("", alioth, both),
        ("", others, both),
        ("--memory-regions 9", qemu, protocol::MEM_SLOTS),
        ("--mac 02:00:00:00:00:01", qemu, protocol::CONFIG),
    ] {
        let mut backend = Backend::start(host, options);
        let front_end = FrontEnd::connect(&backend.socket);
        backend.wait_until("it is accepted", |stats| stats.get("/control/connections") == 1);
        backend.upgrade(host, options);
        greet(&front_end);
        front_end.sync();
        backend.upgrade(host, "");
        assert_eq!(front_end.get(Request::GetProtocolFeatures, &[]) & both, expected, "{options}");
    }
}

type Greeting = fn(&FrontEnd);

/// With any feature that needs the configuration, its guest would find the link down.
fn libkrun_has_a_plain_card_without_a_mac(host: &Host) {
    let backend = Backend::start(host, "");
    let front_end = FrontEnd::connect(&backend.socket);
    let mut guest = Guest::as_vmm(Vmm::Libkrun, front_end, Driver::default());
    assert_eq!(guest.driver.features & (STATUS | MQ | MTU | MAC), 0);
    guest.exchange(&Wire::duplex(TAP), 1514);
}

fn a_frame_with_two_vlan_tags_fits_the_mtu(host: &Host) {
    let driver = Driver { features: MODERN | MTU, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "", driver);
    guest.front_end.set(Request::NetSetMtu, &[1500], &[]);
    host.sh("ip link set tap0 mtu 9000");
    let tagged = |len: usize| {
        let mut frame = frame::build(1, 0, len);
        frame.splice(12..12, [0x88, 0xa8, 0, 5, 0x81, 0, 0, 7]);
        frame
    };
    wire.send(&tagged(1515));
    wire.send(&tagged(1514));
    assert_eq!(guest.receive()[..50], tagged(1514)[..50]);
    assert_eq!(backend.stats().sum("rx/drops/too_big"), 1);
}
