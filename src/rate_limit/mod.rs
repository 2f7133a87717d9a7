//! x

mod limits;
mod token_bucket;

pub use limits::{LimitChanges, Limits, RateSetting};
pub use token_bucket::{Bucket, Quota, Rate, TokenCache, Unit};
