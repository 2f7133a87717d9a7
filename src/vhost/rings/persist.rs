//! Saves a ring for a take-over, and restores it.

use std::io;
use std::sync::Arc;

use vhost_user_backend::VringT;
use virtio_queue::QueueT;

use super::state::State;
use super::vring::{Areas, Common, Layout, Vring};
use crate::admin::Files;
use crate::take_over::{Addresses, Enablement, SavedRing};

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
            stopped: self.stopped.save(),
            base: queue.map_or(self.base, QueueT::next_avail),
            enablement: match self.state {
                State::Waiting | State::Running => Enablement::Enabled,
                // Its memory may be that of a driver that has gone.
                State::Disabled if queue.is_some() => Enablement::Suspended,
                State::Discarding | State::Disabled => Enablement::Disabled,
                State::Suspended => Enablement::Suspended,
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
                Enablement::Suspended => State::Suspended,
                Enablement::Enabled => State::Waiting,
                Enablement::Disabled => State::Disabled,
            },
            layout: Layout::restore((saved.size, saved.addresses)),
            stopped: Layout::restore(saved.stopped),
            base: saved.base,
            kick: files.take_any(saved.kick)?.map(Arc::new),
            error_fd: files.take_any(saved.error)?.map(Arc::new),
            ..Self::default()
        };
        if let Some((addresses, log_address)) = saved.untranslated {
            ring.set_addresses(addresses, log_address);
        }
        ring.advance(common).map_err(io::Error::other)?;
        ring.call = files.take_any(saved.call)?;
        ring.unchecked = saved.unchecked;
        if let Some(started) = &ring.started {
            started.queue.set_queue_ready(saved.in_service);
            started.queue.set_call(ring.call.as_ref().map(|call| call.try_clone()).transpose()?);
        }
        Ok(ring)
    }
}
