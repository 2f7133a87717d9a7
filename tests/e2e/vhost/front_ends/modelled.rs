//! The usual tests under each VMM's profile, and what those VMMs do that QEMU does not.

use std::io::{PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, fcntl};
use rig::KernelFeature::Backpressure;
use rig::features::*;
use rig::frame::{self, Checker};
use rig::protocol::{Request, state};
use rig::{Driver, Host, Memory, TAP, Wire};

use crate::offload::offloads::*;
use crate::support::common::plug;
use crate::vhost::lifecycle::*;
use crate::vhost::multiqueue::*;
use crate::worker::datapath::*;

on_each_vmm!(
    every_frame_size_crosses_exactly,
    every_ring_size_works,
    heavy_traffic_both_ways_survives_index_wraps[Backpressure],
    a_frame_that_can_never_fit_is_dropped_and_not_cut,
    the_tap_follows_what_the_guest_accepts,
    the_guest_sends_with_each_offload,
    thirty_two_pairs_all_carry_frames,
    a_full_queue_does_not_hold_up_the_others[Backpressure],
    the_carrier_follows_the_front_end,
    the_memory_table_is_replaced_under_load,
    a_killed_backend_leaks_no_guest_buffer,
    a_driver_with_fewer_pairs_follows_one_with_more,
    the_rings_of_a_driver_that_has_gone_are_left_alone,
);

with_control_ring!(every_flow_arrives_as_pairs_come_and_go);

once!(
    a_ring_resumes_at_its_used_index_whatever_its_base,
    interrupts_come_through_a_pipe_or_a_socket,
    a_full_pipe_holds_up_nothing,
    a_padded_memory_table_is_accepted,
);

fn a_driver_with_fewer_pairs_follows_one_with_more(host: &Host) {
    let (_backend, _, mut guest) = plug(host, "--queue-pairs 4", Driver::default());
    let wire = Wire::sender(TAP).unlimited();
    for pairs in [4, 2, 3, 1] {
        guest.reset(Driver { pairs, ..Driver::default() });
        assert_eq!(spray(&wire, &mut guest, 0), Vec::from_iter(0..pairs));
    }
}

/// Their memory has another use by then, and some VMMs have only disabled them.
fn the_rings_of_a_driver_that_has_gone_are_left_alone(host: &Host) {
    let driver = Driver { pairs: 2, ..Driver::default() };
    let (backend, wire, mut guest) = plug(host, "--queue-pairs 2", driver.clone());
    backend.distrust_guests();
    guest.stop();
    let reused = vec![7; guest.memory.snapshot().len()];
    guest.memory.write(0, &reused);
    guest.share_memory(&[]);
    guest.load(driver);
    flows(&wire, &mut guest);
    assert!(guest.memory.snapshot()[..reused.len()] == reused);
    assert_eq!(backend.stats().sum("tx/taken") + backend.stats().sum("tx/faults"), 0);
}

fn a_ring_resumes_at_its_used_index_whatever_its_base(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "", Driver::default());
    guest.exchange(&wire, 60);
    let frame = frame::build(1, 0, 60);
    guest.stop();
    guest.tx[0].send(&frame);
    for (ring, queue) in [&guest.rx[0].queue, &guest.tx[0].queue].into_iter().enumerate() {
        guest.front_end.set(Request::SetVringBase, &[state(ring, queue.avail_index().into())], &[]);
        guest.front_end.set(Request::SetVringKick, &[ring as u64], &[queue.kick.as_fd()]);
    }
    assert_eq!(wire.receive(), frame);
    guest.exchange(&wire, 60);
}

fn interrupts_come_through_a_pipe_or_a_socket(host: &Host) {
    let driver = Driver { features: MODERN - EVENT_IDX, ..Driver::default() };
    let (backend, wire, guest) = plug(host, "", driver);
    guest.memory.write(guest.rx[0].queue.avail, &[0, 0]);
    let ((pipe, pipe_end), (socket, socket_end)) =
        (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    let readers: [Box<dyn Read>; 2] = [Box::new(pipe), Box::new(socket)];
    for (mut reader, end) in readers.into_iter().zip([pipe_end.as_fd(), socket_end.as_fd()]) {
        guest.front_end.set(Request::SetVringCall, &[0], &[end]);
        // One is for the new descriptor.
        wire.send_flow(1, 0..1, 60);
        reader.read_exact(&mut [0; 16]).unwrap();
    }
    // A reader that has gone does no harm.
    wire.send_flow(1, 0..1, 60);
    backend.wait_until("it arrives", |stats| stats.sum("rx/interrupts") == 3);
}

fn a_full_pipe_holds_up_nothing(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "", Driver::polling());
    guest.memory.write(guest.rx[0].queue.avail, &[0, 0]);
    let (_reader, mut writer): (_, PipeWriter) = std::io::pipe().unwrap();
    let size = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![0; size.try_into().unwrap()]).unwrap();
    guest.front_end.set(Request::SetVringCall, &[0], &[writer.as_fd()]);
    let mut checker = Checker::default();
    for number in 0..100 {
        wire.send_flow(1, number..number + 1, 60);
        guest.rx[0].expect(&mut checker, 1);
    }
}

fn a_padded_memory_table_is_accepted(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "", Driver::default());
    let mut body = vec![1, 0, guest.memory.size(), Memory::FRONT_END_BASE, 0];
    body.resize(1 + 4 * 8, 0);
    guest.front_end.set(Request::SetMemTable, &body, &[guest.memory.file.as_fd()]);
    guest.exchange(&wire, 60);
}
