//! Which chains are good, and what memory they stand for.

use super::*;
use crate::ring::chain::ChainError;
use crate::ring::{Chain, MAX_DESCRIPTORS};

const SIZE: u16 = 8;

/// The next chain, and the contents of each of its slices.
fn pop(queue: &Virtqueue, access: Access) -> (Chain, Vec<Vec<u8>>) {
    queue.serve(access, |mut ring| {
        assert_eq!(ring.pop(1), 1);
        let contents = ring.slices().map(|slice| {
            let mut bytes = vec![0_u8; slice.len()];
            slice.copy_to(&mut bytes);
            bytes
        });
        let popped = (ring.chains()[0], contents.collect());
        ring.complete(0);
        popped
    })
}

/// What is wrong with the next chain to read. A bad one must hold no memory, and be no fault.
fn next_error(queue: &Virtqueue) -> Option<ChainError> {
    let (chain, slices) = pop(queue, Access::Read);
    if chain.error.is_some() {
        assert_eq!((chain.slices, chain.len, slices.len()), (0, 0, 0));
    }
    assert_eq!(queue.faults(), 0);
    chain.error
}

fn error_of(descriptors: &[Descriptor]) -> Option<ChainError> {
    let queue = Virtqueue::new(SIZE);
    queue.post(descriptors);
    next_error(&queue)
}

/// `pointer` is the descriptor in the ring, and `table` is at `INDIRECT_TABLE`.
fn error_of_indirect(pointer: Descriptor, table: &[Descriptor]) -> Option<ChainError> {
    let queue = Virtqueue::new(SIZE);
    queue.write_table(INDIRECT_TABLE, table);
    queue.post(&[pointer]);
    next_error(&queue)
}

/// A table that is one chain of `count` times `descriptor`.
fn repeated(descriptor: Descriptor, count: usize) -> Vec<Descriptor> {
    let links = (1..count).map(|next| linked(descriptor, next.try_into().unwrap()));
    links.chain([descriptor]).collect()
}

/// Virtio 1.2, 2.7.5.
#[test]
fn a_chain_follows_its_links_and_not_the_order_of_the_table() {
    let queue = Virtqueue::new(SIZE);
    let [one, two, three] = [b"one", b"two", b"end"].map(|bytes| queue.buffer(bytes));
    queue.write_table(TABLE, &[linked(two, 2), linked(one, 0), three]);
    queue.post_head(1);
    let (chain, slices) = pop(&queue, Access::Read);
    assert_eq!((chain.head, chain.slices, chain.len, chain.error), (1, 3, 9, None));
    assert_eq!(slices, [b"one", b"two", b"end"]);
}

/// Virtio 1.2, 2.7.5.3.2: the device must handle that, and ignore the pointer's write-only flag.
#[test]
fn an_indirect_table_may_follow_direct_descriptors() {
    for flags in [INDIRECT, INDIRECT | WRITE] {
        let queue = Virtqueue::new(SIZE);
        let [one, two, three] = [b"one", b"two", b"end"].map(|bytes| queue.buffer(bytes));
        queue.write_table(INDIRECT_TABLE, &[linked(two, 2), one, three]);
        queue.post(&[one, Descriptor::new(INDIRECT_TABLE, 48, flags, 0)]);
        assert_eq!(pop(&queue, Access::Read).1, [b"one", b"two", b"end"]);
    }
}

#[test]
fn an_indirect_descriptor_may_lie_across_two_regions() {
    let queue = Virtqueue::new(SIZE);
    queue.write_table(SECOND_REGION - 8, &[queue.buffer(b"one")]);
    queue.post(&[indirect(SECOND_REGION - 8, 1)]);
    assert_eq!(pop(&queue, Access::Read).1, [b"one"]);
}

/// Virtio 1.2, 2.7.5.2.
#[test]
fn a_loop_is_a_bad_chain() {
    for len in [0, 60] {
        let buffer = readable(BUFFERS, len);
        let table = [linked(buffer, 1), linked(buffer, 0)];
        assert_eq!(error_of(&table), Some(ChainError::TooLong));
        let pointer = indirect(INDIRECT_TABLE, 2);
        assert_eq!(error_of_indirect(pointer, &table), Some(ChainError::TooLong));
    }
}

#[test]
fn a_chain_may_use_the_whole_table_but_not_leave_it() {
    let buffer = readable(BUFFERS, 60);
    assert_eq!(error_of(&vec![buffer; SIZE.into()]), None);
    assert_eq!(error_of(&[linked(buffer, SIZE)]), Some(ChainError::Broken));
    let table = [linked(buffer, 2), buffer, buffer];
    assert_eq!(error_of_indirect(indirect(INDIRECT_TABLE, 3), &table), None);
    assert_eq!(error_of_indirect(indirect(INDIRECT_TABLE, 2), &table), Some(ChainError::Broken));
}

#[test]
fn a_malformed_indirect_table_is_a_bad_chain() {
    for (what, pointer) in [
        ("empty", indirect(INDIRECT_TABLE, 0)),
        ("one and a half entries", Descriptor::new(INDIRECT_TABLE, 24, INDIRECT, 0)),
        ("more entries than an index reaches", indirect(INDIRECT_TABLE, 0x1_0001)),
        ("partly outside memory", indirect(END_OF_MEMORY - 8, 1)),
        ("at the last address", indirect(u64::MAX, 1)),
    ] {
        let error = error_of_indirect(pointer, &[readable(BUFFERS, 60)]);
        assert_eq!(error, Some(ChainError::Broken), "{what}");
    }
}

/// Virtio 1.2, 2.7.5.3.1.
#[test]
fn an_indirect_table_within_another_is_a_bad_chain() {
    let table = [indirect(INDIRECT_TABLE + 16, 1), readable(BUFFERS, 60)];
    assert_eq!(error_of_indirect(indirect(INDIRECT_TABLE, 1), &table), Some(ChainError::Broken));
}

#[test]
fn the_longest_chain_has_max_descriptors() {
    let longest = MAX_DESCRIPTORS;
    for len in [0, 1] {
        for (count, error) in [(longest, None), (longest + 1, Some(ChainError::TooLong))] {
            let pointer = indirect(INDIRECT_TABLE, count.try_into().unwrap());
            let table = repeated(readable(BUFFERS, len), count);
            assert_eq!(error_of_indirect(pointer, &table), error, "{count} of {len} bytes");
        }
    }
}

/// Virtio 1.2, 2.7.5.2.
#[test]
fn a_chain_of_over_4_gib_is_bad() {
    let chain = [readable(BUFFERS, 2), readable(BUFFERS, u32::MAX)];
    assert_eq!(error_of(&chain), Some(ChainError::Broken));
}

#[test]
fn a_writable_buffer_in_a_chain_to_read_has_the_wrong_direction() {
    let wrong = writable(BUFFERS, 60);
    assert_eq!(error_of(&[wrong]), Some(ChainError::WrongDirection));
    assert_eq!(error_of(&[readable(BUFFERS, 12), wrong]), Some(ChainError::WrongDirection));
}

/// Virtio 1.2, 2.7.4.2.
#[test]
fn a_command_has_its_readable_buffers_before_its_writable_ones() {
    let queue = Virtqueue::new(SIZE);
    let (request, answer) = (readable(BUFFERS, 2), writable(BUFFERS + 16, 1));
    queue.post(&[request, request, answer]);
    queue.post(&[request, answer, request]);
    let (good, _) = pop(&queue, Access::Both);
    assert_eq!((good.readable, good.slices, good.error), (2, 3, None));
    assert_eq!(pop(&queue, Access::Both).0.error, Some(ChainError::WrongDirection));
}

#[test]
fn a_buffer_must_end_within_memory() {
    assert_eq!(error_of(&[readable(END_OF_MEMORY - 60, 60)]), None);
    for address in [END_OF_MEMORY - 59, END_OF_MEMORY, u64::MAX - 10] {
        assert_eq!(error_of(&[readable(address, 60)]), Some(ChainError::OutsideMemory(address)));
    }
}

#[test]
fn a_buffer_across_two_regions_has_a_slice_in_each() {
    let queue = Virtqueue::new(SIZE);
    queue.next_buffer.set(SECOND_REGION - 3);
    queue.post(&[queue.buffer(b"onetwo")]);
    let (chain, slices) = pop(&queue, Access::Read);
    assert_eq!((chain.slices, chain.len), (2, 6));
    assert_eq!(slices, [b"one", b"two"]);
}

#[test]
fn a_buffer_may_touch_the_ring_but_not_overlap_it() {
    // The sizes are those of virtio 1.2, 2.7.
    let size = u64::from(SIZE);
    for (start, len) in [(TABLE, 16 * size), (AVAIL, 6 + 2 * size), (USED, 6 + 8 * size)] {
        for address in [start - 60, start + len] {
            assert_eq!(error_of(&[readable(address, 60)]), None, "{address:#x}");
        }
        for address in [start - 59, start + len - 1] {
            assert_eq!(error_of(&[readable(address, 60)]), Some(ChainError::OverlapsRing(address)));
        }
    }
}

#[test]
fn a_bad_chain_leaves_the_memory_of_its_neighbours_alone() {
    let queue = Virtqueue::new(SIZE);
    queue.post(&[queue.buffer(b"one")]);
    queue.post(&[queue.buffer(b"bad"), readable(END_OF_MEMORY, 1)]);
    queue.post(&[queue.buffer(b"two")]);
    queue.serve(Access::Read, |mut ring| {
        assert_eq!(ring.pop(3), 3);
        let mut bytes = [0; 6];
        ring.copy_out(0, 0, &mut bytes);
        assert_eq!(&bytes, b"onetwo");
    });
}

#[test]
fn a_single_is_what_the_general_walk_finds() {
    let in_one_piece = [BUFFERS, SECOND_REGION, END_OF_MEMORY - 12];
    let others = [SECOND_REGION - 1, END_OF_MEMORY - 1, USED];
    for (access, direction) in [(Access::Read, 0), (Access::Write(12), WRITE)] {
        for address in in_one_piece.into_iter().chain(others) {
            for flags in [0, WRITE, direction | NEXT, direction | INDIRECT] {
                let queue = Virtqueue::new(SIZE);
                let descriptor = Descriptor::new(address, 12, flags, 0);
                queue.post(&[descriptor]);
                // Behind an indirect descriptor, the same buffer cannot take the short way.
                queue.write_table(INDIRECT_TABLE, &[descriptor]);
                queue.post(&[indirect(INDIRECT_TABLE, 1)]);
                queue.serve(access, |mut ring| {
                    let mut singles = Vec::new();
                    let is_single = ring.peek_singles(1, &mut singles, |_| true);
                    let expected = flags == direction && in_one_piece.contains(&address);
                    assert_eq!(is_single, expected, "{access:?} of {descriptor:x?}");
                    if is_single {
                        assert_eq!(ring.pop(2), 2);
                        let slices = [singles[0].bytes, ring.slice(0), ring.slice(1)];
                        let [single, short, general] =
                            slices.map(|slice| (slice.ptr_guard().as_ptr(), slice.len()));
                        assert_eq!([single, short], [general; 2]);
                    }
                });
            }
        }
    }
}
