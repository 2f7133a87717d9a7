//! Notices that frames have waited too long for a guest that takes none.

use std::time::{Duration, Instant};

/// How the guest is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Health {
    #[default]
    Well,
    /// It has taken no frame for the stall timeout, and has posted no buffer since.
    Stalled,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Watch {
    /// Without one, frames wait for ever.
    timeout: Option<Duration>,
    health: Health,
    /// While frames wait, since when none has been delivered.
    unserved_since: Option<Instant>,
}

impl Watch {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, health: Health::Well, unserved_since: None }
    }

    pub fn health(&self) -> Health {
        self.health
    }

    /// Takes the outcome of a batch.
    pub fn note(&mut self, waiting: bool, delivered: usize, now: Instant) {
        let since = self.unserved_since.filter(|_| delivered == 0);
        self.unserved_since = waiting.then(|| since.unwrap_or(now));
    }

    pub fn saw_life(&mut self) {
        self.health = Health::Well;
    }

    pub fn judge(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| now >= deadline) {
            (self.health, self.unserved_since) = (Health::Stalled, None);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.unserved_since?.checked_add(self.timeout?)
    }
}
