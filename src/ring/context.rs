//! What a ring needs besides its own state, and how it is put out of service.

use std::fs::File;
use std::io::Write;

use nix::sys::eventfd::EventFd;
use vhost_user_backend::VringState;
use virtio_queue::QueueT;

use super::address_space::DeviceMemory;
use super::chain::{Access, ChainError};
use super::dirty::DirtyLog;
use super::misses::Misses;
use crate::logging::LogLimiter;
use crate::stats::{Counter, QueueStats};

/// Why a ring is put out of service.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("its areas overlap, or are not within shared memory")]
    Layout,
    #[error("the available index jumped by more than the ring's size")]
    IndexJump,
    #[error("a chain starts at descriptor {0}, beyond the table")]
    BadHead(u16),
    #[error(transparent)]
    Chain(ChainError),
    #[error("the front end has not answered the IOTLB miss at {0:#x}; has the guest mapped that?")]
    Unanswered(u64),
}

/// Whom a worker's ring tells of its misses.
#[derive(Clone, Copy)]
pub struct MissReport<'a> {
    /// Wakes the control thread, which has them resolved.
    pub control_event: &'a EventFd,
    pub blocked_ns: &'a Counter,
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub name: &'static str,
    pub memory: &'a DeviceMemory,
    pub misses: &'a Misses,
    /// The control thread's own ring needs none.
    pub miss_report: Option<MissReport<'a>>,
    pub access: Access,
    /// The dirty log, and the address under which the used ring appears in it.
    pub log: Option<(&'a DirtyLog, u64)>,
    pub error_fd: Option<&'a File>,
    pub stats: &'a QueueStats,
    pub warnings: &'a LogLimiter,
}

impl Context<'_> {
    #[cold]
    pub(super) fn fail(&self, vring: &mut VringState, fault: Fault) {
        vring.get_queue_mut().set_ready(false);
        self.warnings.warn(format_args!("{} ring stopped until it is reset: {fault}", self.name));
        self.stats.faults.add(1);
        if let Some(mut error_fd) = self.error_fd {
            // A front end that does not listen has the log line.
            let _ = error_fd.write(&1_u64.to_ne_bytes());
        }
    }

    pub(super) fn set_blocked(&self, blocked: bool) {
        let waited = self.misses.set_blocked(blocked);
        let Some(report) = self.miss_report else { return };
        report.blocked_ns.add_time(waited);
        if self.misses.has_new() {
            // A descriptor that is full has a wake-up pending.
            let _ = report.control_event.write(1);
        }
    }

    /// Fails a ring one of whose misses the control thread has given up.
    pub(super) fn check_misses(&self, vring: &mut VringState) {
        if let Some(address) = self.misses.take_unanswered()
            && vring.get_queue().ready()
        {
            self.fail(vring, Fault::Unanswered(address));
        }
    }
}
