//! A failure that one thread sees while the test's own thread may be waiting for anything.

use std::sync::Arc;

/// Ends the run on a [`Host`](crate::Host) at once. By default it ends the process.
#[derive(Clone)]
pub struct Alarm(Arc<dyn Fn(String) + Send + Sync>);

impl Alarm {
    /// One that gives the reason to `handler`.
    pub fn new(handler: impl Fn(String) + Send + Sync + 'static) -> Self {
        Self(Arc::new(handler))
    }

    /// Reports the failure.
    pub fn raise(&self, reason: String) {
        self.0(reason);
    }
}

impl Default for Alarm {
    fn default() -> Self {
        Self::new(|reason| {
            eprintln!("{reason}");
            std::process::exit(1)
        })
    }
}
