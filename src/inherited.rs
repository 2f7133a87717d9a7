//! The descriptors that the parent process left open for this one.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{OwnedFd, RawFd};

use crate::sys;

/// Owns each until it is handed out.
pub struct Inherited(BTreeMap<RawFd, io::Result<OwnedFd>>);

impl Inherited {
    /// Takes over the descriptors that the command line names.
    pub fn claim(numbers: impl IntoIterator<Item = RawFd>) -> Self {
        let mut claimed = BTreeMap::new();
        for number in numbers {
            // SAFETY: `run` takes over the process, so no code but ours owns a descriptor. Ours are
            // all close-on-exec, and `adopt` refuses those.
            claimed.entry(number).or_insert_with(|| unsafe { sys::adopt(number) });
        }
        Self(claimed)
    }

    pub fn take(&mut self, number: RawFd) -> io::Result<OwnedFd> {
        self.0.remove(&number).unwrap_or_else(|| Err(io::Error::other("it was given twice")))
    }
}
