//! Loops that only read or write a TAP: what the backend is measured against.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};

use crate::load::Load;

const BATCH: usize = 64;
const SLOT: usize = 65_600;
const HEADER: usize = 12;

#[derive(Clone, Copy)]
pub enum Reference {
    /// A system call for each frame, always with the same buffer for a flow.
    Bare,
    /// Likewise, with 256 buffers in turn, as a guest has.
    ManyBuffers,
    /// 64 requests for each system call: the least that a backend with io_uring can take.
    Uring,
}

impl Reference {
    /// Returns a loop that moves a round of `load`.
    pub fn prepare(self, mut tap: &File, load: Load) -> impl FnMut() {
        let (rx, frames, samples) = (load.is_rx(), load.count(), load.samples(load.flows()));
        let (expected, offered) = (HEADER + load.len, if rx { SLOT } else { HEADER + load.len });
        let slot = |(header, frame): &([u8; 10], Vec<u8>)| {
            let mut slot = [&header[..], &[0; 2], frame].concat();
            slot.resize(offered, 0);
            slot
        };
        let count = [samples.len(), 256, BATCH][self as usize];
        let mut slots = Vec::from_iter(samples.iter().cycle().take(count).map(slot));
        let mut uring = matches!(self, Self::Uring).then(|| {
            let uring: IoUring =
                IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(64).unwrap();
            uring.submitter().register_files(&[tap.as_raw_fd()]).unwrap();
            uring
        });
        move || match &mut uring {
            Some(uring) => {
                (0..frames / BATCH).for_each(|_| batch(uring, &mut slots, rx, offered, expected))
            }
            None => {
                for (number, index) in (0..frames).zip((0..slots.len()).cycle()) {
                    let buffer = &mut slots[index];
                    if let Some((at, bytes)) = load.patch(number) {
                        buffer[HEADER + at..][..bytes.len()].copy_from_slice(&bytes);
                    }
                    let len = if rx { read(tap, buffer) } else { tap.write(buffer).unwrap() };
                    assert_eq!(len, expected);
                }
            }
        }
    }
}

/// A qdisc may refill a short ring only a moment after that has run empty.
fn read(mut tap: &File, buffer: &mut [u8]) -> usize {
    (0..10_000_000).find_map(|_| tap.read(buffer).ok()).expect("a frame in the TAP")
}

fn batch(uring: &mut IoUring, slots: &mut [Vec<u8>], rx: bool, offered: usize, expected: usize) {
    let (file, len) = (types::Fixed(0), offered.try_into().unwrap());
    for slot in slots {
        let entry = match rx {
            true => {
                opcode::Read::new(file, slot.as_mut_ptr(), len).rw_flags(libc::RWF_NOWAIT).build()
            }
            false => {
                opcode::Write::new(file, slot.as_ptr(), len).rw_flags(libc::RWF_NOWAIT).build()
            }
        };
        // SAFETY: the slot has `len` bytes, and all requests complete before this function returns.
        unsafe { uring.submission().push(&entry) }.unwrap();
    }
    uring.submit_and_wait(BATCH).unwrap();
    assert_eq!(
        uring.completion().filter(|entry| usize::try_from(entry.result()) == Ok(expected)).count(),
        BATCH
    );
}
