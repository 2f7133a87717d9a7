//! The dirty log of a live migration (vhost-user, "Migration"): one bit for each page of guest
//! memory that was written.
//!
//! Invariant: a page is marked after it has been written, and never before.

use std::sync::atomic::{AtomicU8, Ordering};

use vm_memory::{MmapRegion, VolatileMemory};

/// The protocol's page size, whatever the host's is.
const PAGE: u64 = 4096;

/// The front end's bitmap, mapped.
#[derive(Debug)]
pub struct DirtyLog(MmapRegion);

impl DirtyLog {
    pub fn new(bitmap: MmapRegion) -> Self {
        Self(bitmap)
    }

    pub fn bitmap(&self) -> &MmapRegion {
        &self.0
    }

    /// Marks bytes that have been written. The front end sizes the log, so it has no interest in
    /// pages beyond its end.
    #[cold]
    pub fn mark(&self, address: u64, len: usize) {
        let end = address.saturating_add(len as u64).div_ceil(PAGE);
        for page in address / PAGE..end {
            let offset = usize::try_from(page / 8).unwrap_or(usize::MAX);
            if let Ok(byte) = self.0.get_atomic_ref::<AtomicU8>(offset) {
                // Pairs with the front end's exchange of the byte before it copies the page.
                byte.fetch_or(1 << (page % 8), Ordering::Release);
            }
        }
    }
}
