//! The policy's rules one by one, against simulated drivers, and as a whole.

mod drivers;
mod early_drop;
mod histories;
mod model;
mod rules;

use std::num::NonZeroU16;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const MS: Duration = Duration::from_millis(1);

fn rules(batch: usize, limit: LimitMode) -> Rules {
    Rules { batch, limit, ..Rules::default() }
}

fn fixed(frames: u16) -> LimitMode {
    LimitMode::Fixed(NonZeroU16::new(frames).unwrap())
}

/// Time has passed, with no limit on the rate, and no word from the TAP.
fn after(elapsed: Duration, progress: Progress) -> Observation {
    Observation {
        elapsed,
        progress,
        tap_readable: false,
        rate: None,
        quota: Ok(Traffic::UNLIMITED),
    }
}
