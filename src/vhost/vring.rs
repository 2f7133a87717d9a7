//! One ring, as the front end sets it up.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use super::descriptors::{event_fd, notifier, notify};
use super::error::Violation;
use crate::parcel::{FileRef, Files};
use crate::ring::DirtyLog;
use crate::worker::{RingId, RingPlan};

const MAX_SIZE: u16 = 32_768;

/// What the front end last said about a ring's use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enablement {
    #[default]
    Undecided,
    Enabled,
    Disabled,
    /// It was disabled with the whole device, which is how some front ends pause or reset that.
    /// Its memory may have another use by now, so it is not touched.
    Parked,
}

/// A ring, as it passes to a successor. It is a stored format.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRing {
    size: Option<u16>,
    /// The descriptor table, the available ring, the used ring, and that in the log.
    addresses: Option<[u64; 4]>,
    base: u16,
    enablement: Enablement,
    /// It has been started if it has a kick.
    kick: Option<FileRef>,
    call: Option<FileRef>,
    error: Option<FileRef>,
    in_service: bool,
}

/// Every method but the getters takes the ring's lock, so its worker must be paused.
pub struct Vring {
    state: VringMutex,
    sized: bool,
    /// Once the addresses are set, the one under which the used ring is logged.
    log_address: Option<u64>,
    started: Option<RingId>,
    pub enablement: Enablement,
    /// Copies of what `state` has, and does not give back.
    kick: Option<Arc<File>>,
    call: Option<File>,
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
            enablement: Enablement::Undecided,
            kick: None,
            call: None,
            error_fd: None,
        }
    }
}

impl Vring {
    pub fn is_started(&self) -> bool {
        self.started.is_some()
    }

    pub fn kick(&self) -> Option<&Arc<File>> {
        self.kick.as_ref()
    }

    /// Not every front end stops a ring before it sets it up again, so this does.
    pub fn set_size(&mut self, size: u32) -> Result<(), Violation> {
        self.stop();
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

    /// The base holds only until the ring runs, which it does from its used index.
    pub fn set_base(&mut self, base: u32) -> Result<(), Violation> {
        self.stop();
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
        self.state.set_kick(Some(copy(&kick)?));
        self.kick = Some(kick.into());
        self.started = Some(RingId::unique());
        self.revive();
        // The last backend may have died between publishing and interrupting.
        self.call.iter().for_each(notify);
        Ok(())
    }

    /// Returns the index at which the ring would go on.
    pub fn stop(&mut self) -> u16 {
        (self.started, self.kick) = (None, None);
        self.state.set_queue_ready(false);
        self.state.set_kick(None);
        self.state.queue_next_avail()
    }

    /// Gives a ring that was put out of service another chance.
    pub fn revive(&self) {
        self.state.get_mut().get_queue_mut().set_ready(self.is_started());
    }

    pub fn set_call(&mut self, call: Option<File>) -> Result<(), Violation> {
        self.call = call.map(notifier).transpose()?;
        self.state.set_call(self.call.as_ref().map(copy).transpose()?);
        // QEMU sends the real descriptor after the start, so interrupts may have gone astray.
        self.call.iter().filter(|_| self.is_started()).for_each(notify);
        Ok(())
    }

    pub fn set_error_fd(&mut self, file: Option<File>) -> Result<(), Violation> {
        self.error_fd = file.map(notifier).transpose()?.map(Arc::new);
        Ok(())
    }

    pub fn save(&self, files: &mut Files) -> io::Result<SavedRing> {
        let state = self.state.get_ref();
        let queue = state.get_queue();
        Ok(SavedRing {
            size: self.sized.then(|| queue.size()),
            addresses: self
                .log_address
                .map(|log| [queue.desc_table(), queue.avail_ring(), queue.used_ring(), log]),
            base: queue.next_avail(),
            enablement: self.enablement,
            kick: files.put_any(self.kick.as_ref())?,
            call: files.put_any(self.call.as_ref())?,
            error: files.put_any(self.error_fd.as_ref())?,
            in_service: queue.ready(),
        })
    }

    /// Unlike a start, it leaves the kick unread, since the other backend still waits for that.
    pub fn restore(&mut self, saved: &SavedRing, files: &mut Files) -> io::Result<()> {
        saved.size.map_or(Ok(()), |size| self.set_size(size.into())).map_err(io::Error::other)?;
        if let Some([table, avail, used, log]) = saved.addresses {
            self.set_addresses(table, avail, used, Some(log)).map_err(io::Error::other)?;
        }
        self.state.set_queue_next_avail(saved.base);
        self.state.set_queue_ready(saved.in_service);
        self.enablement = saved.enablement;
        self.kick = files.take_any(saved.kick)?.map(Arc::new);
        self.call = files.take_any(saved.call)?;
        self.error_fd = files.take_any(saved.error)?.map(Arc::new);
        self.started = self.kick.is_some().then(RingId::unique);
        self.state.set_kick(self.kick.as_deref().map(File::try_clone).transpose()?);
        self.state.set_call(self.call.as_ref().map(File::try_clone).transpose()?);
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
}

fn copy(file: &File) -> Result<File, Violation> {
    file.try_clone().map_err(Violation::Descriptor)
}
