//! The card's limits on rates: a token bucket for each direction, which all pairs share.
//!
//! The control thread makes the buckets, and each worker spends from them through a [`TokenCache`].
//! The module does no I/O.
//!
//! Invariant: every frame that moves is paid for, in advance or as a debt that delays the next.

mod limits;
mod token_bucket;

pub use limits::{LimitChanges, Limits, RateSetting};
pub use token_bucket::{Bucket, Quota, Rate, TokenCache, Unit};
