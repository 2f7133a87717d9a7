//! What a worker and the control thread both see.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::stats::PairStats;

pub struct Shared {
    pub stats: PairStats,
    /// Tells the worker to let go of its plan.
    pub doorbell: EventFd,
    /// Tells the control thread to look at the rest.
    news: Arc<EventFd>,
    stalled: AtomicBool,
    ended: AtomicBool,
}

impl Shared {
    pub fn new(news: Arc<EventFd>) -> io::Result<Self> {
        Ok(Self {
            stats: PairStats::default(),
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            news,
            stalled: AtomicBool::new(false),
            ended: AtomicBool::new(false),
        })
    }

    pub fn ring_doorbell(&self) {
        signal(&self.doorbell);
    }

    pub fn set_stalled(&self, stalled: bool) {
        if self.is_stalled() != stalled {
            self.stalled.store(stalled, Ordering::Release);
            signal(&self.news);
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Ordering::Acquire)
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
