//! The card's limits on rates: token buckets for each direction, which all pairs share.
//!
//! The control thread makes the buckets, and each worker spends from them through a [`TokenCache`].
//! The module does no I/O.
//!
//! Invariant: every frame that moves is paid for, in advance or as a debt that delays the next.

mod limits;
mod rate;
mod token_bucket;
mod token_cache;

pub use limits::{LimitChanges, Limits, Rates};
pub use rate::{Rate, Traffic, Unit};
pub use token_bucket::Bucket;
pub use token_cache::TokenCache;
