//! Real VMMs under KVM, whose guests use MSI-X, irqfd and ioeventfd, as those of users do.
//!
//! A boot is slow in the lab, so each test boots once and then runs several of the checks here.

mod qemu;
mod vmms;

use std::cell::Cell;

use qemu_guest::traffic::{self, Echo, Sink};
use qemu_guest::{GUEST, Machine};
use rig::{Backend, Host, TAP, Wire, frame};

use crate::support::common::lossless;

/// A backend on a persistent TAP, and what it takes to start the next one.
struct Port<'h> {
    host: &'h Host,
    backend: Backend,
    options: String,
    /// The frames that this backend has had to drop.
    lost: u64,
    /// The check that has last begun.
    check: Cell<&'static str>,
}

impl<'h> Port<'h> {
    /// A guest in the lab can keep frames waiting for seconds, and the checks count on each.
    fn new(host: &'h Host, pairs: usize) -> Self {
        let multiqueue = if pairs > 1 { "multi_queue" } else { "" };
        host.sh(&format!("ip tuntap add {TAP} mode tap {multiqueue}"));
        let options = lossless(&format!("--mac 52:54:00:00:00:02 --queue-pairs {pairs}"));
        let backend = Backend::start(host, &options);
        qemu_guest::address_host(host, TAP);
        Self { host, backend, options, lost: 0, check: Cell::new("the boot") }
    }

    /// Names the next check, so that a failure shows how far the test has come.
    fn announce(&self, check: &'static str) {
        self.check.set(check);
    }

    fn expect_no_loss(&self) {
        let stats = self.backend.stats();
        let faults = stats.sum("rx/faults") + stats.sum("tx/faults") + stats.sum("tx/drops");
        assert_eq!(
            [stats.losses(), faults, stats.get("/control/protocol_errors")],
            [self.lost, 0, 0],
            "{}",
            stats.0
        );
        let unexpected = |line: &str| line.contains("warn") && !line.contains("IFF_BACKPRESSURE");
        assert!(!self.backend.log().lines().any(unexpected));
    }

    /// After a boot: pings and a checked stream, both ways and with offloads.
    fn traffic_crosses(&self, guest: &mut Machine) {
        self.announce("traffic");
        guest.sh("agent echo; ping -c 1 -W 60 192.0.2.1");
        self.host.sh(&format!("ping -q -c 3 -i 0.02 -w 60 {GUEST}"));
        traffic::echo(GUEST);
        let stats = self.backend.stats();
        for direction in ["rx", "tx"] {
            let sum = |name| stats.sum(&format!("{direction}/{name}"));
            assert!(sum("bytes") / sum("frames") > 1514, "no offloads in {}", stats.0);
        }
        let interrupts = guest.sh("awk '/PCI-MSI.*-(in|out)put.0/ { print $2 }' /proc/interrupts");
        assert!(interrupts.lines().any(|count| count != "0"), "no MSI-X");
        self.expect_no_loss();
    }

    /// Sends a frame of many flows. All must arrive, and on just so many pairs.
    fn flows_spread_over(&self, pairs: usize) {
        self.announce("flows");
        let before = self.backend.wait_until("they are active", |now| now.active_pairs() == pairs);
        let wire = Wire::sender(TAP);
        (1000..1100).for_each(|flow| wire.send(&frame::build(flow, 0, 60)));
        let after = self.backend.wait_until("they are delivered", |now| {
            now.sum("rx/frames") >= before.sum("rx/frames") + 100
        });
        let grown = |pair: &usize| {
            let path = format!("/pairs/{pair}/rx/frames");
            after.get(&path) > before.get(&path)
        };
        let all = 0..after.0["pairs"].as_array().unwrap().len();
        assert_eq!(Vec::from_iter(all.filter(grown)), Vec::from_iter(0..pairs));
        Sink::collect(100);
    }

    /// Runs `event` in the middle of a checked stream.
    fn under_traffic(&mut self, check: &'static str, event: impl FnOnce(&mut Self)) {
        self.announce(check);
        let stream = Echo::start(GUEST, 0);
        stream.expect_progress();
        event(self);
        stream.expect_progress();
        stream.finish();
    }

    /// `set_paused` pauses the VM and resumes it. Datagrams that come meanwhile arrive in order.
    fn a_pause_loses_nothing(&mut self, mut set_paused: impl FnMut(bool)) {
        self.under_traffic("a pause", |port| {
            set_paused(true);
            let delivered = || port.backend.stats().sum("rx/frames");
            let (before, wire) = (delivered(), Wire::sender(TAP));
            (1..=4).for_each(|flow| wire.send_flow(flow, 0..40, 60));
            port.backend.expect_asleep();
            assert_eq!(delivered(), before, "the device has not paused");
            set_paused(false);
        });
        assert_eq!(Sink::collect(160).reordered, 0);
        self.expect_no_loss();
    }

    fn a_take_over_goes_unnoticed(&mut self) {
        let connections = self.backend.stats().get("/control/connections");
        self.under_traffic("a take-over", |port| port.backend.upgrade(port.host, &port.options));
        assert_eq!(self.backend.stats().get("/control/connections"), connections);
        self.expect_no_loss();
    }

    fn the_driver_is_reloaded(&self, guest: &mut Machine) {
        self.announce("a reload of the driver");
        guest.sh("rmmod virtio_net; insmod /modules/virtio_net.ko; nic-up");
        Echo::start(GUEST, 1 << 20).finish();
        self.expect_no_loss();
    }

    /// The frames on their way are lost, and TCP sends them again.
    fn the_vmm_reconnects(&mut self) {
        self.under_traffic("a restart of the backend", |port| {
            port.backend.kill();
            port.backend = Backend::start(port.host, &port.options);
            port.backend.wait_until("the VMM is back", |stats| stats.active_pairs() > 0);
            qemu_guest::address_host(port.host, TAP);
        });
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("It failed in this check: {}", self.check.get());
        }
    }
}
