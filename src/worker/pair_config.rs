//! All that a worker needs from the front end. It is fixed from a resume to the next pause.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vhost_user_backend::VringMutex;

use crate::card::Tenant;
use crate::logging::LogLimiter;
use crate::packet::Offloads;
use crate::rate_limit::Limits;
use crate::ring::{Access, Context, DeviceMemory, DirtyLog, Misses};
use crate::stats::QueueStats;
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
    pub misses: Arc<Misses>,
    pub error_fd: Option<Arc<File>>,
    /// During a migration, the log and the address of the used ring in it.
    pub log: Option<(Arc<DirtyLog>, u64)>,
}

impl RingConfig {
    /// What it is opened with.
    pub fn context<'a>(
        &'a self,
        memory: &'a DeviceMemory,
        access: Access,
        stats: &'a QueueStats,
        warnings: &'a LogLimiter,
    ) -> Context<'a> {
        let name = match access {
            Access::Write(_) => "RX",
            Access::Read => "TX",
            Access::Both => "control",
        };
        let log = self.log.as_ref().map(|(log, address)| (&**log, *address));
        let (misses, error_fd) = (&self.misses, self.error_fd.as_deref());
        Context { name, memory, misses, miss_report: None, access, log, error_fd, stats, warnings }
    }
}

/// The default has no rings: frames from the TAP wait.
#[derive(Default)]
pub struct PairConfig {
    pub memory: DeviceMemory,
    pub format: Format,
    pub rx: Option<RingConfig>,
    pub tx: Option<RingConfig>,
    /// The RX ring is disabled, so frames from the TAP do not wait for it.
    pub discard_rx: bool,
    /// The TX ring is started but disabled, so its frames are completed and not sent.
    pub discard_tx: bool,
    pub limits: Limits,
    pub send_buffer: SendBuffer,
    /// The TAP's qdisc cannot hold a backlog.
    pub short_qdisc: bool,
    pub tenant: Option<Arc<Tenant>>,
}
