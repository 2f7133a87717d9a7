//! A ring, as it passes to a successor. It is a stored format.
//!
//! Fields with a default are absent from what the first release that could hand over saves.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vhost_user_backend::VringT;
use virtio_queue::QueueT;

use super::state::State;
use super::vring::{Areas, Common, Layout, Vring};
use crate::parcel::{FileRef, Files};

/// A [`State`], apart from whether the ring is started, which follows from its parts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Enablement {
    /// Only read: suspended, or enabled if the front end cannot enable rings.
    Undecided,
    Enabled,
    Disabled,
    /// Not to be touched before it is enabled.
    Parked,
}

/// The descriptor table, the available ring, the used ring, and that in the log.
type Addresses = [u64; 4];

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedRing {
    size: Option<u16>,
    /// In the guest's memory.
    addresses: Option<Addresses>,
    /// In the front end's, if they could not be translated yet, and then that in the log.
    #[serde(default)]
    untranslated: Option<([u64; 3], Option<u64>)>,
    /// The size and the addresses that it had when it was stopped.
    #[serde(default)]
    stopped: Option<(Option<u16>, Option<Addresses>)>,
    base: u16,
    enablement: Enablement,
    kick: Option<FileRef>,
    call: Option<FileRef>,
    error: Option<FileRef>,
    /// It is started, and has had no fault.
    in_service: bool,
    #[serde(default)]
    unchecked: bool,
}

impl Layout {
    fn save(self) -> (Option<u16>, Option<Addresses>) {
        let Some(Areas::Guest([table, avail, used])) = self.areas else { return (self.size, None) };
        (self.size, Some([table, avail, used, self.log_address.unwrap_or(used)]))
    }

    fn restore((size, addresses): (Option<u16>, Option<Addresses>)) -> Self {
        Self {
            size,
            areas: addresses.map(|[areas @ .., _]| Areas::Guest(areas)),
            log_address: addresses.map(|[.., log]| log),
        }
    }
}

impl Vring {
    pub fn save(&self, files: &mut Files) -> io::Result<SavedRing> {
        let queue = self.started.as_ref().map(|started| started.queue.get_ref());
        let queue = queue.as_ref().map(|state| state.get_queue());
        let (size, addresses) = self.layout.save();
        Ok(SavedRing {
            size,
            addresses,
            untranslated: match self.layout.areas {
                Some(Areas::FrontEnd(addresses)) => Some((addresses, self.layout.log_address)),
                _ => None,
            },
            stopped: Some(self.stopped.save()),
            base: queue.map_or(self.base, QueueT::next_avail),
            enablement: match self.state {
                State::Waiting | State::Running => Enablement::Enabled,
                // Its memory may be that of a driver that has gone.
                State::Disabled if queue.is_some() => Enablement::Parked,
                State::Discarding | State::Disabled => Enablement::Disabled,
                State::Suspended => Enablement::Parked,
            },
            kick: files.put_any(self.kick.as_ref())?,
            call: files.put_any(self.call.as_ref())?,
            error: files.put_any(self.error_fd.as_ref())?,
            in_service: queue.is_some_and(QueueT::ready),
            unchecked: self.unchecked,
        })
    }

    /// It neither reads the kick nor writes the call, since the other backend still runs the ring.
    pub fn restore(saved: &SavedRing, files: &mut Files, common: Common<'_>) -> io::Result<Self> {
        let mut ring = Self {
            state: match saved.enablement {
                Enablement::Undecided if common.enables_all_rings() => State::Waiting,
                Enablement::Undecided | Enablement::Parked => State::Suspended,
                Enablement::Enabled => State::Waiting,
                Enablement::Disabled => State::Disabled,
            },
            layout: Layout::restore((saved.size, saved.addresses)),
            stopped: saved.stopped.map(Layout::restore).unwrap_or_default(),
            base: saved.base,
            kick: files.take_any(saved.kick)?.map(Arc::new),
            error_fd: files.take_any(saved.error)?.map(Arc::new),
            ..Self::default()
        };
        // The first release left a stopped ring its layout.
        if saved.stopped.is_none() && ring.kick.is_none() {
            ring.stop();
        }
        if let Some((addresses, log_address)) = saved.untranslated {
            ring.set_addresses(addresses, log_address);
        }
        ring.advance(common).map_err(io::Error::other)?;
        (ring.call, ring.unchecked) = (files.take_any(saved.call)?, saved.unchecked);
        if let Some(started) = &ring.started {
            started.queue.set_queue_ready(saved.in_service);
            started.queue.set_call(ring.call.as_ref().map(|call| call.try_clone()).transpose()?);
        }
        Ok(ring)
    }
}
