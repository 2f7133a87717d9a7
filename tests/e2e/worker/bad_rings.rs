//! A guest that writes nonsense to its rings loses a frame or a queue, and nothing else.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rig::features::{INDIRECT_DESC, MODERN};
use rig::protocol::{Request, state};
use rig::{Backend, Descriptor, Driver, Guest, Host, Memory, Queue, Wire, frame, wait_until};

use crate::support::common::plug;

on_both_engines!(
    a_bad_tx_chain_costs_one_frame,
    a_bad_rx_chain_costs_its_queue_until_a_reset,
    a_bad_index_or_head_costs_its_queue,
    a_ring_outside_memory_costs_its_queue,
    the_limits_are_exact,
    descriptors_that_change_while_in_use_do_no_harm,
);

const NEXT: u16 = Descriptor::NEXT;
const INDIRECT: u16 = Descriptor::INDIRECT;

/// Two pairs, of which the first is left to the test.
fn bare(host: &Host) -> (Backend, Wire, Guest) {
    let (backend, wire, guest) =
        plug(host, "--queue-pairs 2", Driver { pairs: 2, prefilled: false, ..Driver::default() });
    backend.distrust_guests();
    (backend, wire, guest)
}

/// Chains that start at descriptor 0, each with the words that the log must have for it.
fn bad_chains(queue: &Queue, write: u16) -> Vec<(&'static str, Vec<Descriptor>)> {
    let (memory, end) = (&queue.memory, queue.memory.size());
    let (buffer, table) = (memory.allocate(4096), memory.allocate(4096));
    let at = |address, len, flags, next| Descriptor { address, len, flags: flags | write, next };
    at(table, 16, INDIRECT, 0).store(memory, table, 0);
    at(buffer, 0, NEXT, 0).store(memory, table, 1);
    vec![
        ("loops", vec![at(buffer, 100, NEXT, 1), at(buffer, 100, NEXT, 0)]),
        ("leads out of its table", vec![at(buffer, 100, NEXT, queue.size)]),
        ("outside shared memory", vec![at(end, 100, 0, 0)]),
        ("outside shared memory", vec![at(end - 99, 100, 0, 0)]),
        ("outside shared memory", vec![at(u64::MAX - 10, 100, 0, 0)]),
        ("over 4 GiB", vec![at(1 << 32, u32::MAX, NEXT, 1), at(buffer, 100, 0, 0)]),
        (
            "wrong direction",
            vec![
                at(buffer, 100, NEXT, 1),
                Descriptor { flags: write ^ Descriptor::WRITE, ..at(buffer, 100, 0, 0) },
            ],
        ),
        ("overlaps the ring", vec![at(queue.used - 50, 100, 0, 0)]),
        ("overlaps the ring", vec![at(queue.table, 100, 0, 0)]),
        ("nested", vec![at(table, 16, INDIRECT, 0)]),
        ("malformed indirect table", vec![at(table, 17, INDIRECT, 0)]),
        ("malformed indirect table", vec![at(table, 0, INDIRECT, 0)]),
        ("malformed indirect table", vec![at(end, 16, INDIRECT, 0)]),
        ("loops", vec![at(table + 16, 16 * 65_535, INDIRECT, 0)]),
        (
            if write == 0 { "runt" } else { "cannot hold a virtio-net header" },
            vec![at(buffer, 0, 0, 0)],
        ),
    ]
}

fn offer(queue: &mut Queue, chain: &[Descriptor]) {
    for (descriptor, index) in chain.iter().zip(0..) {
        descriptor.store(&queue.memory, queue.table, index);
    }
    queue.offer(0);
    queue.publish();
}

/// Runs `case` for each bad chain on a backend of its own, so that no log line is suppressed.
fn for_each_bad_chain(
    host: &Host,
    write: u16,
    case: impl Fn(&Backend, &Wire, &mut Guest, &[Descriptor]),
) {
    for index in 0.. {
        let (backend, wire, mut guest) = bare(host);
        let queue = if write == 0 { &guest.tx[0].queue } else { &guest.rx[0].queue };
        let Some((words, chain)) = bad_chains(queue, write).into_iter().nth(index) else { break };
        case(&backend, &wire, &mut guest, &chain);
        backend.expect_log(words);
    }
}

fn a_bad_tx_chain_costs_one_frame(host: &Host) {
    for_each_bad_chain(host, 0, |backend, wire, guest, chain| {
        let queue = &mut guest.tx[0].queue;
        offer(queue, chain);
        assert!(queue.sleep(rig::TIMEOUT));
        assert_eq!(queue.reap(), Some((0, 0)));

        let (frame, address) = (frame::build(1, 0, 60), guest.memory.allocate(100));
        guest.memory.write(address + 12, &frame);
        offer(queue, &[Descriptor { address, len: 72, ..Descriptor::default() }]);
        assert_eq!(wire.receive(), frame);
        let stats = backend.stats();
        assert_eq!((stats.sum("tx/drops"), stats.sum("tx/faults")), (1, 0));
    });
}

/// The queue's error descriptor is signalled, the other pair goes on, and a reset mends it.
fn expect_fault(backend: &Backend, wire: &Wire, guest: &mut Guest, direction: &str) {
    let queue = if direction == "rx" { &guest.rx[0].queue } else { &guest.tx[0].queue };
    wait_until("the fault is reported", || queue.error.read().is_ok());
    assert_eq!(backend.stats().sum(&format!("{direction}/faults")), 1);
    let frame = frame::build(9, 0, 60);
    guest.tx[1].send(&frame);
    assert_eq!(wire.receive(), frame);

    guest.reset(Driver::default());
    guest.front_end.set(Request::SetVringEnable, &[state(2, 0)], &[]);
    guest.front_end.sync();
    if direction == "rx" {
        assert_eq!(frame::number(guest.rx[0].receive().frame()), 7, "the frame that waited");
    }
    guest.exchange(wire, 100);
}

/// Sends frame 7 to pair 0.
fn send_to_first_pair(wire: &Wire, guest: &mut Guest) {
    guest.enable(1);
    wire.send_flow(1, 7..8, 60);
    guest.enable(2);
}

fn a_bad_rx_chain_costs_its_queue_until_a_reset(host: &Host) {
    for_each_bad_chain(host, Descriptor::WRITE, |backend, wire, guest, chain| {
        offer(&mut guest.rx[0].queue, chain);
        send_to_first_pair(wire, guest);
        expect_fault(backend, wire, guest, "rx");
    });
}

fn a_bad_index_or_head_costs_its_queue(host: &Host) {
    for direction in ["rx", "tx"] {
        for (words, head, count) in
            [("jumped", 0, 257), ("jumped", 0, u16::MAX), ("beyond the table", 256, 1)]
        {
            let (backend, wire, mut guest) = bare(host);
            let queue =
                if direction == "rx" { &mut guest.rx[0].queue } else { &mut guest.tx[0].queue };
            (0..count).for_each(|_| queue.offer(head));
            queue.publish();
            if direction == "rx" {
                send_to_first_pair(&wire, &mut guest);
            }
            backend.expect_log(words);
            backend.expect_asleep();
            expect_fault(&backend, &wire, &mut guest, direction);
        }
    }
}

fn a_ring_outside_memory_costs_its_queue(host: &Host) {
    for overlapping in [false, true] {
        let (backend, wire, mut guest) = bare(host);
        let queue = &guest.tx[0].queue;
        let used = if overlapping { queue.table } else { guest.memory.size() - 2048 };
        let [table, used, avail] =
            [queue.table, used, queue.avail].map(|address| Memory::FRONT_END_BASE + address);
        guest.front_end.set(Request::SetVringAddr, &[state(1, 0), table, used, avail, 0], &[]);
        backend.expect_log("TX ring stopped until it is reset: its areas overlap, or are not");
        expect_fault(&backend, &wire, &mut guest, "tx");
    }
}

fn the_limits_are_exact(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let chain = |features, descriptors: u32| Driver {
        features,
        ring_size: 2048,
        tx_cuts: (1..descriptors).collect(),
        tx_len: 65_555,
        ..Driver::default()
    };
    let legacy = rig::features::PROTOCOL_FEATURES | INDIRECT_DESC;
    for (driver, len, dropped) in [
        (chain(MODERN, 1022), 1500, None),
        (chain(legacy, 1022), 1500, None),
        (chain(MODERN, 1023), 1500, Some("bad_chain")),
        (chain(MODERN, 1), 14, None),
        (chain(MODERN, 1), 13, Some("runt")),
        (chain(MODERN, 1), 65_554, None),
        (chain(MODERN, 1), 65_555, Some("too_big")),
    ] {
        guest.reset(driver);
        let frame = vec![2; len];
        guest.tx[0].send(&frame);
        guest.tx[0].drain();
        match dropped {
            Some(reason) => assert_eq!(backend.stats().sum(&format!("tx/drops/{reason}")), 1),
            None => assert!(wire.receive() == frame),
        }
    }

    // A frame may be spread over 8192 pieces of RX buffers.
    host.sh("ip link set tap0 mtu 65521");
    guest.reset(Driver {
        features: MODERN | INDIRECT_DESC,
        ring_size: 32,
        rx_layout: vec![1; 512],
        refill_at: 1,
        ..Driver::default()
    });
    wire.send_flow(1, 0..1, 8192 - 11);
    wire.send_flow(1, 0..1, 8192 - 12);
    assert_eq!(guest.rx[0].receive().buffers, 16);
    assert_eq!(backend.stats().sum("rx/drops/too_big"), 1);
}

fn descriptors_that_change_while_in_use_do_no_harm(host: &Host) {
    let (backend, wire, mut guest) = bare(host);
    let (memory, table, done) =
        (guest.memory.clone(), guest.tx[0].queue.table, AtomicBool::new(false));
    let (frame, before) = (frame::build(1, 0, 60), backend.own_memory());
    drop(wire);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for _ in (0..1_u64 << 32).take_while(|_| !done.load(Relaxed)) {
                memory.write(table + random.u64(..4096), &[random.u8(..)]);
            }
        });
        (0..200_000).for_each(|_| guest.tx[0].send(&frame));
        guest.tx[0].drain();
        done.store(true, Relaxed);
    });
    assert!(backend.stats().sum("tx/drops/bad_chain") > 0);
    assert!(backend.own_memory() < before + (4 << 20));
    backend.expect_asleep();
}
