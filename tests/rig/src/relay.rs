//! One call descriptor for all rings, whose reader then interrupts the guest, as in libkrun.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Queue;

pub(crate) struct Relay {
    shared: Arc<(EventFd, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start<'q>(queues: impl Iterator<Item = &'q Queue>) -> Self {
        let calls =
            queues.map(|queue| File::from(queue.call.as_fd().try_clone_to_owned().unwrap()));
        let (calls, flags) =
            (Vec::from_iter(calls), EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new((EventFd::from_flags(flags).unwrap(), AtomicBool::new(false)));
        let theirs = shared.clone();
        let thread = thread::spawn(move || {
            let (event, ended) = &*theirs;
            while !ended.load(SeqCst) {
                let _ =
                    poll(&mut [PollFd::new(event.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                let _ = event.read();
                calls.iter().for_each(|mut call| call.write_all(&1_u64.to_ne_bytes()).unwrap());
            }
        });
        Self { shared, thread: Some(thread) }
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.0.as_fd()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.1.store(true, SeqCst);
        self.shared.0.write(1).unwrap();
        drop(self.thread.take().map(JoinHandle::join));
    }
}
