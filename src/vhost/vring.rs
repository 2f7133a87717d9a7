//! One ring, as the front end sets it up.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use nix::sys::statfs::{FsType, fstatfs};
use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use super::error::Violation;
use crate::ring::DirtyLog;
use crate::sys;
use crate::worker::{RingId, RingPlan};

const MAX_SIZE: u16 = 32_768;

/// Every method but the getters takes the ring's lock, so its worker must be paused.
pub struct Vring {
    state: VringMutex,
    sized: bool,
    /// Once the addresses are set, the one under which the used ring is logged.
    log_address: Option<u64>,
    started: Option<RingId>,
    /// What the front end last said, if anything.
    pub enabled: Option<bool>,
    error_fd: Option<Arc<File>>,
}

impl Default for Vring {
    fn default() -> Self {
        // The state's own view of memory stays empty: each plan carries the current one.
        let state = VringMutex::new(GuestMemoryAtomic::new(GuestMemoryMmap::new()), MAX_SIZE);
        Self {
            state: state.expect("a valid size"),
            sized: false,
            log_address: None,
            started: None,
            enabled: None,
            error_fd: None,
        }
    }
}

impl Vring {
    pub fn is_started(&self) -> bool {
        self.started.is_some()
    }

    pub fn set_size(&mut self, size: u32) -> Result<(), Violation> {
        self.require_stopped()?;
        let valid = u16::try_from(size).ok().filter(|size| size.is_power_of_two());
        self.state.set_queue_size(valid.ok_or(Violation::RingSize(size))?);
        self.sized = true;
        Ok(())
    }

    /// Allowed while the ring runs, which is how logging is switched on.
    pub fn set_addresses(
        &mut self,
        table: u64,
        avail: u64,
        used: u64,
        log: Option<u64>,
    ) -> Result<(), Violation> {
        self.state.set_queue_info(table, avail, used).map_err(|_| Violation::RingAlignment)?;
        self.log_address = Some(log.unwrap_or(used));
        Ok(())
    }

    pub fn set_base(&mut self, base: u32) -> Result<(), Violation> {
        self.require_stopped()?;
        self.state.set_queue_next_avail(base.try_into().map_err(|_| Violation::RingBase(base))?);
        Ok(())
    }

    pub fn start(&mut self, kick: Option<File>) -> Result<(), Violation> {
        if !self.sized || self.log_address.is_none() {
            return Err(Violation::RingIncomplete);
        }
        let mut kick = event_fd(kick.ok_or(Violation::NoKick)?)?;
        // A worker polls a ring when it starts, so a kick from before that says nothing.
        let _ = kick.read(&mut [0; 8]);
        self.state.set_kick(Some(kick));
        self.started = Some(RingId::unique());
        self.revive();
        // The last backend may have died between publishing and interrupting.
        let _ = self.state.signal_used_queue();
        Ok(())
    }

    /// Returns the index at which the ring would go on.
    pub fn stop(&mut self) -> u16 {
        self.started = None;
        self.state.set_queue_ready(false);
        self.state.set_kick(None);
        self.state.queue_next_avail()
    }

    /// Gives a ring that was put out of service another chance.
    pub fn revive(&self) {
        self.state.get_mut().get_queue_mut().set_ready(self.is_started());
    }

    pub fn set_call(&mut self, call: Option<File>) -> Result<(), Violation> {
        let call = call.map(event_fd).transpose()?;
        // QEMU sends the real descriptor after the start, so interrupts may have gone astray.
        if let Some(mut call) = call.as_ref().filter(|_| self.is_started()) {
            let _ = call.write(&1_u64.to_ne_bytes());
        }
        self.state.set_call(call);
        Ok(())
    }

    pub fn set_error_fd(&mut self, file: Option<File>) -> Result<(), Violation> {
        self.error_fd = file.map(event_fd).transpose()?.map(Arc::new);
        Ok(())
    }

    pub fn plan(&self, event_idx: bool, log: Option<&Arc<DirtyLog>>) -> Option<RingPlan> {
        self.state.set_queue_event_idx(event_idx);
        self.started.map(|id| RingPlan {
            id,
            vring: self.state.clone(),
            error_fd: self.error_fd.clone(),
            log: log.cloned().zip(self.log_address),
        })
    }

    fn require_stopped(&self) -> Result<(), Violation> {
        if self.is_started() { Err(Violation::RingRunning) } else { Ok(()) }
    }
}

/// Checks a descriptor, so that a worker can poll it and never blocks on it.
fn event_fd(mut file: File) -> Result<File, Violation> {
    const ANON_INODE_FS: FsType = FsType(0x0904_1934);
    // Of the files without an inode of their own, only an eventfd takes a count of zero.
    let genuine = fstatfs(&file).is_ok_and(|system| system.filesystem_type() == ANON_INODE_FS)
        && sys::set_nonblocking(&file).is_ok()
        && file.write(&0_u64.to_ne_bytes()).is_ok();
    if genuine { Ok(file) } else { Err(Violation::NotEventFd) }
}
