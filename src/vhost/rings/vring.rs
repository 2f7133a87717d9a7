//! One ring: the parts that the front end has sent, and the [`State`] that they have put it in.
//!
//! Invariant: after [`Vring::advance`], the ring is started exactly if it lacks nothing.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use vhost_user_backend::{VringMutex, VringT};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use super::state::{Event, State};
use crate::ring::{DirtyLog, Misses, area_lens};
use crate::vhost::descriptors::{event_fd, notifier, notify};
use crate::vhost::error::ProtocolError;
use crate::vhost::features::Features;
use crate::vhost::memory::MemoryTable;
use crate::worker::{RingConfig, RingId};

/// Virtio 1.2, 2.7: the most entries of a split virtqueue.
const MAX_SIZE: u16 = 32_768;

/// Something without which a ring cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Part {
    #[strum(to_string = "the features (SET_FEATURES)")]
    Features,
    #[strum(to_string = "the log of the migration (SET_LOG_BASE)")]
    Log,
    #[strum(to_string = "its size (SET_VRING_NUM)")]
    Size,
    #[strum(to_string = "its addresses (SET_VRING_ADDR)")]
    Addresses,
    #[strum(to_string = "shared memory at its addresses \
                         (in QEMU, -object memory-backend-memfd,share=on)")]
    Memory,
    #[strum(to_string = "its kick descriptor (SET_VRING_KICK)")]
    Kick,
}

/// The parts that all rings share.
#[derive(Clone, Copy)]
pub struct Common<'s> {
    pub features: Option<Features>,
    pub memory: &'s MemoryTable,
    pub log: Option<&'s Arc<DirtyLog>>,
}

impl Common<'_> {
    fn has(&self, feature: Features) -> bool {
        self.features.unwrap_or_default().contains(feature)
    }

    /// "A vring address description": with an IOMMU, the front end sends the device's own.
    fn device_address(&self, sent: u64) -> Option<u64> {
        if self.has(Features::ACCESS_PLATFORM) { Some(sent) } else { self.memory.translate(sent) }
    }

    /// "Ring states": features without protocol features enable all rings.
    pub fn enables_all_rings(&self) -> bool {
        self.features.is_some() && !self.has(Features::PROTOCOL_FEATURES)
    }
}

/// Where the descriptor table, the available ring and the used ring are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Areas {
    /// In the front end's address space. The memory that holds them has not been shared yet.
    FrontEnd([u64; 3]),
    /// As the device sees them: in the guest's, unless there is an IOMMU.
    Guest([u64; 3]),
}

/// What SET_VRING_NUM and SET_VRING_ADDR have said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub size: Option<u16>,
    pub areas: Option<Areas>,
    /// Where the used ring is in the dirty log, if not at its guest address.
    pub log_address: Option<u64>,
}

/// A ring that has all its parts. Its worker holds the lock of `queue` while it runs.
pub(super) struct Started {
    id: RingId,
    pub queue: VringMutex,
    misses: Arc<Misses>,
    layout: (u16, [u64; 3]),
}

/// A method that may start or stop it, or that looks at its queue, needs its worker paused.
#[derive(Default)]
pub struct Vring {
    pub(super) state: State,
    pub(super) layout: Layout,
    /// The layout that it had when it was stopped. A kick descriptor alone resumes it there.
    pub(super) stopped: Layout,
    /// It holds only until the ring runs, which it does from its used index.
    pub(super) base: u16,
    pub(super) kick: Option<Arc<File>>,
    pub(super) call: Option<File>,
    pub(super) error_fd: Option<Arc<File>>,
    pub(super) started: Option<Started>,
    /// The front end has worked on it since it was last stopped or checked for what it lacks.
    pub(super) unchecked: bool,
}

impl Vring {
    pub fn state(&self) -> State {
        self.state
    }

    pub fn kick(&self) -> Option<&Arc<File>> {
        self.kick.as_ref()
    }

    /// It has them while it is started.
    pub fn misses(&self) -> Option<&Arc<Misses>> {
        self.started.as_ref().map(|started| &started.misses)
    }

    /// Whether it has none of its own parts.
    pub(super) fn is_blank(&self) -> bool {
        self.layout == Layout::default() && self.kick.is_none()
    }

    /// The guest's addresses of its areas, now or when it was stopped.
    pub(super) fn location(&self) -> Option<[u64; 3]> {
        match self.layout.areas.or(self.stopped.areas)? {
            Areas::Guest(addresses) => Some(addresses),
            Areas::FrontEnd(_) => None,
        }
    }

    /// Whether it is started, and some of its areas are in that range of the device's addresses.
    pub fn lies_in(&self, range: &Range<u64>) -> bool {
        self.started.as_ref().is_some_and(|Started { layout: (size, starts), .. }| {
            let mut areas = starts.iter().zip(area_lens(*size));
            areas.any(|(start, len)| {
                *start < range.end && range.start < start.saturating_add(len as u64)
            })
        })
    }

    pub fn set_size(&mut self, size: u32) -> Result<(), ProtocolError> {
        let valid = u16::try_from(size).ok().filter(|size| size.is_power_of_two());
        let size = Some(valid.ok_or(ProtocolError::RingSize(size))?);
        // With another size, a ring in use would reach beyond its areas. It is being set up anew.
        if self.state.is_processed() && self.layout.size != size {
            self.kick = None;
        }
        (self.layout.size, self.unchecked) = (size, true);
        Ok(())
    }

    /// Allowed while the ring runs, which is how logging is switched on ("Migration").
    pub fn set_addresses(&mut self, addresses: [u64; 3], log_address: Option<u64>) {
        let areas = Some(Areas::FrontEnd(addresses));
        (self.layout, self.unchecked) = (Layout { areas, log_address, ..self.layout }, true);
    }

    pub fn set_base(&mut self, base: u32) -> Result<(), ProtocolError> {
        self.base = base.try_into().map_err(|_| ProtocolError::RingBase(base))?;
        self.started.iter().for_each(|started| started.queue.set_queue_next_avail(self.base));
        Ok(())
    }

    /// A ring that had a kick descriptor starts anew with this one.
    pub fn set_kick(&mut self, kick: Option<File>) -> Result<(), ProtocolError> {
        let mut kick = event_fd(kick.ok_or(ProtocolError::NoKick)?)?;
        // A worker polls a ring when it starts, so a kick from before that says nothing.
        let _ = kick.read(&mut [0; 8]);
        self.stop();
        (self.layout, self.kick) = (std::mem::take(&mut self.stopped), Some(kick.into()));
        self.unchecked = true;
        Ok(())
    }

    pub fn set_call(&mut self, call: Option<File>) -> Result<(), ProtocolError> {
        self.call = call.map(notifier).transpose()?;
        if let Some(started) = &self.started {
            started.queue.set_call(self.call.as_ref().map(copy).transpose()?);
        }
        // QEMU sends the real descriptor after the start, so interrupts may have gone astray.
        self.call.iter().filter(|_| self.state.is_processed()).for_each(notify);
        Ok(())
    }

    pub fn set_error_fd(&mut self, file: Option<File>) -> Result<(), ProtocolError> {
        self.error_fd = file.map(notifier).transpose()?.map(Arc::new);
        Ok(())
    }

    /// Returns the index at which the ring would go on.
    pub fn stop(&mut self) -> u16 {
        self.drop_queue();
        let (new, old) = (std::mem::take(&mut self.layout), self.stopped);
        let addresses = if new.areas.is_some() { new } else { old };
        self.stopped = Layout { size: new.size.or(old.size), ..addresses };
        (self.kick, self.unchecked) = (None, false);
        self.base
    }

    /// Keeps it from resuming where it was stopped.
    pub(super) fn forget_stopped_layout(&mut self) {
        self.stopped = Layout::default();
    }

    pub(super) fn enable(&mut self) {
        self.apply(Event::Enable { started: self.started.is_some() });
    }

    pub(super) fn apply(&mut self, event: Event) {
        let (before, after) = (self.state, self.state.after(event));
        self.state = after;
        // The last backend may have died between publishing and interrupting.
        if after == State::Running && before != after {
            self.call.iter().for_each(notify);
        }
    }

    /// Gives a ring that was put out of service another chance.
    pub fn clear_fault(&self) {
        self.started.iter().for_each(|started| started.queue.set_queue_ready(true));
    }

    /// The parts that it lacks.
    pub fn missing(&self, common: Common<'_>) -> Vec<Part> {
        let parts = [
            (Part::Features, common.features.is_none()),
            // When rings start during a migration, the log comes after them.
            (Part::Log, common.has(Features::LOG_ALL) && common.log.is_none()),
            (Part::Size, self.layout.size.is_none()),
            (Part::Addresses, self.layout.areas.is_none()),
            (Part::Memory, matches!(self.layout.areas, Some(Areas::FrontEnd(_)))),
            (Part::Kick, self.kick.is_none()),
        ];
        parts.into_iter().filter_map(|(part, missing)| missing.then_some(part)).collect()
    }

    /// Starts or stops it, as its parts now demand. With another layout it is another ring.
    pub(super) fn advance(&mut self, common: Common<'_>) -> Result<(), ProtocolError> {
        if let Some(Areas::FrontEnd(addresses)) = self.layout.areas
            && let [Some(table), Some(avail), Some(used)] =
                addresses.map(|address| common.device_address(address))
        {
            self.layout.areas = Some(Areas::Guest([table, avail, used]));
        }
        let complete = self.missing(common).is_empty();
        let layout = self.layout.size.zip(self.location()).filter(|_| complete);
        if layout == self.started.as_ref().map(|started| started.layout) {
            return Ok(());
        }
        self.drop_queue();
        self.unchecked = true;
        if let Some(layout) = layout {
            self.started = Some(self.build_queue(layout)?);
            self.apply(Event::Start);
        }
        Ok(())
    }

    fn build_queue(&self, layout: (u16, [u64; 3])) -> Result<Started, ProtocolError> {
        let (size, [table, avail, used]) = layout;
        // The queue's own view of memory stays empty: each `PairConfig` carries the current one.
        let queue = VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), MAX_SIZE)
            .expect("a valid size");
        queue.set_queue_size(size);
        queue.set_queue_info(table, avail, used).map_err(|_| ProtocolError::RingAlignment)?;
        queue.set_queue_next_avail(self.base);
        queue.set_queue_ready(true);
        queue.set_kick(self.kick.as_deref().map(copy).transpose()?);
        queue.set_call(self.call.as_ref().map(copy).transpose()?);
        let misses = Misses::new(self.kick.clone()).into();
        Ok(Started { id: RingId::unique(), queue, misses, layout })
    }

    fn drop_queue(&mut self) {
        if let Some(started) = self.started.take() {
            self.base = started.queue.queue_next_avail();
            self.apply(Event::Stop);
        }
    }

    /// What a worker needs to process it, if it may.
    pub fn config(&self, common: Common<'_>) -> Option<RingConfig> {
        let Started { id, queue, misses, layout: (_, [.., used]) } =
            self.started.as_ref().filter(|_| self.state.is_processed())?;
        queue.set_queue_event_idx(common.has(Features::EVENT_IDX));
        let log = common.log.filter(|_| common.has(Features::LOG_ALL));
        Some(RingConfig {
            id: *id,
            vring: queue.clone(),
            misses: misses.clone(),
            error_fd: self.error_fd.clone(),
            log: log.map(|log| (log.clone(), self.layout.log_address.unwrap_or(*used))),
        })
    }
}

fn copy(file: &File) -> Result<File, ProtocolError> {
    file.try_clone().map_err(ProtocolError::Descriptor)
}
