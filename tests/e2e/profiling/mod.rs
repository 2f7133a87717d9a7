//! What perf shows of the backend and its TAP.

mod installed;
mod timeline;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// perf's probes are the whole kernel's, and it knows a device by its name alone.
fn turn_with_perf() -> MutexGuard<'static, ()> {
    static PERF: Mutex<()> = Mutex::new(());
    PERF.lock().unwrap_or_else(PoisonError::into_inner)
}
