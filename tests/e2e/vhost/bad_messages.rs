//! A front end that breaks the protocol loses its connection, and the next one is served.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::eventfd::EventFd;
use rig::features::RING_PACKED;
use rig::protocol::{FrontEnd, Request::*, header, state};
use rig::{Backend, Driver, Guest, Host, Memory, TAP, Wire};

use crate::support::common::plug;

on_both_engines!(
    each_violation_is_named_and_costs_the_connection,
    a_front_end_that_stops_in_mid_message_holds_up_nothing,
    a_front_end_that_reads_no_replies_is_dropped,
    a_message_may_come_in_pieces,
    no_request_leaves_the_sandbox,
);

type Violation = (&'static str, fn(&FrontEnd, &Memory));

fn event() -> EventFd {
    EventFd::new().unwrap()
}

fn share(front_end: &FrontEnd, memory: &Memory, regions: &[[u64; 4]], descriptors: usize) {
    let body = [&[regions.len() as u64], regions.as_flattened()].concat();
    front_end.send(SetMemTable, &body, &vec![memory.file.as_fd(); descriptors]);
}

const VIOLATIONS: &[Violation] = &[
    ("unknown request 999", |link, _| link.send_bytes(&header(999, 1, 0), &[]).unwrap()),
    ("not those of a version 1 request", |link, _| link.send_bytes(&header(1, 2, 0), &[]).unwrap()),
    ("has 4097 bytes", |link, _| link.send_bytes(&header(2, 1, 4097), &[]).unwrap()),
    ("SET_FEATURES: its size", |link, _| link.send(SetFeatures, &[], &[])),
    ("SET_FEATURES: its size", |link, _| link.send(SetFeatures, &[0; 512], &[])),
    ("SET_VRING_ENABLE: it has 16 bytes", |link, _| link.send(SetVringEnable, &[0, 0], &[])),
    ("SET_VRING_ENABLE: 2 is not", |link, _| link.send(SetVringEnable, &[state(0, 2)], &[])),
    ("NET_SET_MTU: 67 is not", |link, _| link.send(NetSetMtu, &[67], &[])),
    ("NET_SET_MTU: 65536 is not", |link, _| link.send(NetSetMtu, &[65_536], &[])),
    ("were not offered", |link, _| link.send(SetFeatures, &[RING_PACKED], &[])),
    ("were not offered", |link, _| link.send(SetProtocolFeatures, &[1 << 12], &[])),
    ("GET_CONFIG", |link, _| link.send(GetConfig, &[0, 0], &[])),
    ("no ring 3, since the backend has 1", |link, _| link.send(SetVringNum, &[state(3, 256)], &[])),
    ("number of descriptors", |link, _| link.send(SetBackendReqFd, &[], &[])),
    ("ring size 0", |link, _| link.send(SetVringNum, &[state(0, 0)], &[])),
    ("ring size 100", |link, _| link.send(SetVringNum, &[state(0, 100)], &[])),
    ("ring size 65536", |link, _| link.send(SetVringNum, &[state(0, 65_536)], &[])),
    ("ring base 65536", |link, _| link.send(SetVringBase, &[state(0, 65_536)], &[])),
    ("number of descriptors", |link, _| link.send(SetVringCall, &[0], &[])),
    ("number of descriptors", |link, _| {
        link.send(SetVringCall, &[0], &[event().as_fd(), event().as_fd()])
    }),
    ("number of descriptors", |link, _| link.send(SetOwner, &[], &[event().as_fd()])),
    ("more than 32 descriptors", |link, _| link.send(SetVringCall, &[0], &[event().as_fd(); 33])),
    ("SET_VRING_ENABLE: 2 is not", |link, _| {
        // A byte out of band counts as unread, and an ordinary read would wait for it for ever.
        link.send_bytes(
            &[header(SetVringEnable as u32, 1, 8), vec![0, 0, 0, 0, 2, 0, 0]].concat(),
            &[],
        )
        .unwrap();
        nix::sys::socket::send(link.socket.as_raw_fd(), &[0], nix::sys::socket::MsgFlags::MSG_OOB)
            .unwrap();
    }),
    ("not an eventfd", |link, memory| link.send(SetVringCall, &[0], &[memory.file.as_fd()])),
    ("number of descriptors", |link, memory| share(link, memory, &[[0, 4096, 0, 0]], 2)),
    ("larger than its file", |link, memory| {
        share(link, memory, &[[0, memory.size() + 1, 0, 0]], 1)
    }),
    ("larger than its file", |link, memory| share(link, memory, &[[0, memory.size(), 0, 4096]], 1)),
    ("larger than its file", |link, memory| {
        link.send(SetLogBase, &[memory.size() + 1, 0], &[memory.file.as_fd()])
    }),
    ("overlap", |link, memory| {
        share(link, memory, &[[0, 8192, 0, 0], [4096, 4096, 1 << 20, 0]], 2)
    }),
    ("its contents", |link, memory| share(link, memory, &[[u64::MAX - 4095, 8192, 0, 0]], 1)),
    ("cannot map", |link, _| {
        link.send(AddMemReg, &[0, 0, 4096, 0, 0], &[File::open("/dev/null").unwrap().as_fd()])
    }),
    ("more than 512 memory regions", |link, memory| {
        let add = |index: u64| [0, index << 12, 4096, index << 12, 0];
        (0..512).for_each(|index| link.set(AddMemReg, &add(index), &[memory.file.as_fd()]));
        link.send(AddMemReg, &add(512), &[memory.file.as_fd()]);
    }),
    ("in the middle of a message", |link, _| {
        link.send_bytes(&header(2, 1, 8), &[]).unwrap();
        link.socket.shutdown(std::net::Shutdown::Both).unwrap();
    }),
];

fn each_violation_is_named_and_costs_the_connection(host: &Host) {
    let memory = Memory::new(1 << 20);
    // A backend logs only ten such lines in a row.
    for violations in VIOLATIONS.chunks(10) {
        let backend = Backend::start(host, "");
        backend.expect_asleep();
        let resources = backend.resources();
        for ((words, violate), count) in violations.iter().zip(1..) {
            let mut front_end = FrontEnd::connect(&backend.socket);
            front_end.negotiate(u64::MAX);
            violate(&front_end, &memory);
            front_end.expect_close();
            backend.wait_until(words, |stats| stats.get("/control/protocol_errors") == count);
            // Another thread writes the log.
            let line = rig::wait_for("the violation is logged", || {
                let log = backend.log();
                let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
                let mut closings = lines.filter(|line| line.contains("closed the front end's"));
                closings.nth(usize::try_from(count).unwrap() - 1).map(String::from)
            });
            assert!(line.contains(words), "{line} lacks {words}");
        }
        rig::wait_until("all is released", || backend.resources() == resources);
        Guest::connect(&backend).exchange(&Wire::duplex(TAP), 60);
    }
}

fn a_front_end_that_stops_in_mid_message_holds_up_nothing(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    guest.front_end.send_bytes(&header(SetFeatures as u32, 1, 8), &[]).unwrap();
    guest.exchange(&wire, 60);
    assert_eq!(backend.stats().active_pairs(), 1);
    guest.front_end.expect_close();
    backend.expect_log("it stopped in the middle of a message");
    assert!(backend.cpu_time().as_secs() < 1, "it spun meanwhile");
    Guest::connect(&backend).exchange(&wire, 60);
}

fn a_front_end_that_reads_no_replies_is_dropped(host: &Host) {
    let backend = Backend::start(host, "");
    let front_end = FrontEnd::connect(&backend.socket);
    front_end.send_bytes(&header(GetFeatures as u32, 1, 0).repeat(2000), &[]).unwrap();
    backend.wait_until("it is dropped", |stats| stats.get("/control/protocol_errors") == 1);
    backend.expect_log("it does not read its replies");
}

fn no_request_leaves_the_sandbox(host: &Host) {
    let backend = Backend::start(host, "");
    let (socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
    for (code, size) in (0..50).flat_map(|code| [0, 8, 16, 40].map(|size| (code, size))) {
        for descriptors in [&[][..], &[socket.as_fd()]] {
            let mut front_end = FrontEnd::connect(&backend.socket);
            front_end.negotiate(u64::MAX);
            front_end
                .send_bytes(&[header(code, 1, size), vec![0; size]].concat(), descriptors)
                .unwrap();
        }
    }
    Guest::connect(&backend).exchange(&Wire::duplex(TAP), 60);
}

fn a_message_may_come_in_pieces(host: &Host) {
    let backend = Backend::start(host, "");
    let front_end = FrontEnd::connect(&backend.socket);
    for byte in [header(GetVringBase as u32, 1, 8), vec![1, 0, 0, 0, 0, 0, 0, 0]].concat() {
        front_end.send_bytes(&[byte], &[]).unwrap();
        assert_eq!(backend.stats().get("/control/protocol_errors"), 0);
    }
    assert_eq!(front_end.reply(GetVringBase), 1);
}
