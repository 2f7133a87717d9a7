//! Waiting for conditions.

use std::time::{Duration, Instant};

/// How long anything may take before it counts as stuck.
pub const TIMEOUT: Duration = Duration::from_secs(90);

fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let late = start.elapsed() >= limit;
        let value = attempt();
        if value.is_some() || late {
            return value;
        }
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)),
        );
    }
}

/// Tries `condition` until it holds or `limit` has passed, and returns which.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    within(limit, || condition().then_some(())).is_some()
}

/// Tries `attempt` until it yields a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    let Some(value) = within(TIMEOUT, attempt) else { panic!("timed out waiting until {what}") };
    value
}

/// Tries `condition` until it holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
