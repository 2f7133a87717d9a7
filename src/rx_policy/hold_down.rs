//! How long a mode that is costly to switch outlasts its cause: the fair queue's memory, its use
//! behind a limit on the rate, the GSO fallback, and the watch on a flood.

use std::time::Duration;

/// Several of TCP's round trips, and so seldom that a switch costs nothing.
pub const HOLD_DOWN: Duration = Duration::from_secs(1);
