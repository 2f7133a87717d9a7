//! The receiving side of a post-copy migration, in which the guest runs here before its memory has
//! come ("Migration"). The front end sends POSTCOPY_ADVISE when a migration starts, POSTCOPY_LISTEN
//! when it turns to post-copy, and POSTCOPY_END when all pages are there. QEMU sends each once for
//! each pair, which is why the `vhost` crate cannot handle them.
//!
//! Invariant: from LISTEN to END every mapping of the guest's memory is registered with the
//! userfaultfd. Touching a missing page of any other would give the guest a page of zeros.

mod early_replies;
mod pager;

use std::io;
use std::sync::Arc;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, MmapRegion};

pub use self::early_replies::EarlyReplies;
pub use self::pager::Pager;
use super::error::ProtocolError;
use crate::ring::Misses;
use crate::sys::Userfault;

#[derive(Default)]
pub struct Postcopy {
    /// There is none where the host does not allow userfaultfd.
    pager: Option<Pager>,
    /// From ADVISE to END. QEMU sends no END for a migration that never turned to post-copy.
    migration: Option<Migration>,
}

struct Migration {
    userfault: Userfault,
    listening: bool,
    registered: Vec<Arc<MmapRegion>>,
    /// The front end has been told of a mapping, and has not yet said that it can serve faults there.
    unconfirmed: bool,
    early_replies: EarlyReplies,
}

impl Postcopy {
    pub fn new(pager: Option<Pager>) -> Self {
        Self { pager, migration: None }
    }

    pub fn is_offered(&self) -> bool {
        self.pager.is_some()
    }

    /// Whether the front end has this process's userfaultfd.
    pub fn is_advised(&self) -> bool {
        self.migration.is_some()
    }

    pub fn is_listening(&self) -> bool {
        self.migration.as_ref().is_some_and(|migration| migration.listening)
    }

    fn listening(&mut self) -> Option<&mut Migration> {
        self.migration.as_mut().filter(|migration| migration.listening)
    }

    pub fn early_replies(&mut self) -> Option<&mut EarlyReplies> {
        self.listening().map(|migration| &mut migration.early_replies)
    }

    /// Returns the descriptor for the reply. Only the last one is used: QEMU asks for its first
    /// pair last, and that is the first to learn where the mappings are.
    pub fn advise(&mut self) -> Result<&Userfault, ProtocolError> {
        if self.is_listening() || !self.is_offered() {
            return Err(ProtocolError::OutOfTurn);
        }
        let userfault = Userfault::new().map_err(ProtocolError::Userfault)?;
        let earlier = self.migration.take().map(|migration| migration.early_replies);
        let early_replies = earlier.unwrap_or_default().with_another_pair();
        let (listening, unconfirmed, registered) = Default::default();
        let migration = Migration { userfault, listening, registered, unconfirmed, early_replies };
        Ok(&self.migration.insert(migration).userfault)
    }

    pub fn listen(&mut self, memory: &GuestMemoryMmap) -> Result<(), ProtocolError> {
        self.migration.as_mut().ok_or(ProtocolError::OutOfTurn)?.listening = true;
        self.memory_changed(memory)
    }

    /// All workers must be paused.
    pub fn memory_changed(&mut self, memory: &GuestMemoryMmap) -> Result<(), ProtocolError> {
        let changed = self.listening().map(|migration| migration.follow(memory));
        changed.unwrap_or(Ok(())).map_err(ProtocolError::Userfault)
    }

    pub fn set_confirmed(&mut self, confirmed: bool) {
        self.migration.iter_mut().for_each(|migration| migration.unconfirmed = !confirmed);
    }

    pub fn end(&mut self) -> Result<(), ProtocolError> {
        if let Some(Migration { userfault, registered, .. }) = &mut self.migration {
            let unregister = |mapping: &Arc<MmapRegion>| userfault.unregister(mapping);
            registered.iter().try_for_each(unregister).map_err(ProtocolError::Userfault)?;
            registered.clear();
        }
        self.migration = None;
        Ok(())
    }

    /// Has a page fetched, and then its miss resolved. Returns false if that has to wait.
    pub fn fetch(&self, memory: Arc<GuestMemoryMmap>, address: u64, misses: &Arc<Misses>) -> bool {
        self.migration.as_ref().is_none_or(|migration| !migration.unconfirmed)
            && self.pager.as_ref().is_some_and(|pager| pager.fetch(memory, address, misses.clone()))
    }
}

impl Migration {
    /// Registers the mappings that are new, and abandons those that have gone.
    fn follow(&mut self, memory: &GuestMemoryMmap) -> io::Result<()> {
        let present = Vec::from_iter(memory.iter().map(|region| region.get_mmap()));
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
