//! The order in which chains are taken and returned, and what stops a ring.

use virtio_queue::QueueT;
use vm_memory::{Permissions, VolatileSlice};

use super::*;
use crate::ring::{Iotlb, Miss};

const SIZE: u16 = 8;
const RECEIVE: Access = Access::Write(12);
/// A device's address that the IOTLB of `behind_an_iommu` lacks.
const UNMAPPED: u64 = 0x4000_0000;

fn heads(ring: &Ring<'_>) -> Vec<u16> {
    ring.chains().iter().map(|chain| chain.head).collect()
}

fn with_chains(count: u16, descriptor: Descriptor) -> Virtqueue {
    let queue = Virtqueue::new(SIZE);
    for _ in 0..count {
        queue.post(&[descriptor]);
    }
    queue
}

/// All of guest memory is mapped at its own addresses.
fn behind_an_iommu() -> (Virtqueue, Arc<Iotlb>) {
    let iotlb = Arc::new(Iotlb::default());
    iotlb.insert(0..END_OF_MEMORY, 0, Permissions::ReadWrite);
    let mut queue = Virtqueue::new(SIZE);
    queue.memory.iotlb = Some(iotlb.clone());
    (queue, iotlb)
}

/// It has had one fault, and does not open again.
#[track_caller]
fn assert_out_of_service(queue: &Virtqueue) {
    let mut state = queue.vring.get_mut();
    assert!(matches!(
        Ring::open(&mut state, queue.context(Access::Read)),
        Err(crate::ring::Closed::Stopped)
    ));
    assert_eq!(queue.faults(), 1);
}

#[test]
fn pop_takes_chains_in_order_and_no_more_than_it_is_asked() {
    with_chains(3, readable(BUFFERS, 60)).serve(Access::Read, |mut ring| {
        assert_eq!((ring.pop(2), heads(&ring)), (2, vec![0, 1]));
        assert_eq!((ring.pop(2), heads(&ring)), (1, vec![0, 1, 2]));
        assert_eq!((ring.pop(2), ring.next_avail()), (0, 3));
    });
}

/// Virtio 1.2, 2.7.8.
#[test]
fn the_guest_sees_completed_chains_only_once_they_are_published() {
    let queue = Virtqueue::new(SIZE);
    let first = queue.post(&[writable(BUFFERS, 40), writable(BUFFERS + 64, 60)]);
    let second = queue.post(&[writable(BUFFERS + 128, 100)]);
    queue.serve(RECEIVE, |mut ring| {
        ring.pop(2);
        assert_eq!(ring.complete(130), 30);
        assert_eq!((heads(&ring), ring.slices().count()), (vec![second], 1));
        assert_eq!(ring.complete(30), 0);
        assert_eq!(queue.used_index(), 0);
        ring.publish();
        assert_eq!(queue.used_since(0), [(first, 100), (second, 30)]);
    });
}

/// Virtio 1.2, 2.7.7.2.
#[test]
fn a_batch_has_one_interrupt_unless_the_driver_wants_none() {
    for (avail_flags, interrupts) in [(0_u16, 1), (1, 0)] {
        let queue = with_chains(2, readable(BUFFERS, 60));
        queue.store(AVAIL, avail_flags);
        queue.serve(Access::Read, |mut ring| {
            ring.pop(2);
            ring.complete(0);
            ring.complete(0);
            ring.publish();
            ring.publish();
        });
        assert_eq!(queue.stats.tx.queue.interrupts.get(), interrupts);
    }
}

#[test]
fn bytes_are_copied_across_buffers_and_chains() {
    let queue = Virtqueue::new(SIZE);
    queue.post(&[writable(BUFFERS, 2), writable(BUFFERS + 3, 0), writable(BUFFERS + 3, 3)]);
    queue.post(&[writable(BUFFERS + 7, 4)]);
    queue.serve(Access::Write(1), |mut ring| {
        ring.pop(2);
        ring.fill(VolatileSlice::from(&mut b"abcdefg".to_vec()[..]));
        assert_eq!(&queue.load::<[u8; 11]>(BUFFERS), b"ab\0cde\0fg\0\0");
        let mut bytes = [0; 4];
        ring.copy_out(0, 3, &mut bytes);
        assert_eq!(&bytes, b"defg");
    });
}

#[test]
fn a_ring_that_closes_publishes_what_is_complete_and_hands_back_the_rest() {
    let queue = with_chains(3, readable(BUFFERS, 60));
    queue.serve(Access::Read, |mut ring| {
        ring.suppress_kicks();
        assert!(!queue.wants_kicks());
        ring.pop(3);
        ring.complete(0);
    });
    assert_eq!(queue.used_since(0), [(0, 0)]);
    assert_eq!(queue.vring.get_ref().get_queue().next_avail(), 1);
    assert!(queue.wants_kicks());
    queue.serve(Access::Read, |mut ring| assert_eq!((ring.pop(3), heads(&ring)), (2, vec![1, 2])));
}

/// The front end's base stays 0, so this also shows that a ring starts from its used index.
#[test]
fn indices_wrap_around_on_the_general_way_and_on_the_short_one() {
    let (queue, start) = (Virtqueue::new(SIZE), u16::MAX - 1);
    for as_singles in [false, true] {
        queue.store(USED + 2, start);
        queue.set_avail_index(start);
        let posted = [(); 4].map(|()| (queue.post(&[writable(BUFFERS, 60)]), 50));
        queue.serve(RECEIVE, |mut ring| {
            if as_singles {
                let mut singles = Vec::new();
                assert!(ring.peek_singles(8, &mut singles, |_| true));
                ring.complete_singles(singles.iter().map(|single| (single.head, 50)));
            } else {
                for _ in 0..ring.pop(8) {
                    ring.complete(50);
                }
            }
        });
        assert_eq!((queue.used_index(), queue.used_since(start)), (2, posted.to_vec()));
    }
}

#[test]
fn a_full_ring_is_taken_whole() {
    with_chains(SIZE, readable(BUFFERS, 60)).serve(Access::Read, |mut ring| {
        assert!(ring.peek_singles(64, &mut Vec::new(), |_| true));
        assert_eq!((ring.pop(7), ring.is_saturated()), (7, false));
        assert_eq!((ring.pop(64), ring.is_saturated()), (1, true));
    });
}

#[test]
fn long_chains_saturate_a_ring_before_it_is_full() {
    let queue = Virtqueue::new(512);
    let head = queue.post(&[readable(BUFFERS, 1); 512]);
    for _ in 0..20 {
        queue.post_head(head);
    }
    queue.serve(Access::Read, |mut ring| {
        assert_eq!((ring.pop(64), ring.is_saturated()), (16, true));
        ring.complete(0);
        assert_eq!(ring.pop(64), 1);
    });
}

#[test]
fn an_index_that_jumps_or_goes_back_stops_the_ring() {
    for index in [SIZE + 1, u16::MAX] {
        let queue = with_chains(SIZE, readable(BUFFERS, 60));
        queue.set_avail_index(index);
        queue.serve(Access::Read, |mut ring| {
            assert!(!ring.peek_singles(8, &mut Vec::new(), |_| true));
            assert_eq!(ring.pop(8), 0);
        });
        assert_out_of_service(&queue);
    }
}

#[test]
fn a_head_beyond_the_table_stops_the_ring_after_the_chains_before_it() {
    let queue = with_chains(1, readable(BUFFERS, 60));
    queue.post_head(SIZE);
    queue.serve(Access::Read, |mut ring| {
        assert!(!ring.peek_singles(8, &mut Vec::new(), |_| true));
        assert_eq!(ring.pop(8), 1);
        ring.complete(0);

        // It is too late to mend the entry.
        queue.set_avail_index(1);
        queue.post(&[readable(BUFFERS, 60)]);
        assert!(!ring.peek_singles(8, &mut Vec::new(), |_| true));
        assert_eq!(ring.pop(8), 0);
        assert!(!ring.request_kick(1, 1));
    });
    assert_eq!(queue.used_since(0), [(0, 0)]);
    assert_out_of_service(&queue);
}

#[test]
fn a_bad_chain_to_write_stops_the_ring() {
    for bad in [readable(BUFFERS, 60), writable(BUFFERS, 11), writable(USED, 60)] {
        let queue = with_chains(1, writable(BUFFERS, 12));
        queue.post(&[bad]);
        assert_eq!(queue.serve(RECEIVE, |mut ring| ring.pop(8)), 1, "{bad:x?}");
        assert_out_of_service(&queue);
    }
}

#[test]
fn a_used_ring_outside_memory_or_on_the_table_does_not_open() {
    for used in [END_OF_MEMORY - 8, TABLE] {
        let queue = Virtqueue::new(SIZE);
        queue.vring.set_queue_info(TABLE, AVAIL, used).unwrap();
        assert_out_of_service(&queue);
    }
}

#[test]
fn peeking_takes_nothing_and_ends_at_a_chain_that_does_not_suit() {
    let queue = with_chains(2, readable(BUFFERS, 60));
    queue.post(&[readable(BUFFERS, 5)]);
    queue.serve(Access::Read, |mut ring| {
        let mut singles = Vec::new();
        for (count, is_all, found) in [(1, true, 1), (2, true, 2), (3, false, 2)] {
            let all = ring.peek_singles(count, &mut singles, |single| single.bytes.len() == 60);
            assert_eq!((all, singles.len()), (is_all, found));
        }
        assert_eq!((ring.pop(1), heads(&ring)), (1, vec![0]));
        // A single would overtake the chain that is held.
        assert!(!ring.peek_singles(1, &mut singles, |_| true));
    });
}

#[test]
fn a_miss_blocks_the_ring_until_it_is_resolved() {
    let (queue, iotlb) = behind_an_iommu();
    let late = queue.buffer(b"two").addr().0;
    queue.post(&[queue.buffer(b"one")]);
    queue.post(&[readable(UNMAPPED, 3)]);
    queue.post(&[queue.buffer(b"end")]);
    queue.serve(Access::Read, |mut ring| {
        assert_eq!((ring.pop(8), ring.is_blocked()), (1, true));
        assert!(!ring.request_kick(ring.next_avail(), 1));
        ring.refresh();
        assert_eq!((heads(&ring), ring.is_blocked()), (vec![0], true));

        iotlb.insert(UNMAPPED..UNMAPPED + 0x1000, late, Permissions::Read);
        queue.misses.resolve(|_| true);
        ring.refresh();
        ring.pop(8);
        assert_eq!((heads(&ring), ring.is_blocked()), (vec![0, 1, 2], false));
        let mut bytes = [0; 9];
        ring.copy_out(0, 0, &mut bytes);
        assert_eq!(&bytes, b"onetwoend");
    });
    assert_eq!(queue.faults(), 0);
}

#[test]
fn the_misses_of_a_chain_and_of_those_behind_it_are_asked_for_together() {
    let (queue, _) = behind_an_iommu();
    let pages = [UNMAPPED, UNMAPPED + 0x2000, UNMAPPED + 0x4000];
    queue.post(&[writable(pages[0], 12), writable(pages[1], 60)]);
    queue.post(&[writable(pages[2], 60)]);
    assert_eq!(queue.serve(RECEIVE, |mut ring| ring.pop(1)), 0);
    let mut asked = Vec::new();
    queue.misses.request(|miss| {
        asked.push(miss);
        true
    });
    assert_eq!(asked, pages.map(|page| Miss::Translation(page, Permissions::Write)));
}

#[test]
fn a_held_chain_is_given_up_with_its_translation() {
    let (queue, iotlb) = behind_an_iommu();
    queue.post(&[readable(BUFFERS, 60)]);
    queue.serve(Access::Read, |mut ring| {
        assert_eq!(ring.pop(1), 1);
        iotlb.invalidate(BUFFERS..BUFFERS + 0x1000);
        ring.refresh();
        assert_eq!((ring.chains().len(), ring.slices().count(), ring.is_blocked()), (0, 0, true));
    });
}

#[test]
fn a_miss_that_is_never_answered_stops_the_ring() {
    let (queue, _) = behind_an_iommu();
    queue.post(&[readable(UNMAPPED, 60)]);
    queue.serve(Access::Read, |mut ring| {
        ring.pop(1);
        queue.misses.give_up();
        ring.refresh();
        assert_eq!(queue.faults(), 1);
    });
    assert_out_of_service(&queue);
}
