//! The limits that are in force, and the changes to them that options, `set` and a take-over bring.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::rate::Rate;
use super::token_bucket::Bucket;

/// The limits of one direction, of which the tightest holds. There may be none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates(pub Vec<Rate>);

impl Display for Rates {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let rates = Vec::from_iter(self.0.iter().map(Rate::to_string)).join(",");
        out.write_str(if rates.is_empty() { "off" } else { &rates })
    }
}

/// The token buckets of one direction.
#[derive(Clone, Debug, Default)]
pub struct Buckets(pub(super) Vec<Arc<Bucket>>);

impl Buckets {
    /// Each starts with its burst saved up.
    pub fn new(rates: &Rates, now: Instant) -> Self {
        Self(rates.0.iter().map(|rate| Arc::new(Bucket::new(*rate, now))).collect())
    }

    pub fn rates(&self) -> Rates {
        Rates(self.0.iter().map(|bucket| bucket.rate).collect())
    }

    /// What each owes.
    pub fn debts(&self, now: Instant) -> Vec<Duration> {
        self.0.iter().map(|bucket| bucket.debt(now)).collect()
    }

    pub fn add_debts(&self, debts: &[Duration], now: Instant) {
        self.0.iter().zip(debts).for_each(|(bucket, debt)| _ = bucket.reserve(*debt, now));
    }
}

/// The card's limits on rates.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub to_guest: Buckets,
    pub from_guest: Buckets,
}

impl Limits {
    /// Towards the guest, and from it.
    pub fn directions(&self) -> [&Buckets; 2] {
        [&self.to_guest, &self.from_guest]
    }

    /// The changes that give another card these limits, without their debts.
    pub fn as_changes(&self) -> LimitChanges {
        let [to_guest, from_guest] = self.directions().map(|buckets| Some(buckets.rates()));
        LimitChanges { to_guest, from_guest }
    }
}

/// A direction that is not named stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LimitChanges {
    pub to_guest: Option<Rates>,
    pub from_guest: Option<Rates>,
}

impl LimitChanges {
    /// Towards the guest, and from it.
    pub fn directions(&self) -> [Option<&Rates>; 2] {
        [&self.to_guest, &self.from_guest].map(Option::as_ref)
    }

    pub fn apply(&self, limits: &mut Limits) {
        let buckets = [&mut limits.to_guest, &mut limits.from_guest];
        for (buckets, rates) in buckets.into_iter().zip(self.directions()) {
            if let Some(rates) = rates {
                *buckets = Buckets::new(rates, Instant::now());
            }
        }
    }
}
