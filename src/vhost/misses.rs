//! Passes the rings' misses on: a translation is asked of the front end, and a page of the pager.
//! The connection calls it each time that the control thread has woken.
//!
//! Invariant: a ring that is blocked is given up only when the front end has nothing left to say,
//! and never during a post-copy migration, which may be interrupted for any time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vhost::vhost_user::message::BackendReq;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::iommu;
use super::rings::Vring;
use super::session::Session;
use crate::ring::{Miss, Misses};
use crate::stats::ControlStats;
use crate::sys;

/// QEMU answers within a millisecond, and never if the guest has not mapped the address.
const TIMEOUT: Duration = Duration::from_secs(5);
/// When to try again after the channel or the pager had no room, or to look for a page that cannot
/// be asked for.
const RETRY: Duration = Duration::from_millis(2);

impl Session {
    /// Returns when to call it again at the latest.
    pub fn serve_misses(
        &self,
        stats: &mut ControlStats,
        front_end_is_silent: impl Fn() -> bool,
    ) -> Option<Instant> {
        let now = Instant::now();
        let serve = |misses: &Arc<Misses>| {
            if self.postcopy.is_resumed() {
                misses.resolve(|miss| self.has_come(miss));
            }
            let asked_all = misses.request(|miss| self.ask(miss, misses, stats));
            let patient = self.postcopy.pages_may_be_missing();
            let end =
                misses.blocked_since(now, patient).filter(|_| !patient).map(|at| at + TIMEOUT);
            if end.is_some_and(|end| end <= now) && front_end_is_silent() {
                misses.give_up();
            }
            if asked_all { end } else { Some(now + RETRY) }
        };
        self.rings.iter().filter_map(Vring::misses).filter_map(serve).min()
    }

    fn has_come(&self, miss: Miss) -> bool {
        let Miss::Page(address) = miss else { return false };
        // If its region has gone, the ring finds that out itself.
        self.memory.memory().get_slice(GuestAddress(address), 1).map_or(true, sys::is_present)
    }

    fn ask(&self, miss: Miss, misses: &Arc<Misses>, stats: &mut ControlStats) -> bool {
        let (asked, counter) = match miss {
            Miss::Translation(address, access) => {
                let body = iommu::miss(address, access);
                (self.channel.send(BackendReq::IOTLB_MSG, &body), &mut stats.iotlb_misses)
            }
            Miss::Page(address) => {
                (self.postcopy.fetch(self.memory.memory(), address, misses), &mut stats.page_faults)
            }
        };
        *counter = counter.wrapping_add(asked.into());
        asked
    }
}
