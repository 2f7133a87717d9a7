//! The receiving side of a post-copy migration, in which the guest runs here before its memory has
//! come ("Migration"). The front end sends POSTCOPY_ADVISE when a migration starts, POSTCOPY_LISTEN
//! when it turns to post-copy, and POSTCOPY_END when all pages are there. QEMU sends each once for
//! each pair, which is why the `vhost` crate cannot handle them.
//!
//! A backend that starts in the middle of that gets none of the earlier messages, and the front end
//! no longer serves its faults. It learns of the migration from the [`Marker`], and waits for each
//! missing page until the migration brings that by itself.
//!
//! Invariant: while pages may be missing, every mapping of the guest's memory is registered with a
//! userfaultfd. Touching a missing page of any other would give the guest a page of zeros.

mod early_replies;
mod marker;
mod pager;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, MmapRegion};

pub use self::early_replies::EarlyReplies;
pub use self::marker::Marker;
use self::marker::Record;
use self::pager::Pager;
use super::error::ProtocolError;
use super::memory::{FileId, MemoryTable, file_id};
use crate::ring::Misses;
use crate::sys::Userfault;

/// The time between two looks at whether all pages have come.
const COUNT_INTERVAL: Duration = Duration::from_millis(500);
/// The most descriptors that QEMU takes with one message.
const PLACEHOLDERS: usize = 16;

/// What the backend has for post-copy migrations.
#[derive(Clone)]
pub struct PostcopySupport {
    /// There is none where post-copy is not offered.
    pager: Option<Pager>,
    /// There is none where no front end can reconnect.
    marker: Option<Marker>,
    /// A descriptor that is never readable.
    placeholder: Arc<EventFd>,
}

impl PostcopySupport {
    /// It must be made before the sandbox closes.
    pub fn new(is_offered: bool, marker: Option<Marker>) -> io::Result<Self> {
        let pager = if is_offered { Some(Pager::spawn()?) } else { None };
        Ok(Self { pager, marker, placeholder: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into() })
    }
}

pub struct Postcopy {
    support: PostcopySupport,
    /// The front end's process.
    pub front_end: i32,
    /// Up to END. QEMU sends none for a migration that never turned to post-copy.
    migration: Option<Migration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The front end has this process's userfaultfd, and no page is missing that a ring could use.
    Advised,
    /// The front end fetches each page on which the backend faults.
    Listening,
    /// The migration began under another backend, so the front end does not see this one's faults.
    Resumed { next_count: Instant, was_complete: bool },
}

struct Migration {
    userfault: Userfault,
    stage: Stage,
    /// The files of the memory that the guest had when its card started. What is plugged in later
    /// lacks no page, and QEMU would crash if it were asked for one.
    migrated: Vec<FileId>,
    registered: Vec<Arc<MmapRegion>>,
    /// The front end has been told of a mapping, and has not yet said that it can serve faults there.
    unconfirmed: bool,
    early_replies: EarlyReplies,
    /// How many `take_placeholders` has yet to return.
    placeholders: usize,
}

impl Postcopy {
    pub fn new(support: PostcopySupport) -> Self {
        Self { support, front_end: 0, migration: None }
    }

    pub fn is_offered(&self) -> bool {
        self.support.pager.is_some()
    }

    fn stage(&self) -> Option<Stage> {
        self.migration.as_ref().map(|migration| migration.stage)
    }

    pub fn is_advised(&self) -> bool {
        self.stage() == Some(Stage::Advised)
    }

    pub fn is_listening(&self) -> bool {
        self.stage() == Some(Stage::Listening)
    }

    pub fn is_resumed(&self) -> bool {
        matches!(self.stage(), Some(Stage::Resumed { .. }))
    }

    pub fn pages_may_be_missing(&self) -> bool {
        self.is_listening() || self.is_resumed()
    }

    pub fn early_replies(&mut self) -> Option<&mut EarlyReplies> {
        let listening = self.migration.as_mut().filter(|it| it.stage == Stage::Listening);
        listening.map(|migration| &mut migration.early_replies)
    }

    /// Returns the descriptor for the reply. Only the last one is used: QEMU asks for its first
    /// pair last, and that is the first to learn where the mappings are.
    pub fn advise(&mut self, pairs: usize) -> Result<&Userfault, ProtocolError> {
        if self.pages_may_be_missing() || !self.is_offered() {
            return Err(ProtocolError::OutOfTurn);
        }
        let mut migration = Migration::new(Stage::Advised)?;
        if let Some(earlier) = &self.migration {
            migration.early_replies = earlier.early_replies.clone();
        }
        migration.early_replies.add_pair(pairs);
        Ok(&self.migration.insert(migration).userfault)
    }

    /// Without an ADVISE before it, that has gone to an earlier backend.
    pub fn listen(&mut self, table: &MemoryTable) -> Result<(), ProtocolError> {
        match &mut self.migration {
            Some(migration) if migration.stage == Stage::Advised => {
                migration.stage = Stage::Listening;
            }
            Some(_) => {}
            None => _ = self.resume()?,
        }
        self.memory_changed(table, false)
    }

    fn resume(&mut self) -> Result<&mut Migration, ProtocolError> {
        if !self.is_offered() {
            return Err(ProtocolError::NoUserfault);
        }
        let stage = Stage::Resumed { next_count: Instant::now(), was_complete: false };
        Ok(self.migration.insert(Migration::new(stage)?))
    }

    /// All workers must be paused.
    pub fn memory_changed(
        &mut self,
        table: &MemoryTable,
        card_has_run: bool,
    ) -> Result<(), ProtocolError> {
        if self.migration.is_none() && self.is_marked(table)? {
            self.resume()?.placeholders = PLACEHOLDERS;
        }
        let Some(migration) = self.migration.as_mut().filter(|it| it.stage != Stage::Advised)
        else {
            return Ok(());
        };
        if !card_has_run || migration.migrated.is_empty() {
            migration.migrated = table.regions().filter_map(|(_, it)| file_id(it)).collect();
        }
        migration.follow(&table.memory()).map_err(ProtocolError::Userfault)?;
        self.mark(Some(Record::new(self.front_end, table)));
        Ok(())
    }

    /// The front end has hung up, and so has ended. A record without its memory might otherwise be
    /// taken for the next one's.
    pub fn forget_front_end(&self, table: &MemoryTable) {
        if self.pages_may_be_missing() && table.len() == 0 {
            self.mark(None);
        }
    }

    fn is_marked(&self, table: &MemoryTable) -> Result<bool, ProtocolError> {
        let Some(marker) = &self.support.marker else { return Ok(false) };
        let record = marker.read().map_err(ProtocolError::Marker)?;
        Ok(record.is_some_and(|record| record.is_about(self.front_end, table)))
    }

    /// A failure must not stop the migration, which by now cannot be undone.
    fn mark(&self, record: Option<Record>) {
        if let Some(Err(error)) = self.support.marker.as_ref().map(|marker| marker.write(record)) {
            log::error!("cannot note the state of the post-copy migration: {error}");
        }
    }

    /// Returns descriptors for the front end, once after it has reconnected in a migration.
    ///
    /// QEMU has then closed the earlier backend's userfaultfds, and `postcopy_ram_fault_thread` goes
    /// on polling their numbers. It prints an error for each poll, megabytes a second, and would
    /// read from any file that gets such a number. QEMU keeps the descriptors that come with a reply,
    /// and the kernel gives them the lowest numbers that are free.
    pub fn take_placeholders(&mut self) -> Vec<BorrowedFd<'_>> {
        let Some(migration) = &mut self.migration else { return Vec::new() };
        let count = std::mem::take(&mut migration.placeholders);
        vec![self.support.placeholder.as_fd(); count]
    }

    pub fn set_confirmed(&mut self, confirmed: bool) {
        self.migration.iter_mut().for_each(|migration| migration.unconfirmed = !confirmed);
    }

    /// All workers must be paused.
    pub fn end(&mut self) -> Result<(), ProtocolError> {
        // A backend that has started since LISTEN knows nothing of it while the card is stopped.
        let record = self.support.marker.as_ref().and_then(|marker| marker.read().ok()?);
        if self.pages_may_be_missing() || record.is_some_and(|it| it.is_of(self.front_end)) {
            self.mark(None);
        }
        if let Some(Migration { userfault, registered, .. }) = &mut self.migration {
            let unregister = |mapping: &Arc<MmapRegion>| userfault.unregister(mapping);
            registered.iter().try_for_each(unregister).map_err(ProtocolError::Userfault)?;
            registered.clear();
        }
        self.migration = None;
        Ok(())
    }

    /// When to call `has_all_pages`.
    pub fn next_count(&self) -> Option<Instant> {
        match self.stage()? {
            Stage::Resumed { next_count, .. } => Some(next_count),
            Stage::Advised | Stage::Listening => None,
        }
    }

    /// Whether a migration has ended, of which no END comes because no backend ran at that moment.
    /// The kernel counts a page just before it has filled that, so it takes two counts in a row.
    pub fn has_all_pages(&mut self, now: Instant) -> bool {
        let Some(Migration { stage, registered, .. }) = &mut self.migration else { return false };
        let Stage::Resumed { next_count, was_complete } = stage else { return false };
        if now < *next_count {
            return false;
        }
        *next_count = now + COUNT_INTERVAL;
        let complete = !registered.is_empty() && registered.iter().all(|it| has_no_hole(it));
        std::mem::replace(was_complete, complete) && complete
    }

    /// Has a page fetched, and then its miss resolved. Returns false if that cannot be done now.
    pub fn fetch(&self, memory: Arc<GuestMemoryMmap>, address: u64, misses: &Arc<Misses>) -> bool {
        let unconfirmed = self.migration.as_ref().is_some_and(|migration| migration.unconfirmed);
        if unconfirmed || self.is_resumed() {
            return false;
        }
        let pager = self.support.pager.as_ref();
        pager.is_some_and(|pager| pager.fetch(memory, address, misses.clone()))
    }
}

/// Whether all of the file behind `mapping` is allocated. stat(2) counts blocks of 512 bytes.
fn has_no_hole(mapping: &MmapRegion) -> bool {
    let file = mapping.file_offset().and_then(|source| source.file().metadata().ok());
    file.is_some_and(|file| file.blocks() >= file.len().div_ceil(512))
}

impl Migration {
    fn new(stage: Stage) -> Result<Self, ProtocolError> {
        Ok(Self {
            userfault: Userfault::new().map_err(ProtocolError::Userfault)?,
            stage,
            migrated: Vec::new(),
            registered: Vec::new(),
            unconfirmed: false,
            early_replies: EarlyReplies::default(),
            placeholders: 0,
        })
    }

    /// Registers the mappings that are new, and abandons those that have gone.
    fn follow(&mut self, memory: &GuestMemoryMmap) -> io::Result<()> {
        let mut present = Vec::from_iter(memory.iter().map(|region| region.get_mmap()));
        present.retain(|mapping| file_id(mapping).is_none_or(|id| self.migrated.contains(&id)));
        let among = |list: &[Arc<MmapRegion>], mapping: &Arc<MmapRegion>| {
            list.iter().any(|other| Arc::ptr_eq(other, mapping))
        };
        for gone in self.registered.extract_if(.., |mapping| !among(&present, mapping)) {
            self.userfault.abandon(&gone)?;
        }
        for mapping in present {
            if !among(&self.registered, &mapping) {
                self.userfault.register(&mapping)?;
                self.registered.push(mapping);
            }
        }
        Ok(())
    }
}

impl Drop for Migration {
    /// The front end has gone before the end, and the pager may still wait for it.
    fn drop(&mut self) {
        if let Err(error) = self.follow(&GuestMemoryMmap::new()) {
            log::warn!("cannot let go of the memory of a post-copy migration: {error}");
        }
    }
}
