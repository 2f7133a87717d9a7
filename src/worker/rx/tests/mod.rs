//! The receive path as a whole. `model` runs the real code on a simulated clock, and the other
//! modules give it histories.

mod driver;
mod histories;
mod model;
mod promise;
mod rounds;

use std::num::NonZeroU16;
use std::time::Duration;

use crate::rx_policy::{LimitMode, Rules};

const SECOND: Duration = Duration::from_secs(1);
const MS: Duration = Duration::from_millis(1);

fn rules(batch: usize, limit: LimitMode) -> Rules {
    Rules { batch, limit, ..Rules::default() }
}

fn fixed(frames: u16) -> LimitMode {
    LimitMode::Fixed(NonZeroU16::new(frames).unwrap())
}
