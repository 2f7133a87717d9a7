//! The limits that are in force, and the changes to them that options, `set` and a take-over bring.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::token_bucket::{Bucket, Rate};

/// The card's limits on rates.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub to_guest: Option<Arc<Bucket>>,
    pub from_guest: Option<Arc<Bucket>>,
}

impl Limits {
    /// Towards the guest, and from it.
    pub fn buckets(&self) -> [Option<&Bucket>; 2] {
        [&self.to_guest, &self.from_guest].map(Option::as_deref)
    }

    pub fn rates(&self) -> [Option<Rate>; 2] {
        self.buckets().map(|bucket| bucket.map(|bucket| bucket.rate))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RateSetting {
    Off,
    Limit(Rate),
}

/// A limit that is not named stays as it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LimitChanges {
    pub to_guest: Option<RateSetting>,
    pub from_guest: Option<RateSetting>,
}

impl LimitChanges {
    pub fn apply(&self, limits: &mut Limits) {
        for (limit, change) in
            [(&mut limits.to_guest, self.to_guest), (&mut limits.from_guest, self.from_guest)]
        {
            match change {
                Some(RateSetting::Limit(rate)) => *limit = Some(Bucket::new(rate, Instant::now())),
                Some(RateSetting::Off) => *limit = None,
                None => {}
            }
        }
    }
}
