//! What no count and no time in the policy's state ever reaches. The rules do their arithmetic
//! without checks, so a state from another process is first held against this.

use std::time::Duration;

const COUNT: u64 = 1 << 40;
/// Some 136 years.
const TIME: Duration = Duration::from_secs(1 << 32);

pub fn counts<T: TryInto<u64>>(counts: impl IntoIterator<Item = T>) -> bool {
    counts.into_iter().all(|count| count.try_into().is_ok_and(|count| count < COUNT))
}

pub fn times(times: impl IntoIterator<Item = Duration>) -> bool {
    times.into_iter().all(|time| time < TIME)
}
