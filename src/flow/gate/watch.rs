//! Judges a guest by how long frames wait for it.
//!
//! Frames in a qdisc stay charged to their socket, so holding them is only safe while it is brief.
//! Time for which frames are held is a debt, which the guest pays off with each frame that it takes
//! and with each moment in which nothing is held. A guest that is merely overloaded pays faster
//! than it borrows. One that crawls, or runs in fits, is late again and again.

use std::time::{Duration, Instant};

/// The debt at which a guest is late. At 1,000 datagrams a second, a socket is full soon after.
const LATE: Duration = Duration::from_millis(150);
/// What a frame pays off. So a guest that takes over 2,000 a second is never late.
const FRAME_WORTH: Duration = Duration::from_micros(500);
/// A frame longer than this pays as several.
const JUMBO: usize = 9000;

/// How the guest is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Health {
    #[default]
    Well,
    /// It has been late for the stall timeout, on and off, and not yet punctual for as long.
    Slow,
    /// It has taken no frame for the stall timeout, and has posted no buffer since.
    Stalled,
}

/// A time in which the guest has been late, with no gap of twice the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Episode {
    /// From then on, being late makes it slow.
    due: Instant,
    last_late: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Watch {
    timeout: Duration,
    /// Whether held frames hold their senders. If not, a slow guest harms no one else.
    holds_senders: bool,
    health: Health,
    /// While frames wait, since when none has been delivered.
    unserved_since: Option<Instant>,
    /// The debt at the last judgement, and whether frames have been held since.
    debt: Duration,
    judged: Instant,
    held: bool,
    episode: Option<Episode>,
}

impl Watch {
    pub fn new(timeout: Duration, holds_senders: bool, now: Instant) -> Self {
        Self {
            timeout,
            holds_senders,
            health: Health::Well,
            unserved_since: None,
            debt: Duration::ZERO,
            judged: now,
            held: false,
            episode: None,
        }
    }

    pub fn health(&self) -> Health {
        self.health
    }

    /// Takes the outcome of a batch.
    pub fn note(&mut self, waiting: bool, frames: usize, bytes: usize, now: Instant) {
        let since = self.unserved_since.filter(|_| frames == 0);
        self.unserved_since = waiting.then(|| since.unwrap_or(now));
        let worth = u32::try_from(frames.max(bytes / JUMBO)).unwrap_or(u32::MAX);
        self.debt = self.debt.saturating_sub(FRAME_WORTH * worth);
    }

    /// Frames have so far been held for the rate's sake, so the guest has not stalled.
    pub fn excuse(&mut self, now: Instant) {
        self.unserved_since = self.unserved_since.map(|_| now);
    }

    /// The guest has posted a buffer.
    pub fn saw_life(&mut self, now: Instant) {
        if self.health == Health::Stalled {
            self.put_on_probation(now);
        }
    }

    /// `held` is whether frames wait for the guest from now on. If they do not, the guest has made
    /// room for them, and any delay so far may have been ours.
    pub fn judge(&mut self, held: bool, now: Instant) {
        self.charge(now);
        self.held = held && self.holds_senders && self.health != Health::Stalled;
        let reached = |time: Option<Instant>| time.is_some_and(|time| now >= time);
        if held && reached(self.stalls_at()) {
            (self.health, self.unserved_since, self.held) = (Health::Stalled, None, false);
        } else if reached(self.slows_at()) {
            self.health = Health::Slow;
        } else if reached(self.recovers_at()) {
            self.put_on_probation(now);
        }
    }

    /// When the verdict changes if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        [self.stalls_at(), self.slows_at(), self.recovers_at()].into_iter().flatten().min()
    }

    fn stalls_at(&self) -> Option<Instant> {
        self.unserved_since?.checked_add(self.timeout)
    }

    fn slows_at(&self) -> Option<Instant> {
        let late = self.late_at().filter(|_| self.health == Health::Well)?;
        Some(late.max(self.due(late)?))
    }

    fn recovers_at(&self) -> Option<Instant> {
        self.episode.filter(|_| self.health == Health::Slow)?.last_late.checked_add(self.timeout)
    }

    fn late_at(&self) -> Option<Instant> {
        self.held.then(|| self.judged + self.most_debt().saturating_sub(self.debt))
    }

    /// When the episode is due in which a guest is `late`.
    fn due(&self, late: Instant) -> Option<Instant> {
        let recent = |episode: &Episode| late - episode.last_late < self.timeout.saturating_mul(2);
        let ongoing = self.episode.filter(recent).map(|episode| episode.due);
        ongoing.or(late.checked_add(self.timeout))
    }

    fn most_debt(&self) -> Duration {
        LATE.min(self.timeout)
    }

    fn charge(&mut self, now: Instant) {
        if let Some(late) = self.late_at().filter(|late| now >= *late) {
            self.episode = self.due(late).map(|due| Episode { due, last_late: now });
        }
        let elapsed = now - std::mem::replace(&mut self.judged, now);
        self.debt = match self.held {
            true => (self.debt + elapsed).min(self.most_debt()),
            false => self.debt.saturating_sub(elapsed),
        };
    }

    /// The guest is well, but gets no second timeout if it is late again soon.
    fn put_on_probation(&mut self, now: Instant) {
        (self.health, self.debt) = (Health::Well, Duration::ZERO);
        self.episode = Some(Episode { due: now, last_late: now });
    }
}
