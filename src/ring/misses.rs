//! What a ring waits for before it can reach its memory. Its `address_space` records each miss, and
//! the control thread has it resolved, and then wakes the ring with a kick.
//!
//! Invariant: a ring that has recorded a miss is kicked when the next one is resolved, or when its
//! wait is given up.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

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

/// How far the control thread has got with a miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    New,
    Postponed,
    Requested,
}

/// The ring's wait for its next chain, or for its own areas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Wait {
    #[default]
    None,
    /// With the time at which the control thread first saw that.
    Blocked(Option<Instant>),
    /// The ring has yet to put itself out of service, for want of this address.
    GivenUp(u64),
    Failed,
}

#[derive(Debug, Default)]
struct State {
    pending: Vec<(Miss, Stage)>,
    wants_kick: bool,
    wait: Wait,
    /// While the ring is blocked, the time up to which that has been counted.
    counted_until: Option<Instant>,
}

/// The misses of one ring, from its start to its next stop.
#[derive(Debug, Default)]
pub struct Misses {
    state: Mutex<State>,
    kick: Option<Arc<File>>,
}

/// While it is held, no miss is resolved. So none is recorded just after its answer has come.
pub(super) struct Recorder<'a>(MutexGuard<'a, State>);

impl Recorder<'_> {
    /// Takes as many as it has room for.
    pub fn record(mut self, misses: impl Iterator<Item = Miss>) {
        let State { pending, wants_kick, .. } = &mut *self.0;
        *wants_kick = true;
        for miss in misses {
            if pending.len() < MAX_PENDING && pending.iter().all(|(other, _)| *other != miss) {
                pending.push((miss, Stage::New));
            }
        }
    }
}

/// The ring's side.
impl Misses {
    pub(super) fn recorder(&self) -> Recorder<'_> {
        Recorder(self.state())
    }

    pub(super) fn is_full(&self) -> bool {
        self.state().pending.len() == MAX_PENDING
    }

    /// That may date from before the ring was last opened.
    pub(super) fn is_blocked(&self) -> bool {
        matches!(self.state().wait, Wait::Blocked(_))
    }

    /// The wait goes on until it has once been unblocked, whatever it misses meanwhile. Returns
    /// for how long the ring has waited since the last call.
    pub(super) fn set_blocked(&self, blocked: bool) -> Duration {
        let mut state = self.state();
        let waited = state.counted_until.map_or(Duration::ZERO, |since| since.elapsed());
        state.counted_until = blocked.then(Instant::now);
        state.wait = match (state.wait, blocked) {
            (Wait::None | Wait::Failed, true) => Wait::Blocked(None),
            (Wait::Blocked(_), false) => Wait::None,
            (unchanged, _) => unchanged,
        };
        waited
    }

    /// The address for want of which the ring must now go out of service.
    pub(super) fn take_unanswered(&self) -> Option<u64> {
        let mut state = self.state();
        let Wait::GivenUp(address) = state.wait else { return None };
        state.wait = Wait::Failed;
        Some(address)
    }

    /// Whether the control thread has yet to hear of a miss, or of the wait.
    pub(super) fn has_new(&self) -> bool {
        let state = self.state();
        state.wait == Wait::Blocked(None)
            || state.pending.iter().any(|(_, stage)| *stage == Stage::New)
    }
}

/// The control thread's side.
impl Misses {
    pub fn new(kick: Option<Arc<File>>) -> Self {
        Self { state: Mutex::default(), kick }
    }

    /// Offers `ask` each miss until it has once returned true for that. Returns whether it has for all.
    pub fn request(&self, mut ask: impl FnMut(Miss) -> bool) -> bool {
        let mut state = self.state();
        for (miss, stage) in
            state.pending.iter_mut().filter(|(_, stage)| *stage != Stage::Requested)
        {
            *stage = if ask(*miss) { Stage::Requested } else { Stage::Postponed };
        }
        state.pending.iter().all(|(_, stage)| *stage == Stage::Requested)
    }

    /// Forgets those that are `resolved`, and has the ring try again. Returns true if it has gone out
    /// of service for want of them.
    pub fn resolve(&self, resolved: impl Fn(Miss) -> bool) -> bool {
        let mut state = self.state();
        let count = state.pending.len();
        state.pending.retain(|(miss, _)| !resolved(*miss));
        if state.pending.len() == count {
            return false;
        }
        let failed = state.wait == Wait::Failed;
        if let Wait::GivenUp(_) | Wait::Failed = state.wait {
            state.wait = Wait::None;
        }
        self.wake(state);
        failed
    }

    /// Since when the ring has been blocked. With `restart`, that counts from `now`.
    pub fn blocked_since(&self, now: Instant, restart: bool) -> Option<Instant> {
        let Wait::Blocked(since) = &mut self.state().wait else { return None };
        if restart {
            *since = None;
        }
        Some(*since.get_or_insert(now))
    }

    /// Has the ring put itself out of service, if it is blocked and lacks a translation.
    pub fn give_up(&self) {
        let mut state = self.state();
        let oldest = state.pending.iter().find_map(|(miss, _)| match miss {
            Miss::Translation(address, _) => Some(*address),
            Miss::Page(_) => None,
        });
        if let Wait::Blocked(_) = state.wait {
            (state.wait, state.wants_kick) = (oldest.map_or(Wait::None, Wait::GivenUp), true);
            self.wake(state);
        }
    }

    fn wake(&self, mut state: MutexGuard<'_, State>) {
        let wanted = std::mem::take(&mut state.wants_kick);
        drop(state);
        if wanted && let Some(mut kick) = self.kick.as_deref() {
            // A descriptor that is full has a kick pending.
            let _ = kick.write(&1_u64.to_ne_bytes());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
