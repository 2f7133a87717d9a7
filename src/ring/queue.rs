//! An RX or TX ring while its worker runs. Its layout is checked once, and the hot path then trusts
//! the cached words.
//!
//! A batch is [`Ring::pop`], then [`Ring::complete`] for each chain, and then [`Ring::publish`].

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};

use vhost_user_backend::VringState;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_memory::{VolatileMemory, VolatileSlice};

use super::chain::{Access, Chain, ChainError, GuestSlice, Walker};
use super::dirty::DirtyLog;
use super::notify::{Notifications, Words};
use crate::logging::LogLimiter;
use crate::stats::QueueStats;

/// No further chain is taken while this many slices are held, which bounds the memory that a guest
/// can make us use. The largest frame fits if its buffers have over 8 bytes each.
const MAX_HELD_SLICES: usize = 8192;
/// Virtio 1.2, 2.7.6 and 2.7.8: both rings start with flags and an index, and end with an event
/// index.
const RING_HEADER: usize = 4;
const RING_FOOTER: usize = 2;
const DESCRIPTOR: usize = 16;
const AVAIL_ENTRY: usize = 2;
const USED_ENTRY: usize = 8;

pub fn used_ring_len(size: u16) -> usize {
    RING_HEADER + usize::from(size) * USED_ENTRY + RING_FOOTER
}

/// Why a ring is put out of service.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Fault {
    #[error("its areas overlap, or are not each within one region of shared memory")]
    Layout,
    #[error("the available index jumped by more than the ring's size")]
    IndexJump,
    #[error("a chain starts at descriptor {0}, beyond the table")]
    BadHead(u16),
    #[error(transparent)]
    Chain(ChainError),
}

/// What a ring needs besides its own state.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub name: &'static str,
    pub memory: &'a GuestMemoryMmap,
    pub access: Access,
    /// The dirty log, and the address under which the used ring appears in it.
    pub log: Option<(&'a DirtyLog, u64)>,
    pub error_fd: Option<&'a File>,
    pub stats: &'a QueueStats,
    pub warnings: &'a LogLimiter,
}

impl Context<'_> {
    #[cold]
    fn fail(&self, vring: &mut VringState, fault: Fault) {
        vring.get_queue_mut().set_ready(false);
        self.warnings.warn(format_args!("{} ring stopped until it is reset: {fault}", self.name));
        self.stats.faults.add(1);
        if let Some(mut error_fd) = self.error_fd {
            // A front end that does not listen has the log line.
            let _ = error_fd.write(&1_u64.to_ne_bytes());
        }
    }
}

/// The parts of a ring that are accessed directly.
struct Layout<'a> {
    areas: [Range<u64>; 3],
    notifications: Notifications<&'a AtomicU16>,
    used: VolatileSlice<'a>,
}

impl<'a> Layout<'a> {
    fn new(queue: &impl QueueT, memory: &'a GuestMemoryMmap) -> Option<Self> {
        let size = usize::from(queue.size());
        let area = |address: u64, len: usize| {
            let bytes = memory.get_slice(GuestAddress(address), len).ok()?;
            Some((address..address + len as u64, bytes))
        };
        let word = |address| {
            let (region, offset) = memory.to_region_addr(GuestAddress(address))?;
            region.get_atomic_ref::<AtomicU16>(usize::try_from(offset.0).ok()?).ok()
        };
        let words = |area: &Range<u64>| {
            Some(Words {
                flags: word(area.start)?,
                index: word(area.start + 2)?,
                event: word(area.end - 2)?,
            })
        };
        let (table, _) = area(queue.desc_table(), size * DESCRIPTOR)?;
        let (avail, _) = area(queue.avail_ring(), RING_HEADER + size * AVAIL_ENTRY + RING_FOOTER)?;
        let (used, used_bytes) = area(queue.used_ring(), used_ring_len(queue.size()))?;
        if [&table, &avail].iter().any(|area| area.start < used.end && used.start < area.end) {
            return None;
        }
        let notifications = Notifications {
            avail: words(&avail)?,
            used: words(&used)?,
            event_idx: queue.event_idx_enabled(),
        };
        Some(Self { areas: [table, avail, used], notifications, used: used_bytes })
    }
}

/// A ring while its worker runs. After a fault it yields no further chain.
pub struct Ring<'a> {
    vring: &'a mut VringState,
    context: Context<'a>,
    walker: Walker<'a>,
    notifications: Notifications<&'a AtomicU16>,
    used: VolatileSlice<'a>,
    /// The chains taken and not completed, oldest first, and their memory.
    chains: VecDeque<Chain>,
    slices: VecDeque<GuestSlice<'a>>,
    next_used: u16,
    published: u16,
    kick_requested: bool,
}

impl<'a> Ring<'a> {
    /// Returns `None` for a ring that is out of service.
    pub fn open(vring: &'a mut VringState, context: Context<'a>) -> Option<Self> {
        if !vring.get_queue().ready() {
            return None;
        }
        let Some(Layout { areas, notifications, used }) =
            Layout::new(vring.get_queue(), context.memory)
        else {
            context.fail(vring, Fault::Layout);
            return None;
        };
        let ring_size = vring.get_queue().size();
        // Front ends differ in the base that they send, and the used index is always right.
        let next_used = notifications.used.index.load(Ordering::Acquire);
        vring.get_queue_mut().set_next_avail(next_used);
        Some(Self {
            walker: Walker { memory: context.memory, access: context.access, ring_size, areas },
            vring,
            context,
            notifications,
            used,
            chains: VecDeque::with_capacity(256),
            slices: VecDeque::with_capacity(256),
            next_used,
            published: next_used,
            kick_requested: true,
        })
    }

    pub fn size(&self) -> u16 {
        self.walker.ring_size
    }

    pub fn chains(&self) -> &VecDeque<Chain> {
        &self.chains
    }

    /// The memory of `chains`, in order.
    pub fn slices(&self) -> impl Iterator<Item = VolatileSlice<'a>> {
        self.slices.iter().map(|slice| slice.bytes)
    }

    /// Whether no further chain can be taken before some complete.
    pub fn is_saturated(&self) -> bool {
        self.chains.len() >= self.size().into() || self.slices.len() >= MAX_HELD_SLICES
    }

    pub fn is_logged(&self) -> bool {
        self.context.log.is_some()
    }

    /// Pops up to `count` more chains from the available ring, and returns how many.
    pub fn pop(&mut self, count: usize) -> usize {
        let before = self.chains.len();
        if self.vring.get_queue().ready()
            && let Err(fault) = self.try_pop(count.min(usize::from(self.size()) - before))
        {
            self.context.fail(self.vring, fault);
        }
        self.chains.len() - before
    }

    fn try_pop(&mut self, count: usize) -> Result<(), Fault> {
        let queue = self.vring.get_queue_mut();
        let mut available = queue.iter(self.walker.memory).map_err(|_| Fault::IndexJump)?;
        for _ in 0..count {
            if self.slices.len() >= MAX_HELD_SLICES {
                break;
            }
            let Some(descriptors) = available.next() else { break };
            let head = descriptors.head_index();
            let chain = self.walker.walk(head, descriptors, &mut self.slices);
            // A bad chain to read is one frame to drop. One to write cannot be completed at all.
            let fault = match chain.error {
                Some(_) if head >= self.walker.ring_size => Fault::BadHead(head),
                Some(error) if self.walker.access != Access::Read => Fault::Chain(error),
                _ => {
                    self.chains.push_back(chain);
                    continue;
                }
            };
            available.go_to_previous_position();
            return Err(fault);
        }
        Ok(())
    }

    /// Copies `bytes` to the start of the oldest chains.
    pub fn fill(&self, mut bytes: VolatileSlice<'_>) {
        for slice in &self.slices {
            bytes.copy_to_volatile_slice(slice.bytes);
            match bytes.offset(slice.bytes.len()) {
                Ok(rest) if !rest.is_empty() => bytes = rest,
                _ => break,
            }
        }
    }

    /// Fills `to` from the memory of the chains, starting `offset` bytes into slice `first`.
    #[inline]
    pub fn copy_out(&self, first: usize, mut offset: usize, mut to: &mut [u8]) {
        let mut slices = (first..).map_while(|index| self.slices.get(index));
        while let (false, Some(slice)) = (to.is_empty(), slices.next()) {
            if let Ok(bytes) = slice.bytes.offset(offset) {
                let copied = bytes.copy_to(to);
                to = &mut to[copied..];
            }
            offset = offset.saturating_sub(slice.bytes.len());
        }
    }

    /// Completes the oldest chain with a used element (virtio 1.2, 2.7.8), with as many of
    /// `written` bytes as it holds, and returns the rest of them. The guest sees it after
    /// `publish`.
    pub fn complete(&mut self, written: usize) -> usize {
        let Some(chain) = self.chains.pop_front() else { return written };
        let len = written.min(chain.len);
        let mut unmarked = len;
        for _ in 0..chain.slices {
            if let (Some(slice), Some((log, _))) = (self.slices.pop_front(), self.context.log)
                && unmarked > 0
            {
                log.mark(slice.address, unmarked.min(slice.bytes.len()));
                unmarked = unmarked.saturating_sub(slice.bytes.len());
            }
        }
        let offset = RING_HEADER + usize::from(self.next_used & (self.size() - 1)) * USED_ENTRY;
        let entry = self.used.get_ref::<[u32; 2]>(offset).expect("within the checked ring");
        entry.store([chain.head.into(), u32::try_from(len).unwrap_or(u32::MAX)]);
        self.next_used = self.next_used.wrapping_add(1);
        written - len
    }

    /// Shows the completed chains to the guest, with at most one interrupt.
    pub fn publish(&mut self) {
        if self.next_used == self.published {
            return;
        }
        let interrupt = self.notifications.publish(self.published, self.next_used);
        self.published = self.next_used;
        self.mark_used_ring();
        if interrupt {
            // A descriptor that is full has an interrupt pending.
            let _ = self.vring.signal_used_queue();
            self.context.stats.interrupts.add(1);
        }
    }

    pub fn avail_index(&self) -> u16 {
        self.notifications.avail_index()
    }

    /// The available index up to which chains have been popped.
    pub fn next_avail(&self) -> u16 {
        self.vring.get_queue().next_avail()
    }

    /// Whether the guest is known to have seen every published chain.
    pub fn guest_caught_up(&self) -> bool {
        self.notifications.caught_up(self.published)
    }

    pub fn has_event_idx(&self) -> bool {
        self.notifications.event_idx
    }

    /// Whether no device has completed a chain yet. The index alone may have wrapped around.
    pub fn is_unused(&self) -> bool {
        let first = self.used.get_ref::<[u32; 2]>(RING_HEADER);
        self.published == 0 && first.is_ok_and(|entry| entry.load() == [0; 2])
    }

    /// Whether the guest's side of the ring is blank, as it is when we see a private copy of it.
    pub fn looks_untouched(&self) -> bool {
        let table = GuestAddress(self.walker.areas[0].start);
        let first = self.walker.memory.get_slice(table, DESCRIPTOR);
        self.avail_index() == 0
            && first.is_ok_and(|bytes| bytes.get_ref::<u64>(0).is_ok_and(|word| word.load() == 0))
    }

    /// Asks for a kick once `count` chains follow index `seen`. Returns true if they already do.
    pub fn request_kick(&mut self, seen: u16, count: u16) -> bool {
        self.kick_requested = true;
        let there = self.notifications.request_kick(seen, count);
        self.mark_used_ring();
        there && self.vring.get_queue().ready()
    }

    pub fn suppress_kicks(&mut self) {
        if std::mem::take(&mut self.kick_requested) {
            self.notifications.suppress_kicks();
            self.mark_used_ring();
        }
    }

    fn mark_used_ring(&self) {
        if let Some((log, address)) = self.context.log {
            log.mark(address, self.used.len());
        }
    }
}

impl Drop for Ring<'_> {
    /// Hands back the chains that were not completed, and leaves kicks on for whoever is next.
    fn drop(&mut self) {
        self.publish();
        for _ in 0..self.chains.len() {
            self.vring.get_queue_mut().go_to_previous_position();
        }
        self.request_kick(self.next_avail(), 1);
    }
}
