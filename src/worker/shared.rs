//! What a running worker and the control thread both see: its counters, and its [`Status`].
//!
//! A worker cannot change the TAP's filter or offloads itself, since those belong to the whole
//! device. It sets its status, and the control thread does that.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::rx_policy::{Decision, Filter, Gso, Health};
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
    /// Returns whether it has changed. `room` is the longest frame that the guest's buffers hold.
    pub(super) fn update(&mut self, decision: &Decision<'_>, room: impl FnOnce() -> usize) -> bool {
        let early_drop = match decision.filter {
            Filter::Oversize => Some(EarlyDrop::LongerThan(room())),
            Filter::Floods(floods) => {
                let flows = floods.iter().map(|flood| &flood.sampling).filter(|flow| flow.drops());
                match &self.early_drop {
                    Some(EarlyDrop::Floods(known)) if flows.clone().eq(known.iter()) => {
                        Some(EarlyDrop::Floods(known.clone()))
                    }
                    _ => flows.clone().next().map(|_| EarlyDrop::Floods(flows.cloned().collect())),
                }
            }
        };
        let status = Self { health: decision.gauges.health, early_drop, gso: decision.gso };
        std::mem::replace(self, status) != *self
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

    /// Has the control thread look at the rings' misses.
    pub fn report_misses(&self) {
        signal(&self.status_event);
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
