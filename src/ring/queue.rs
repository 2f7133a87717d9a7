//! A ring while it is served. Its layout is checked once, and the hot path then trusts the cached
//! words.
//!
//! A batch is [`Ring::pop`], then [`Ring::complete`] for each chain, and then [`Ring::publish`].
//! Small frames have a shorter way, which holds no chain: [`Ring::peek_singles`] and
//! [`Ring::complete_singles`]. Whatever is unusual or wrong is left to the first.
//!
//! Chains come strictly in order, so one whose memory cannot be reached yet *blocks* the ring. It
//! then looks empty until [`Ring::begin_turn`] finds that the miss has been resolved.

use std::collections::VecDeque;
use std::sync::RwLockReadGuard;
use std::sync::atomic::{AtomicU16, Ordering};

use vhost_user_backend::VringState;
use virtio_queue::QueueT;
use vm_memory::VolatileSlice;

use super::address_space::{AddressSpace, GuestSlice, Unreachable};
use super::area::Array;
use super::chain::{Access, Chain, NoChain, Single, Walker};
use super::context::{Context, Fault};
use super::dirty::DirtyLog;
use super::layout::{Layout, UsedElement, descriptor, used_element, used_ring_len};
use super::notify::Notifications;

/// No further chain is taken while this many slices are held, which bounds the memory that a guest
/// can make us use. The largest frame fits if its buffers have over 8 bytes each.
const MAX_HELD_SLICES: usize = 8192;

/// A miss costs a trip to the front end, so those of this many chains are asked for together.
const LOOK_AHEAD: u16 = 32;

/// Why a ring has not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    /// It has not been started, or is out of service.
    Stopped,
    /// Its own areas cannot be reached yet. It gets a kick when that may have changed.
    Pending,
}

/// After a fault it yields no further chain.
pub struct Ring<'a> {
    vring: &'a mut VringState,
    context: Context<'a>,
    walker: Walker<'a>,
    notifications: Notifications<&'a AtomicU16>,
    size: u16,
    avail: Array<'a, u16>,
    used: Array<'a, UsedElement>,
    /// The chains taken and not completed, oldest first, and their memory.
    chains: VecDeque<Chain>,
    slices: VecDeque<GuestSlice<'a>>,
    next_used: u16,
    published: u16,
    kick_requested: bool,
    blocked: bool,
}

impl<'a> Ring<'a> {
    pub fn open(vring: &'a mut VringState, context: Context<'a>) -> Result<Self, Closed> {
        context.check_misses(vring);
        if !vring.get_queue().ready() {
            return Err(Closed::Stopped);
        }
        let (size, mut space) =
            (vring.get_queue().size(), AddressSpace::new(context.memory, context.misses));
        let Layout { areas, notifications, table, avail, used } =
            match Layout::find(vring.get_queue(), &context.memory.regions, &mut space) {
                Ok(layout) => layout,
                Err(Unreachable::Miss) => {
                    context.set_blocked(true);
                    return Err(Closed::Pending);
                }
                Err(Unreachable::OutsideMemory) => {
                    context.fail(vring, Fault::Layout);
                    return Err(Closed::Stopped);
                }
            };
        // Front ends differ in the base that they send, and the used index is always right.
        let next_used = notifications.used.index.load(Ordering::Acquire);
        Ok(Self {
            walker: Walker { space, access: context.access, table, areas },
            vring,
            context,
            notifications,
            size,
            avail,
            used,
            chains: VecDeque::with_capacity(256),
            slices: VecDeque::with_capacity(256),
            next_used,
            published: next_used,
            kick_requested: true,
            blocked: false,
        })
    }

    /// Each of a worker's turns starts with this. The buffers stay valid until the result is dropped.
    #[inline]
    pub fn begin_turn(&mut self) -> Option<RwLockReadGuard<'a, ()>> {
        if !self.context.memory.can_miss() {
            return None;
        }
        let translations = self.context.memory.lock_for_use();
        self.refresh();
        translations
    }

    /// The translations of the chains that it holds may have gone, and those of the one that blocks
    /// it may have come.
    #[cold]
    pub(super) fn refresh(&mut self) {
        let was_blocked = std::mem::take(&mut self.blocked) || self.context.misses.is_blocked();
        let count = self.chains.len() + usize::from(was_blocked);
        self.chains.clear();
        self.slices.clear();
        self.context.check_misses(self.vring);
        self.pop(count);
        self.context.set_blocked(self.blocked);
    }

    /// Whether the next chain waits for its memory. A kick will come when that may have changed.
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// False after a fault.
    pub fn is_in_service(&self) -> bool {
        self.vring.get_queue().ready()
    }

    /// Counts a kick, and returns true, unless that can be the control thread's.
    pub fn count_kick(&self) -> bool {
        if !self.blocked {
            self.context.stats.kicks.add(1);
        }
        !self.blocked
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    pub fn chains(&self) -> &VecDeque<Chain> {
        &self.chains
    }

    /// The memory of `chains`, in order.
    pub fn slices(&self) -> impl Iterator<Item = VolatileSlice<'a>> {
        self.slices.iter().map(|slice| slice.bytes)
    }

    /// One of those.
    #[inline]
    pub fn slice(&self, index: usize) -> VolatileSlice<'a> {
        self.slices[index].bytes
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
        if self.is_open()
            && let Err(fault) = self.try_pop(count.min(usize::from(self.size()) - before))
        {
            self.context.fail(self.vring, fault);
        }
        self.chains.len() - before
    }

    fn is_open(&self) -> bool {
        self.is_in_service() && !self.blocked
    }

    fn try_pop(&mut self, count: usize) -> Result<(), Fault> {
        let mut next = self.next_avail();
        let available = self.avail_index().wrapping_sub(next);
        if available > self.size {
            return Err(Fault::IndexJump);
        }
        for _ in 0..count.min(available.into()) {
            if self.slices.len() >= MAX_HELD_SLICES {
                break;
            }
            let head = self.head(next);
            let chain = match self.walker.walk(head, &mut self.slices) {
                Ok(chain) => chain,
                Err(NoChain::BadHead) => return Err(Fault::BadHead(head)),
                Err(NoChain::Miss) => {
                    self.block();
                    break;
                }
            };
            // A bad chain to read is one frame to drop. One to write cannot be completed at all.
            if let (Some(error), Access::Write(_)) = (chain.error, self.walker.access) {
                return Err(Fault::Chain(error));
            }
            self.chains.push_back(chain);
            next = next.wrapping_add(1);
        }
        Ok(())
    }

    /// Also walks the chains after the next one, only to record their misses.
    #[cold]
    fn block(&mut self) {
        self.blocked = true;
        let (next, mut unused) = (self.next_avail(), VecDeque::new());
        let count = self.avail_index().wrapping_sub(next).min(LOOK_AHEAD);
        for ahead in (1..count).take_while(|_| !self.context.misses.is_full()) {
            let _ = self.walker.walk(self.head(next.wrapping_add(ahead)), &mut unused);
            unused.clear();
        }
        self.context.set_blocked(true);
    }

    #[inline]
    fn head(&self, index: u16) -> u16 {
        self.avail.get(usize::from(index) & self.mask()).unwrap_or(u16::MAX)
    }

    /// Fills `singles` with the next chains, up to `count`, for as long as each is a [`Single`]
    /// that `suits`. They stay available. Returns false if it has left any chain that `pop` might take.
    #[inline(never)]
    pub fn peek_singles(
        &mut self,
        count: usize,
        singles: &mut Vec<Single<'a>>,
        suits: impl Fn(&Single<'a>) -> bool,
    ) -> bool {
        singles.clear();
        let available = self.avail_index().wrapping_sub(self.next_used);
        let writes_log = self.is_logged() && self.walker.access != Access::Read;
        let in_service = available <= self.size && self.is_open();
        if !self.chains.is_empty() || writes_log || !in_service {
            return false;
        }
        let (Some(avail), Some(table), Some(_)) =
            (self.avail.whole(), self.walker.table.whole(), self.used.whole())
        else {
            return false;
        };
        let (mask, next) = (avail.len() - 1, usize::from(self.next_used));
        for index in next..next + count.min(available.into()) {
            let head = avail.load(index & mask);
            let first = (usize::from(head) < table.len()).then(|| table.load(head.into()));
            let single = first.and_then(|first| self.walker.single(head, first));
            let Some(single) = single.filter(&suits) else { return false };
            singles.push(single);
        }
        true
    }

    /// Completes the first of those, each with its head and the bytes written to it.
    #[inline]
    pub fn complete_singles(&mut self, singles: impl Iterator<Item = (u16, usize)>) {
        let Some(used) = self.used.whole() else { return };
        let (mask, mut next) = (used.len() - 1, self.next_used);
        for (head, written) in singles {
            used.store(usize::from(next) & mask, used_element(head, written));
            next = next.wrapping_add(1);
        }
        self.next_used = next;
    }

    /// It turns an index into a place in either ring, whose size is a power of two.
    fn mask(&self) -> usize {
        usize::from(self.size) - 1
    }

    /// Copies `bytes` to the start of the oldest chains.
    #[inline]
    pub fn fill(&self, mut bytes: VolatileSlice<'_>) {
        for slice in &self.slices {
            bytes.copy_to_volatile_slice(slice.bytes);
            match bytes.offset(slice.bytes.len()) {
                Ok(rest) if !rest.is_empty() => bytes = rest,
                _ => break,
            }
        }
    }

    /// Writes the first byte of one of the slices.
    pub(super) fn store(&self, slice: usize, byte: u8) {
        let GuestSlice { address, bytes } = self.slices[slice];
        bytes.copy_from(&[byte]);
        self.context.log.iter().for_each(|(log, _)| log.mark(address, 1));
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
    #[inline]
    pub fn complete(&mut self, written: usize) -> usize {
        let Some(chain) = self.chains.pop_front() else { return written };
        let len = written.min(chain.len);
        if let Some((log, _)) = self.context.log {
            self.mark_buffers(log, len);
        }
        for _ in 0..chain.slices {
            self.slices.pop_front();
        }
        self.used.set(usize::from(self.next_used) & self.mask(), used_element(chain.head, len));
        self.next_used = self.next_used.wrapping_add(1);
        written - len
    }

    /// Logs the first `len` bytes of the slices as written.
    #[cold]
    fn mark_buffers(&self, log: &DirtyLog, mut len: usize) {
        let mut slices = self.slices.iter();
        while let (1.., Some(slice)) = (len, slices.next()) {
            log.mark(slice.address, len.min(slice.bytes.len()));
            len = len.saturating_sub(slice.bytes.len());
        }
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

    /// The chains that are held, and those that the guest says are available.
    pub fn backlog(&self) -> usize {
        self.chains.len().max(self.avail_index().wrapping_sub(self.next_used).into())
    }

    /// The available index up to which chains have been popped.
    pub fn next_avail(&self) -> u16 {
        // A ring's size fits.
        self.next_used.wrapping_add(self.chains.len().try_into().unwrap_or(u16::MAX))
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
        self.published == 0 && self.used.get(0) == Some(0)
    }

    /// Whether the guest's side of the ring is blank, as it is when we see a private copy of it.
    pub fn looks_untouched(&self) -> bool {
        self.avail_index() == 0
            && self.walker.table.get(0).is_some_and(|raw| descriptor(raw).addr().0 == 0)
    }

    /// Asks for a kick once `count` chains follow index `seen`. Returns true if they already do.
    pub fn request_kick(&mut self, seen: u16, count: u16) -> bool {
        self.kick_requested = true;
        let there = self.notifications.request_kick(seen, count);
        self.mark_used_ring();
        there && self.is_open()
    }

    pub fn suppress_kicks(&mut self) {
        if std::mem::take(&mut self.kick_requested) {
            self.notifications.suppress_kicks();
            self.mark_used_ring();
        }
    }

    #[inline]
    fn mark_used_ring(&self) {
        match self.context.log {
            None => {}
            // QEMU gives the device's address then, and yet reads the log by the guest's.
            Some((log, _)) if self.context.memory.iotlb.is_some() => {
                let pieces = &self.used.area().pieces;
                pieces.iter().for_each(|piece| log.mark(piece.address, piece.bytes.len()));
            }
            Some((log, address)) => log.mark(address, used_ring_len(self.size)),
        }
    }
}

impl Drop for Ring<'_> {
    /// Hands back the chains that were not completed, and leaves kicks on for whoever is next.
    fn drop(&mut self) {
        self.publish();
        self.vring.get_queue_mut().set_next_avail(self.next_used);
        self.request_kick(self.next_used, 1);
    }
}
