//! What a running worker and the control thread both see: its counters, and its [`Status`].
//!
//! A worker cannot change the TAP's filter or offloads itself, since those belong to the whole
//! device. It sets its status, and the control thread does that.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::ring::MissReport;
use crate::rx_policy::{Flood, Gso, Health};
use crate::stats::PairStats;
use crate::tap::EarlyDrop;

/// How a pair's guest is doing, and what the kernel should do with its frames.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub health: Health,
    pub early_drop: Option<EarlyDrop>,
    pub gso: Gso,
}

impl Status {
    /// The filter for these `floods`. The list is allocated anew only if it has changed.
    pub(super) fn early_drop_for(&self, floods: &[Flood]) -> Option<EarlyDrop> {
        let flows = floods.iter().map(|flood| &flood.sampling).filter(|flow| flow.drops());
        flows.clone().next()?;
        if let Some(EarlyDrop::Floods(known)) = &self.early_drop
            && flows.clone().eq(known.iter())
        {
            return Some(EarlyDrop::Floods(known.clone()));
        }
        Some(EarlyDrop::Floods(flows.cloned().collect()))
    }
}

pub struct Shared {
    pub stats: PairStats,
    /// Tells the worker to pause.
    pub pause_event: EventFd,
    /// Tells the control thread to look at the rest.
    status_event: Arc<EventFd>,
    /// Locked only when it changes.
    status: Mutex<Status>,
    ended: AtomicBool,
    /// The guest's last kick was for a ring that looks blank, as one in private memory does.
    pub kicked_blank_ring: AtomicBool,
}

impl Shared {
    pub fn new(status_event: Arc<EventFd>) -> io::Result<Self> {
        Ok(Self {
            stats: PairStats::default(),
            pause_event: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            status_event,
            status: Mutex::default(),
            ended: AtomicBool::new(false),
            kicked_blank_ring: AtomicBool::new(false),
        })
    }

    pub fn request_pause(&self) {
        signal(&self.pause_event);
    }

    pub fn set_status(&self, status: Status) {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = status;
        signal(&self.status_event);
    }

    pub fn miss_report(&self) -> MissReport<'_> {
        MissReport { control_event: &self.status_event, blocked_ns: &self.stats.blocked_ns }
    }

    pub fn status(&self) -> Status {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_ended(&self) {
        self.ended.store(true, Ordering::Release);
        signal(&self.status_event);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }
}

fn signal(event: &EventFd) {
    event.write(1).expect("an eventfd of ours is far from full");
}
