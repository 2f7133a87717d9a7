//! A driver's control ring.

use std::sync::Arc;

use crate::{Descriptor, Memory, Queue, TIMEOUT};

/// One command is on its way at a time.
pub struct Control {
    /// The ring.
    pub queue: Queue,
    buffer: u64,
    /// Whether it spins for each answer, and gets no interrupts.
    pub(crate) polls: bool,
}

impl Control {
    pub(crate) fn new(memory: Arc<Memory>, event_idx: bool, polls: bool) -> Self {
        Self { polls, buffer: memory.allocate(4096), queue: Queue::new(memory, 64, event_idx) }
    }

    /// Gives a command in three descriptors, as Linux does, and returns whether it succeeded.
    #[track_caller]
    pub fn command(&mut self, class: u8, number: u8, data: &[u8]) -> bool {
        let (memory, len) = (self.queue.memory.clone(), u32::try_from(data.len()).unwrap());
        memory.write(self.buffer, &[&[0xff, class, number], data].concat());
        let parts =
            [(1, 2, Descriptor::NEXT), (3, len, Descriptor::NEXT), (0, 1, Descriptor::WRITE)];
        for (index, (offset, len, flags)) in (0..).zip(parts) {
            let address = self.buffer + offset;
            Descriptor { address, len, flags, next: index + 1 }.store(
                &memory,
                self.queue.table,
                index,
            );
        }
        assert_eq!(self.submit(0), 1);
        let mut status = [0];
        memory.read(self.buffer, &mut status);
        assert!(status[0] <= 1);
        status == [0]
    }

    /// Offers the chain at `head`, and returns the bytes that the device has written to it.
    #[track_caller]
    pub fn submit(&mut self, head: u16) -> u32 {
        self.queue.offer(head);
        self.queue.publish();
        let answered =
            if self.polls { self.queue.spin(TIMEOUT) } else { self.queue.sleep(TIMEOUT) };
        assert!(answered, "no answer to a command");
        self.queue.reap().unwrap().1
    }

    /// Asks for frames on this many pairs.
    #[track_caller]
    pub fn set_pairs(&mut self, pairs: usize) -> bool {
        self.command(4, 0, &u16::try_from(pairs).unwrap().to_le_bytes())
    }

    /// Asks for just these receive offloads.
    #[track_caller]
    pub fn set_offloads(&mut self, features: u64) -> bool {
        self.command(5, 0, &features.to_le_bytes())
    }
}
