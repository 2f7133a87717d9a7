//! A post-copy migration to the backend, in which pages come only when it faults on them.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::{SIGKILL, SIGTERM, Signal};
use rig::KernelFeature::Backpressure;
use rig::features::*;
use rig::frame::{self, Checker};
use rig::protocol::{FrontEnd, Request};
use rig::{Backend, Driver, Guest, Host, Memory, Postcopy, TAP, Wire, holds_within, sys};

use super::multiqueue::flows;
use crate::cli::check::check;
use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, lossless, plug, plug_with_mtu};

on_both_engines!(each_frame_waits_for_its_pages);

once!(
    a_missing_page_holds_only_its_ring[Backpressure],
    a_take_over_is_refused_until_the_end,
    a_failed_migration_leaves_nothing_behind,
    each_further_pair_of_qemu_gets_its_replies_once,
    the_next_backend_waits_for_the_pages,
    a_migration_may_end_while_the_card_is_stopped,
    the_next_backend_learns_of_a_migration_from_its_listen,
    what_a_dead_front_end_leaves_holds_up_no_other,
    it_is_not_offered_where_a_restart_would_be_unsafe,
    each_further_pair_of_qemu_gets_the_reply_to_a_table,
    it_needs_no_privilege,
    it_is_not_offered_without_userfaultfd,
    a_step_out_of_turn_costs_the_connection,
);

/// Large frames go straight into the guest, and small ones through a batch.
fn each_frame_waits_for_its_pages(host: &Host) {
    for (len, by, iommu) in [
        (60, Request::AddMemReg, 0),
        (20_000, Request::SetMemTable, 0),
        (20_000, Request::AddMemReg, ACCESS_PLATFORM),
    ] {
        let features = MODERN | iommu;
        let driver = Driver { features, rx_layout: vec![4096], tx_len: len, ..Driver::default() };
        let (backend, wire, mut guest) =
            plug_with_mtu(host, "--rx-limit off --memory-regions 16", driver, Some(20_000));
        guest.exchange(&wire, 60);
        guest.stop();
        (0..40).for_each(|number| guest.tx[0].send(&frame::build(2, number, len)));
        Wire::sender(TAP).unlimited().send_flow(3, 0..40, len);
        let all = guest.rx[0].queue.table..guest.tx[0].buffer_pages().end;
        let mut migration = Postcopy::advise(&guest, &[all]);
        migration.listen(&guest, guest.rx[0].buffer_pages().start + 3 * Memory::PAGE, by);
        migration.serve_until(|| {
            let stats = backend.stats();
            ["rx/frames", "tx/frames"].map(|path| stats.sum(path)) == [41; 2]
        });
        migration.end(&guest);

        guest.rx[0].expect(&mut Checker::default(), 40);
        wire.expect(40);
        guest.exchange(&wire, len);
        let stats = backend.stats();
        assert!(
            stats.get("/control/page_faults") > 40 && stats.0["front_end"]["postcopy"] == false
        );
        assert_eq!([stats.losses(), stats.sum("tx/drops")], [0, 0]);
    }
}

/// Starts a migration in which the first pair's RX buffers are missing, and returns its first fault.
pub fn block_rx(guest: &Guest, send: impl FnOnce()) -> (Postcopy, u64) {
    guest.stop();
    let mut migration = Postcopy::advise(guest, &[guest.rx[0].buffer_pages()]);
    migration.listen(guest, 1 << 30, Request::SetMemTable);
    send();
    let page = migration.next_fault();
    (migration, page)
}

/// The wait is longer than that for an IOTLB miss, and than that for a worker's answer.
fn a_missing_page_holds_only_its_ring(host: &Host) {
    let driver = Driver { pairs: 2, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2 --stall-timeout 1min", driver);
    let (flows, sender) = (flows(&wire, &mut guest), Wire::sender(TAP).unlimited());
    let (mut migration, page) = block_rx(&guest, || sender.send_flow(flows[0], 0..200, 60));
    let mut number = 0;
    let is_harmed = || {
        guest.send_part(Request::SetVringCall, 0);
        sender.send_flow(flows[1], number..number + 1, 60);
        assert_eq!(frame::number(guest.rx[1].receive().frame()), number);
        guest.tx[0].send(&frame::build(2000, number, 60));
        assert_eq!(frame::number(&wire.receive()), number);
        number += 1;
        let stats = backend.stats();
        stats.losses() > 0 || stats.is_slow() || stats.0["front_end"]["postcopy"] == false
    };
    assert!(!holds_within(Duration::from_secs(11), is_harmed));
    backend.expect_asleep();

    migration.supply(page);
    migration.end(&guest);
    guest.rx[0].expect(&mut Checker::default(), 200);
    assert_eq!(backend.stats().sum("rx/stalls"), 0);
}

fn a_take_over_is_refused_until_the_end(host: &Host) {
    let (mut backend, wire, mut guest) = plug(host, "", Driver::default());
    let (migration, _) = block_rx(&guest, || wire.send_flow(1, 0..10, 60));
    let refused = |backend: &Backend| {
        let output = backend.successor(host, "").output().unwrap();
        let reason = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && reason.contains("migrating here with post-copy"),
            "{reason}"
        );
    };
    refused(&backend);
    migration.end(&guest);
    backend.upgrade(host, &lossless(""));
    guest.rx[0].expect(&mut Checker::default(), 10);

    // This one has ended without post-copy, of which QEMU says nothing.
    Postcopy::advise(&guest, &[]);
    backend.upgrade(host, "");
    guest.exchange(&wire, 60);
    drop(guest);
    let front_end = FrontEnd::connect(&backend.socket);
    front_end.get(Request::PostcopyAdvise, &[]);
    refused(&backend);
}

/// The front end keeps its userfaultfd, so nothing but the backend can end the pager's wait.
fn a_failed_migration_leaves_nothing_behind(host: &Host) {
    let mut backend = Backend::start(host, "");
    let (wire, idle) = (Wire::duplex(TAP), backend.resources());
    let mut failed = Vec::new();
    for _ in 0..3 {
        let guest = Guest::connect(&backend);
        failed.push(block_rx(&guest, || wire.send_flow(1, 0..10, 60)).0);
        drop(guest);
        rig::wait_until("it has let go of all", || backend.resources() == idle);
    }
    assert_eq!(backend.stats().sum("rx/drops/disconnected"), 30);

    let guest = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    failed.push(block_rx(&guest, || wire.send_flow(1, 0..10, 60)).0);
    backend.signal(SIGTERM);
    assert_eq!(backend.wait().code(), Some(0));
    assert!(failed.iter().all(Postcopy::missing_pages_are_untouched));
}

/// The guest has rings only for the first of four pairs. QEMU 7.2 would send the region again for
/// each, and later ones only await the reply.
fn each_further_pair_of_qemu_gets_its_replies_once(host: &Host) {
    let (_backend, wire, mut guest) =
        plug(host, "--queue-pairs 4 --memory-regions 16", Driver::default());
    guest.stop();
    let mut migration = (0..4).map(|_| Postcopy::advise(&guest, &[])).last().unwrap();
    migration.listen(&guest, 1 << 30, Request::AddMemReg);
    let (front_end, low) = (&guest.front_end, [0, 0, 1 << 30, Memory::FRONT_END_BASE, 0]);
    for repeats in [false, true, false] {
        front_end.send(Request::SetFeatures, &[MODERN], &[]);
        if repeats {
            front_end.send(Request::AddMemReg, &low, &[guest.memory.file.as_fd()]);
        }
        let starts = [(); 2].map(|()| front_end.reply_body(Request::AddMemReg)[8..16].to_vec());
        assert_eq!(starts, [0_u64, 1 << 30].map(u64::to_ne_bytes));
    }
    front_end.send(Request::SetFeatures, &[MODERN], &[]);
    front_end.sync();
    migration.end(&guest);
    guest.exchange(&wire, 60);
}

/// As for regions, and again after each change of the memory.
fn each_further_pair_of_qemu_gets_the_reply_to_a_table(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--queue-pairs 3", Driver::default());
    guest.stop();
    let mut migration = (0..3).map(|_| Postcopy::advise(&guest, &[])).last().unwrap();
    migration.listen(&guest, 1 << 30, Request::SetMemTable);
    let front_end = &guest.front_end;
    for _ in 0..2 {
        front_end.send(Request::SetFeatures, &[MODERN], &[]);
        assert_eq!(front_end.reply(Request::SetMemTable), 2);
    }
    let table = [1, 0, guest.memory.size(), Memory::FRONT_END_BASE, 0];
    front_end.send(Request::SetMemTable, &table, &[guest.memory.file.as_fd()]);
    assert_eq!([(); 3].map(|()| front_end.reply(Request::SetMemTable)), [1; 3]);
    front_end.send(Request::SetMemTable, &[0], &[]);
    migration.end(&guest);
    guest.exchange(&wire, 60);
}

/// Ends `backend` by `signal`, and starts another.
fn restart(host: &Host, backend: &mut Backend, signal: Signal) {
    backend.signal(signal);
    backend.wait();
    *backend = Backend::start(host, "");
}

/// The frames that are sent now must wait for their pages, and arrive when those have come.
fn expect_wait_for_pages(backend: &Backend, guest: &mut Guest, mut migration: Postcopy) {
    Wire::sender(TAP).send_flow(1, 0..10, 60);
    let stats = backend.wait_until("they are read", |stats| stats.sum("rx/taken") == 10);
    assert!(stats.0["front_end"]["postcopy"] == true && stats.sum("rx/frames") == 0);
    assert!(migration.missing_pages_are_untouched());
    migration.bring_all();
    guest.rx[0].expect(&mut Checker::default(), 10);
    assert_eq!(guest.front_end.get(Request::PostcopyEnd, &[]), 0);
    assert_eq!(backend.stats().0["front_end"]["postcopy"], false);
}

fn a_migration_may_end_while_the_card_is_stopped(host: &Host) {
    let mut backend = Backend::start(host, "");
    let mut guest = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    let (mut migration, _) = block_rx(&guest, || Wire::sender(TAP).send_flow(2, 0..1, 60));
    restart(host, &mut backend, SIGKILL);
    let front_end = FrontEnd::connect(&backend.socket);
    migration.bring_all();
    assert_eq!(front_end.get(Request::PostcopyEnd, &[]), 0);
    guest.reconnect(front_end);
    assert_eq!(backend.stats().0["front_end"]["postcopy"], false);
}

fn the_next_backend_waits_for_the_pages(host: &Host) {
    let mut backend = Backend::start(host, "");
    let mut guest = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    let (migration, _) = block_rx(&guest, || Wire::sender(TAP).send_flow(2, 0..1, 60));
    for signal in [SIGKILL, SIGTERM, SIGKILL] {
        restart(host, &mut backend, signal);
        guest.reconnect(FrontEnd::connect(&backend.socket));
    }
    expect_wait_for_pages(&backend, &mut guest, migration);

    restart(host, &mut backend, SIGKILL);
    guest.reconnect(FrontEnd::connect(&backend.socket));
    assert_eq!(backend.stats().0["front_end"]["postcopy"], false);
    drop(backend);
    assert_eq!(host.sh("find . -name '*.postcopy'"), "");
}

/// The restart comes while the migration still copies, and the guest has not run here.
fn the_next_backend_learns_of_a_migration_from_its_listen(host: &Host) {
    let mut backend = Backend::start(host, "");
    let mut guest = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    guest.stop();
    let migration = Postcopy::advise(&guest, &[guest.rx[0].buffer_pages()]);
    restart(host, &mut backend, SIGKILL);
    let front_end = FrontEnd::connect(&backend.socket);
    front_end.send(Request::PostcopyListen, &[], &[]);
    guest.reconnect(front_end);
    expect_wait_for_pages(&backend, &mut guest, migration);
}

/// The other has the same process id, and its buffers have no pages yet.
fn what_a_dead_front_end_leaves_holds_up_no_other(host: &Host) {
    let mut backend = Backend::start(host, "");
    let mut guest = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    let (migration, _) = block_rx(&guest, || Wire::sender(TAP).send_flow(2, 0..1, 60));
    restart(host, &mut backend, SIGKILL);
    let mut other = Guest::over(FrontEnd::connect(&backend.socket), Driver::default());
    other.exchange(&Wire::duplex(TAP), 60);
    assert_eq!(backend.stats().0["front_end"]["postcopy"], false);
    drop(other);

    // The first was not dead after all.
    guest.reconnect(FrontEnd::connect(&backend.socket));
    assert!(backend.stats().0["front_end"]["postcopy"] == true);
    assert!(migration.missing_pages_are_untouched());
}

fn it_is_not_offered_where_a_restart_would_be_unsafe(host: &Host) {
    host.sh("mkfifo tap0.sock.postcopy");
    let backend = Backend::start(host, "");
    backend.expect_log("post-copy migration is not offered");
    let offered = FrontEnd::connect(&backend.socket).get(Request::GetProtocolFeatures, &[]);
    assert_eq!(offered & protocol::PAGEFAULT, 0);
    drop(backend);

    host.sh("rm tap0.sock.postcopy; echo notes > tap0.sock.postcopy");
    let args = "--tap tap0 --socket-path tap0.sock";
    refuses(host, &mut Backend::command(), args, 1, &["tap0.sock.postcopy", "some other file"]);
    assert_eq!(host.sh("cat tap0.sock.postcopy"), "notes\n");
}

fn it_needs_no_privilege(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap user 65534; ip link set tap0 up");
    let backend = Backend::start_as(as_nobody(host), host, TAP, "");
    let mut guest = Guest::connect(&backend);
    let (migration, _) = block_rx(&guest, || Wire::sender(TAP).send_flow(1, 0..10, 60));
    migration.end(&guest);
    guest.rx[0].expect(&mut Checker::default(), 10);
}

fn it_is_not_offered_without_userfaultfd(host: &Host) {
    let restricted = || {
        let mut command = Backend::command();
        sys::forbid(&mut command, libc::SYS_userfaultfd);
        command
    };
    let backend = Backend::start_as(restricted(), host, TAP, "");
    backend
        .expect_log("post-copy migration is not offered; fix: allow the system call userfaultfd");
    assert!(check(restricted(), TAP).1.iter().any(|(id, _)| id == "no_userfaultfd"));
    let mut guest = Guest::connect(&backend);
    assert_eq!(guest.front_end.get(Request::GetProtocolFeatures, &[]) & protocol::PAGEFAULT, 0);
    guest.exchange(&Wire::duplex(TAP), 60);
}

fn a_step_out_of_turn_costs_the_connection(host: &Host) {
    let backend = Backend::start(host, "");
    let front_end = FrontEnd::connect(&backend.socket);
    front_end.send(Request::PostcopyListen, &[], &[]);
    front_end.send(Request::PostcopyAdvise, &[], &[]);
    front_end.expect_close();
    backend.expect_log("POSTCOPY_ADVISE: it comes out of turn");
}
