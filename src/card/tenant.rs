//! A tenant, as all pairs share it: its guard, its leases, and the addresses that it was refused.
//!
//! Invariant: a lease holds for every pair before the guest gets the ACK that grants it.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use super::record::{Contents, Record};
use crate::guard::{Address, Guard, Lease, LeaseBound, Mac, Pass};
use crate::stats::{FilterStats, LeaseStats, RefusedAddress};
use crate::take_over::{SavedCard, SavedLease};

/// A guest's frames pass again, and the address that it was refused is still shown for this long.
const REMEMBERED: Duration = Duration::from_secs(60);
/// DHCP counts seconds in 32 bits.
const LONGEST_LEASE: Duration = Duration::from_secs(1 << 32);

bitflags::bitflags! {
    /// Kinds of address.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Kinds: u8 {
        const MAC = 1;
        const IPV4 = 2;
        const IPV6 = 4;
    }
}

impl From<Address> for Kinds {
    fn from(address: Address) -> Self {
        match address {
            Address::Mac(_) => Self::MAC,
            Address::Ipv4(_) => Self::IPV4,
            Address::Ipv6(_) => Self::IPV6,
        }
    }
}

impl From<Pass> for Kinds {
    /// Those that the frame had right.
    #[inline]
    fn from(pass: Pass) -> Self {
        match pass {
            Pass::Ethernet | Pass::DhcpRequest(_) => Self::MAC,
            Pass::Ipv4 => Self::MAC | Self::IPV4,
            Pass::Ipv6 => Self::MAC | Self::IPV6,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Held {
    client: Mac,
    address: Ipv4Addr,
    end: Instant,
}

#[derive(Debug)]
pub struct Tenant {
    pub guard: Guard,
    /// At most one for each of its MAC addresses.
    leases: Mutex<Vec<Held>>,
    /// It changes with them.
    generation: AtomicU64,
    record: Option<(Record, SavedCard)>,
    /// The last of each kind, and the kinds of which no frame has passed since.
    refused: Mutex<Vec<(Address, Instant)>>,
    cut_off: AtomicU8,
}

/// One worker's copy of the leased addresses.
#[derive(Debug, Default)]
pub struct Leased {
    /// Sorted.
    pub addresses: Vec<Ipv4Addr>,
    generation: u64,
    first_end: Option<Instant>,
}

impl Tenant {
    /// Its leases go to `record`, beside what the card has set.
    pub fn new(guard: Guard, record: Option<(Record, SavedCard)>) -> Self {
        let (leases, generation, refused, cut_off) = Default::default();
        Self { guard, leases, generation, record, refused, cut_off }
    }

    /// Brings `leased` up to date. It precedes each batch, and follows the look at the guest's ring.
    #[inline]
    pub fn update(&self, leased: &mut Leased, now: Instant) {
        let generation = self.generation.load(Ordering::Acquire);
        if generation != leased.generation || leased.first_end.is_some_and(|end| end <= now) {
            let held = self.present(now);
            let mut addresses = Vec::from_iter(held.iter().map(|lease| lease.address));
            addresses.sort_unstable();
            let first_end = held.iter().map(|lease| lease.end).min();
            *leased = Leased { addresses, generation, first_end };
        }
    }

    fn present(&self, now: Instant) -> Vec<Held> {
        lock(&self.leases).iter().copied().filter(|lease| now < lease.end).collect()
    }

    /// Takes a server's ACK, which may be for any client on the link.
    #[cold]
    pub fn learn(&self, Lease { client, address, time }: Lease) {
        let is_own = self.guard.allows(Address::Mac(client), &[]);
        if !is_own && lock(&self.leases).iter().all(|lease| lease.address != address) {
            return;
        }
        self.change_leases(|leases| {
            leases.retain(|lease| lease.client != client && lease.address != address);
            if is_own {
                leases.push(Held { client, address, end: Instant::now() + time });
            }
        });
    }

    #[cold]
    pub fn shorten_lease(&self, LeaseBound { client, address, seconds }: LeaseBound) {
        let now = Instant::now();
        let bounded = |lease: &Held| match address {
            _ if lease.client != client => lease.end,
            Some(other) if other != lease.address => lease.end.min(now),
            _ => lease.end.min(now + Duration::from_secs(seconds.into())),
        };
        if lock(&self.leases).iter().any(|lease| bounded(lease) < lease.end) {
            self.change_leases(|leases| {
                leases.iter_mut().for_each(|lease| lease.end = bounded(lease));
                leases.retain(|lease| now < lease.end);
            });
        }
    }

    /// The record is written under the lock, so that it has the last change.
    fn change_leases(&self, change: impl FnOnce(&mut Vec<Held>)) {
        let mut leases = lock(&self.leases);
        change(&mut leases);
        self.generation.fetch_add(1, Ordering::Release);
        if let Some((record, card)) = &self.record
            && let Err(error) = record.write(&Contents { card: *card, leases: saved(&leases) })
        {
            log::warn!("cannot write the card's state, so a restart would forget it: {error}");
        }
    }

    pub fn save_leases(&self) -> Vec<SavedLease> {
        saved(&self.present(Instant::now()))
    }

    /// Takes those of an earlier backend, as far as this card allows them, and writes the record.
    pub fn restore_leases(&self, earlier: &[SavedLease]) {
        let restore = |&SavedLease { client, address, end }: &SavedLease| {
            let left = Duration::from_secs(end).checked_sub(wall_clock())?.min(LONGEST_LEASE);
            let allowed = self.guard.uses_dhcp() && self.guard.allows(Address::Mac(client), &[]);
            allowed.then(|| Held { client, address: address.into(), end: Instant::now() + left })
        };
        self.change_leases(|leases| *leases = earlier.iter().filter_map(restore).collect());
    }

    /// Frames have passed that had these kinds of address right.
    #[inline]
    pub fn note_passed(&self, kinds: Kinds) {
        if self.cut_off.load(Ordering::Relaxed) & kinds.bits() != 0 {
            self.cut_off.fetch_and(!kinds.bits(), Ordering::Relaxed);
        }
    }

    #[cold]
    pub fn note_refused(&self, address: Address, now: Instant) {
        let (kind, mut refused) = (Kinds::from(address), lock(&self.refused));
        refused.retain(|(other, _)| Kinds::from(*other) != kind);
        refused.push((address, now));
        self.cut_off.fetch_or(kind.bits(), Ordering::Relaxed);
    }

    pub fn stats(&self) -> FilterStats {
        let (now, mut leased) = (Instant::now(), Leased::default());
        self.update(&mut leased, now);
        let cut_off = Kinds::from_bits_truncate(self.cut_off.load(Ordering::Relaxed));
        let mut refused = lock(&self.refused).clone();
        refused.retain(|(address, at)| {
            let matters = cut_off.contains((*address).into()) || now - *at < REMEMBERED;
            matters && !self.guard.allows(*address, &leased.addresses)
        });
        let refusal = |(address, at): (Address, Instant)| RefusedAddress {
            address: address.to_string(),
            seconds_ago: (now - at).as_secs(),
        };
        let lease = |Held { client, address, end }| LeaseStats {
            mac: Address::Mac(client).to_string(),
            address: address.to_string(),
            seconds_left: (end - now).as_secs(),
        };
        FilterStats {
            leases: self.present(now).into_iter().map(lease).collect(),
            refused: refused.into_iter().map(refusal).collect(),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn saved(leases: &[Held]) -> Vec<SavedLease> {
    let save = |&Held { client, address, end }: &Held| {
        let end = wall_clock() + end.saturating_duration_since(Instant::now());
        SavedLease { client, address: address.octets(), end: end.as_secs() }
    };
    leases.iter().map(save).collect()
}
