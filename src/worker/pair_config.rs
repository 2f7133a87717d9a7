//! All that a worker needs from the front end. It is fixed from a resume to the next pause.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vhost_user_backend::VringMutex;
use vm_memory::GuestMemoryMmap;

use crate::packet::Offloads;
use crate::rate_limit::Limits;
use crate::ring::DirtyLog;
use crate::tap::SendBuffer;

/// How frames look in the guest's buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    /// 12 bytes, or 10 for a legacy driver without mergeable buffers.
    pub header_len: usize,
    pub mergeable: bool,
    pub offloads: Offloads,
    pub mtu: Option<u16>,
}

/// Tells one start of a ring from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingId(u64);

impl RingId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A ring that has been started.
pub struct RingConfig {
    pub id: RingId,
    pub vring: VringMutex,
    pub error_fd: Option<Arc<File>>,
    /// During a migration, the log and the address of the used ring in it.
    pub log: Option<(Arc<DirtyLog>, u64)>,
}

/// The default has no rings: frames from the TAP wait.
#[derive(Default)]
pub struct PairConfig {
    pub memory: Arc<GuestMemoryMmap>,
    pub format: Format,
    pub rx: Option<RingConfig>,
    pub tx: Option<RingConfig>,
    /// The RX ring is disabled, so frames from the TAP do not wait for it.
    pub discard_rx: bool,
    /// The TX ring is started but disabled, so its frames are completed and not sent.
    pub discard_tx: bool,
    pub limits: Limits,
    pub send_buffer: SendBuffer,
    /// The TAP has a tenant's filter, which no offloaded checksum may undo.
    pub filtered: bool,
}
