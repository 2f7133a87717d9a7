//! The policy's rules one by one, and against simulated drivers. `worker::rx` tests the whole.

mod drivers;
mod early_drop;
mod rules;
mod script;
mod watchdog;

use std::num::NonZeroU16;
use std::time::Duration;

use super::*;
use crate::rate_limit::Traffic;

const SECOND: Duration = Duration::from_secs(1);
const MS: Duration = Duration::from_millis(1);
const NOW: Duration = Duration::ZERO;

fn rules(batch: usize, limit: LimitMode) -> Rules {
    Rules { batch, limit, ..Rules::default() }
}

fn fixed(frames: u16) -> LimitMode {
    LimitMode::Fixed(NonZeroU16::new(frames).unwrap())
}

fn traffic(frames: usize, len: usize) -> Traffic {
    Traffic { frames, bytes: frames * len, segments: frames }
}
