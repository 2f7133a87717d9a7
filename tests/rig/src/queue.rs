//! A split virtqueue, from the driver's side.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, fence};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Memory;

/// An entry of a descriptor table.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

#[allow(missing_docs)]
impl Descriptor {
    pub const NEXT: u16 = 1;
    pub const WRITE: u16 = 2;
    pub const INDIRECT: u16 = 4;

    /// Stores the descriptor as entry `index` of the table at `table`.
    pub fn store(self, memory: &Memory, table: u64, index: u16) {
        let rest = u64::from(self.len) | u64::from(self.flags) << 32 | u64::from(self.next) << 48;
        memory.write(
            table + 16 * u64::from(index),
            [self.address.to_le_bytes(), rest.to_le_bytes()].as_flattened(),
        );
    }
}

/// It sleeps and kicks exactly as the specification says, so a lost notification hangs it.
#[allow(missing_docs)]
pub struct Queue {
    pub memory: Arc<Memory>,
    pub size: u16,
    pub table: u64,
    pub avail: u64,
    pub used: u64,
    pub kick: EventFd,
    pub call: EventFd,
    pub error: EventFd,
    event_idx: bool,
    offered: u16,
    published: u16,
    /// The available index when it last thought of a kick.
    announced: u16,
    reaped: u16,
    /// The used index as it was last read.
    seen: u16,
}

impl Queue {
    /// An empty ring, with interrupts suppressed.
    pub fn new(memory: Arc<Memory>, size: u16, event_idx: bool) -> Self {
        let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).unwrap();
        let [table, avail, used] =
            [16, 2, 8].map(|entry| memory.allocate(entry * u64::from(size) + 6));
        let (kick, call, error) = (event(), event(), event());
        let queue = Self {
            memory,
            size,
            table,
            avail,
            used,
            kick,
            call,
            error,
            event_idx,
            offered: 0,
            published: 0,
            announced: 0,
            reaped: 0,
            seen: 0,
        };
        queue.suppress_interrupts();
        queue
    }

    fn used_event(&self) -> &AtomicU16 {
        self.memory.word(self.avail + 4 + 2 * u64::from(self.size))
    }

    fn avail_event(&self) -> &AtomicU16 {
        self.memory.word(self.used + 4 + 8 * u64::from(self.size))
    }

    fn suppress_interrupts(&self) {
        match self.event_idx {
            true => self.used_event().store(self.reaped.wrapping_sub(1), Relaxed),
            false => self.memory.word(self.avail).store(1, Relaxed),
        }
    }

    /// The index up to which the device has used buffers.
    pub fn used_index(&self) -> u16 {
        self.memory.word(self.used + 2).load(Acquire)
    }

    /// The index up to which the driver has shown buffers.
    pub fn avail_index(&self) -> u16 {
        self.published
    }

    /// The chains that have been offered and not reaped.
    pub fn outstanding(&self) -> u16 {
        self.offered.wrapping_sub(self.reaped)
    }

    /// Whether the device has asked for a kick at the next buffer. It needs `EVENT_IDX`.
    pub fn device_awaits_buffer(&self) -> bool {
        self.avail_event().load(Acquire) == self.published
    }

    /// Adds a chain to the available ring. The device sees it after `publish`.
    pub fn offer(&mut self, head: u16) {
        self.memory
            .word(self.avail + 4 + 2 * u64::from(self.offered % self.size))
            .store(head, Relaxed);
        self.offered = self.offered.wrapping_add(1);
    }

    /// Moves the available index, without a kick.
    pub fn expose(&mut self) {
        self.published = self.offered;
        self.memory.word(self.avail + 2).store(self.published, Release);
    }

    /// The chains that have been offered since the last `publish`.
    pub fn unannounced(&self) -> u16 {
        self.offered.wrapping_sub(self.announced)
    }

    /// Whether every used entry has been reaped.
    pub fn is_empty(&self) -> bool {
        self.used_index() == self.reaped
    }

    /// Moves the available index, and kicks if the device wants that.
    pub fn publish(&mut self) {
        self.expose();
        let (old, new) = (std::mem::replace(&mut self.announced, self.offered), self.offered);
        fence(SeqCst);
        let wanted = if self.event_idx {
            let event = self.avail_event().load(Relaxed);
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            old != new && self.memory.word(self.used).load(Relaxed) & 1 == 0
        };
        if wanted {
            self.kick.write(1).unwrap();
        }
    }

    /// The next used entry: a chain's head, and the bytes written to it.
    pub fn reap(&mut self) -> Option<(u32, u32)> {
        if self.reaped == self.seen {
            self.seen = self.used_index();
        }
        (self.reaped != self.seen).then(|| {
            let mut entry = [[0; 4]; 2];
            self.memory.read(
                self.used + 4 + 8 * u64::from(self.reaped % self.size),
                entry.as_flattened_mut(),
            );
            self.reaped = self.reaped.wrapping_add(1);
            entry.map(u32::from_le_bytes).into()
        })
    }

    /// Asks for an interrupt at the next used entry.
    pub fn enable_interrupt(&self) {
        match self.event_idx {
            true => self.used_event().store(self.reaped, Relaxed),
            false => self.memory.word(self.avail).store(0, Relaxed),
        }
        fence(SeqCst);
    }

    /// Sleeps until an interrupt announces a used entry. Returns false if none came in time.
    pub fn sleep(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        self.enable_interrupt();
        while self.is_empty() {
            let left = deadline.saturating_duration_since(Instant::now());
            if ppoll(
                &mut [PollFd::new(self.call.as_fd(), PollFlags::POLLIN)],
                Some(left.into()),
                None,
            ) == Ok(0)
            {
                return false;
            }
            let _ = self.call.read();
        }
        self.suppress_interrupts();
        true
    }

    /// Like `sleep`, for a driver that never enables interrupts.
    pub fn spin(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.is_empty() && start.elapsed() < timeout {
            std::thread::yield_now();
        }
        !self.is_empty()
    }
}
