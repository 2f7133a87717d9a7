//! The card that a front end is offered: its features and its configuration.

use std::io::Read;

use rig::features::*;
use rig::protocol::{FrontEnd, Request, header};
use rig::{Backend, Driver, Host, TAP, TIMEOUT, Wire};

use crate::support::common::plug;

once!(only_the_listed_offloads_are_offered, the_configuration_has_the_address_pairs_and_mtu);
register!(a_driver_hears_of_the_link, "", "auto", [], a_driver_hears_of_the_link, Crosvm);
with_control_ring!(a_frame_longer_than_the_mtu_that_was_read_is_dropped);

const STATUS_AT: u32 = 6;
const MTU_AT: u32 = 10;

fn offered(host: &Host, options: &str) -> u64 {
    let backend = Backend::start(host, options);
    FrontEnd::connect(&backend.socket).get(Request::GetFeatures, &[])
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
