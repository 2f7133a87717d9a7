//! `ADDRESSES=dhcp`, with a software guest and the test as its server.

use rig::{Backend, Driver, Guest, Host, wait_until};

use super::frames::{OTHER_MAC, ack, datagram, release, request, with};
use super::{Network, tenant};

once!(
    only_a_servers_ack_gives_an_address_and_to_all_pairs,
    a_lease_ends,
    a_request_shortens_a_lease_although_no_answer_comes,
    a_lease_outlives_a_take_over_and_a_restart,
);

const LEASED: &str = "192.0.2.50";

impl Network {
    /// Returns once the guest has the frame.
    fn serve(&mut self, frame: &[u8]) {
        self.far_end.send(&with(frame.into(), 6, &[2; 6]));
        self.guest.receive();
    }

    fn may_use(&mut self, address: &str) -> bool {
        self.passes(&datagram(address, 100))
    }
}

fn only_a_servers_ack_gives_an_address_and_to_all_pairs(host: &Host) {
    let driver = Driver { pairs: 2, ..Driver::default() };
    let mut network = Network::new(host, "dhcp 192.0.2.2", "--queue-pairs 2", driver);
    assert!(!network.passes(&ack(LEASED, 600)) && !network.may_use(LEASED));
    network.serve(&with(ack(LEASED, 600), 70, &OTHER_MAC));
    assert!(!network.may_use(LEASED));

    network.serve(&ack(LEASED, 600));
    assert_eq!([0, 1].map(|pair| network.passes_on(pair, &datagram(LEASED, 100))), [true; 2]);
    assert_eq!(network.backend.stats().0["filter"]["leases"][0]["address"], LEASED);
    network.serve(&ack("192.0.2.51", 600));
    assert_eq!(
        [LEASED, "192.0.2.51", "192.0.2.2"].map(|it| network.may_use(it)),
        [false, true, true]
    );
}

fn a_lease_ends(host: &Host) {
    let mut network = Network::new(host, "dhcp", "", Driver::default());
    network.serve(&ack(LEASED, 600));
    assert!(network.passes(&release(LEASED)) && !network.may_use(LEASED));

    network.serve(&ack(LEASED, 600));
    network.serve(&with(ack(LEASED, 600), 70, &OTHER_MAC));
    assert!(!network.may_use(LEASED));

    network.serve(&ack(LEASED, 600));
    assert!(network.may_use(LEASED));
    network.serve(&ack(LEASED, 1));
    wait_until("it has run out", || !network.may_use(LEASED));
}

fn a_request_shortens_a_lease_although_no_answer_comes(host: &Host) {
    let mut network = Network::new(host, "dhcp", "", Driver::default());
    network.serve(&ack(LEASED, 6000));
    for seconds in [600, 60_000] {
        assert!(network.passes(&request(LEASED, seconds)) && network.may_use(LEASED));
        assert!(network.backend.stats().get("/filter/leases/0/seconds_left") <= 600);
    }
    assert!(network.passes(&request("192.0.2.51", 600)) && !network.may_use(LEASED));
}

fn a_lease_outlives_a_take_over_and_a_restart(host: &Host) {
    let mut network = Network::new(host, "dhcp", "", Driver::default());
    let options = |addresses| format!("--cpus 0 {}", tenant(host, addresses));
    network.serve(&ack(LEASED, u32::MAX));
    host.sh("rm tap0.sock.card");
    network.backend.upgrade(host, &options("dhcp"));
    assert!(network.may_use(LEASED));

    network.serve(&ack("192.0.2.51", 600));
    network.backend.kill();
    network.backend = Backend::start(host, &options("dhcp"));
    network.guest = Guest::connect(&network.backend);
    network.await_forwarding();
    assert_eq!([LEASED, "192.0.2.51"].map(|it| network.may_use(it)), [false, true]);
    let left = network.backend.stats().get("/filter/leases/0/seconds_left");
    assert!((300..=600).contains(&left));

    network.backend.upgrade(host, &options("192.0.2.2"));
    assert!(!network.may_use("192.0.2.51"));
}
