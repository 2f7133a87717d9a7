//! What a ring waits for before it can reach its memory. Its `address_space` records each miss, and
//! the control thread has it resolved, and then wakes the ring with a kick.
//!
//! Invariant: a ring that has recorded a miss is kicked when the next one is resolved, or when one
//! is given up.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use vm_memory::Permissions;

/// The most at once, which is enough for a batch of small frames or for three large ones.
const MAX_PENDING: usize = 64;

/// Each is for one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The IOTLB lacks this address of the device's, or that permission for it.
    Translation(u64, Permissions),
    /// A post-copy migration has not brought this address of the guest's yet.
    Page(u64),
}

#[derive(Debug)]
struct Pending {
    miss: Miss,
    /// When the control thread first saw it, and whether that has asked for it.
    since: Option<Instant>,
    requested: bool,
}

#[derive(Debug, Default)]
struct State {
    pending: Vec<Pending>,
    wants_kick: bool,
    /// An address whose translation was given up.
    unanswered: Option<u64>,
}

/// The misses of one ring, from its start to its next stop.
#[derive(Debug, Default)]
pub struct Misses {
    state: Mutex<State>,
    kick: Option<Arc<File>>,
}

impl Misses {
    pub fn new(kick: Option<Arc<File>>) -> Self {
        Self { state: Mutex::default(), kick }
    }

    /// Returns false if there is no room for further ones.
    pub(super) fn record(&self, miss: Miss) -> bool {
        let mut state = self.state();
        state.wants_kick = true;
        let is_new = state.pending.iter().all(|pending| pending.miss != miss);
        if is_new && state.pending.len() < MAX_PENDING {
            state.pending.push(Pending { miss, since: None, requested: false });
        }
        state.pending.len() < MAX_PENDING
    }

    pub(super) fn is_full(&self) -> bool {
        self.state().pending.len() == MAX_PENDING
    }

    pub(super) fn take_unanswered(&self) -> Option<u64> {
        self.state().unanswered.take()
    }

    /// Whether the control thread has yet to hear of some.
    pub fn has_new(&self) -> bool {
        self.state().pending.iter().any(|pending| pending.since.is_none())
    }

    /// Offers `ask` each miss until it has once returned true for that. Returns whether it has for all.
    pub fn request(&self, now: Instant, mut ask: impl FnMut(Miss) -> bool) -> bool {
        let mut state = self.state();
        for pending in &mut state.pending {
            pending.since.get_or_insert(now);
            pending.requested = pending.requested || ask(pending.miss);
        }
        state.pending.iter().all(|pending| pending.requested)
    }

    /// Forgets those that are `resolved`, and has the ring try again.
    pub fn resolve(&self, resolved: impl Fn(Miss) -> bool) {
        let mut state = self.state();
        let count = state.pending.len();
        state.pending.retain(|pending| !resolved(pending.miss));
        if state.pending.len() < count {
            self.wake(state);
        }
    }

    /// The address that has waited longest for its translation, and since when.
    pub fn oldest_translation(&self) -> Option<(u64, Instant)> {
        self.state().pending.iter().find_map(|pending| match pending.miss {
            Miss::Translation(address, _) => Some((address, pending.since?)),
            Miss::Page(_) => None,
        })
    }

    /// Has the ring put itself out of service, for want of `address`.
    pub fn give_up(&self, address: u64) {
        let mut state = self.state();
        *state = State { pending: Vec::new(), wants_kick: true, unanswered: Some(address) };
        self.wake(state);
    }

    fn wake(&self, mut state: MutexGuard<'_, State>) {
        let wanted = std::mem::take(&mut state.wants_kick);
        drop(state);
        if let Some(mut kick) = self.kick.as_deref().filter(|_| wanted) {
            // A descriptor that is full has a kick pending.
            let _ = kick.write(&1_u64.to_ne_bytes());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
