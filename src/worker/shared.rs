//! What a worker and the control thread both see.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::flow::Health;
use crate::stats::PairStats;
use crate::tap::Shedding;

/// How a pair's guest is doing, and what the kernel should do with its frames.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub health: Health,
    pub shedding: Option<Shedding>,
    /// Large frames should be cut up before they enter the TAP's ring.
    pub wants_segments: bool,
}

pub struct Shared {
    pub stats: PairStats,
    /// Tells the worker to let go of its plan.
    pub doorbell: EventFd,
    /// Tells the control thread to look at the rest.
    news: Arc<EventFd>,
    /// Locked only when it changes.
    status: Mutex<Status>,
    ended: AtomicBool,
}

impl Shared {
    pub fn new(news: Arc<EventFd>) -> io::Result<Self> {
        Ok(Self {
            stats: PairStats::default(),
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            news,
            status: Mutex::default(),
            ended: AtomicBool::new(false),
        })
    }

    pub fn ring_doorbell(&self) {
        signal(&self.doorbell);
    }

    pub fn set_status(&self, status: Status) {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = status;
        signal(&self.news);
    }

    pub fn status(&self) -> Status {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_ended(&self) {
        self.ended.store(true, Ordering::Release);
        signal(&self.news);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }
}

fn signal(event: &EventFd) {
    event.write(1).expect("an eventfd of ours is far from full");
}
