//! An io_uring for one TAP queue. It can read and write that and do nothing else, since seccomp
//! does not see inside it.
//!
//! Invariant: no request ever waits. With `RWF_NOWAIT`, io_uring runs each one inside
//! `io_uring_enter`, in the order given, so nothing is in flight when a batch returns.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use caps::{CapSet, Capability};
use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use nix::errno::Errno;
use vm_memory::VolatileSlice;

use super::request::{Direction, MAX_BATCH, Outcome, Request, iovec};

/// `IORING_UNREGISTER_FILES`, the only change that a ring allows.
pub const UNREGISTER_FILES: u8 = 3;

pub struct Uring {
    ring: IoUring,
    /// It was made with `CAP_IPC_LOCK`. What another ring pins counts against a limit that all
    /// processes of the user share, and a few pairs would use that up.
    may_pin: bool,
    /// The addresses of its registered buffer.
    registered: Range<usize>,
}

impl Uring {
    /// It belongs to the thread that calls `start`.
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_submit_all()
            .setup_r_disabled()
            .build(MAX_BATCH.into())?;
        let may_pin = caps::has_cap(None, CapSet::Effective, Capability::CAP_IPC_LOCK);
        Ok(Self { ring, may_pin: may_pin.unwrap_or(false), registered: 0..0 })
    }

    /// Registers `slots` if it may. The kernel then fills them through its own mapping, without the
    /// barriers around each access to user space.
    pub(super) fn start(&mut self, file: &File, slots: &mut [u8]) -> io::Result<()> {
        let (submitter, buffer) = (self.ring.submitter(), iovec(VolatileSlice::from(&mut *slots)));
        submitter.register_files(&[file.as_raw_fd()])?;
        // SAFETY: the kernel keeps the pages for itself, and writes them only for a request, whose
        // buffers are borrowed.
        let register = || unsafe { submitter.register_buffers(&[buffer]) };
        if self.may_pin && !slots.is_empty() && register().is_ok() {
            self.registered = buffer.iov_base.addr()..buffer.iov_base.addr() + buffer.iov_len;
        }
        submitter.register_restrictions(&mut [
            Restriction::register_op(UNREGISTER_FILES),
            Restriction::sqe_op(opcode::Read::CODE),
            Restriction::sqe_op(opcode::ReadFixed::CODE),
            Restriction::sqe_op(opcode::Readv::CODE),
            Restriction::sqe_op(opcode::Write::CODE),
            Restriction::sqe_op(opcode::Writev::CODE),
            Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
        ])?;
        submitter.register_enable_rings()
    }

    /// Runs up to `MAX_BATCH` requests, and stores the outcome of each.
    ///
    /// # Safety
    ///
    /// Their buffers must be memory that the kernel may read and write. After an error the ring
    /// must be dropped before they are.
    pub(super) unsafe fn run(
        &mut self,
        direction: Direction,
        requests: &[Request],
        vectors: &[libc::iovec],
        outcomes: &mut [Outcome],
    ) -> io::Result<()> {
        let mut submissions = self.ring.submission();
        for (request, index) in requests.iter().zip(0..) {
            let entry = entry(direction, request, vectors, &self.registered).user_data(index);
            // SAFETY: the caller vouches for the buffers, and this function succeeds only when
            // every request has completed.
            unsafe { submissions.push(&entry) }.expect("the ring holds a whole batch");
        }
        drop(submissions);

        let mut pending = requests.len();
        while pending > 0 {
            match self.ring.submit_and_wait(pending) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            for completion in self.ring.completion() {
                let index = usize::try_from(completion.user_data()).expect("an index of ours");
                let result = completion.result();
                outcomes[index] = u32::try_from(result).map_err(|_| Errno::from_raw(-result));
                pending -= 1;
            }
        }
        Ok(())
    }
}

impl Drop for Uring {
    /// Closing the ring alone would keep the TAP busy for a while after the process has ended.
    fn drop(&mut self) {
        let _ = self.ring.submitter().unregister_files();
    }
}

#[inline]
fn entry(
    direction: Direction,
    request: &Request,
    vectors: &[libc::iovec],
    registered: &Range<usize>,
) -> squeue::Entry {
    const FILE: types::Fixed = types::Fixed(0);
    const FLAGS: i32 = libc::RWF_NOWAIT;
    let narrow = |len: usize| u32::try_from(len).unwrap_or(u32::MAX);
    match request {
        Request::Buffer(one) => {
            let (base, len) = (one.iov_base.cast::<u8>(), narrow(one.iov_len));
            match direction {
                Direction::Read if registered.contains(&base.addr()) => {
                    opcode::ReadFixed::new(FILE, base, len, 0).rw_flags(FLAGS).build()
                }
                Direction::Read => opcode::Read::new(FILE, base, len).rw_flags(FLAGS).build(),
                Direction::Write => opcode::Write::new(FILE, base, len).rw_flags(FLAGS).build(),
            }
        }
        Request::Vector(range) => {
            let (vector, len) = (vectors[range.clone()].as_ptr(), narrow(range.len()));
            match direction {
                Direction::Read => opcode::Readv::new(FILE, vector, len).rw_flags(FLAGS).build(),
                Direction::Write => opcode::Writev::new(FILE, vector, len).rw_flags(FLAGS).build(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_other_operations_and_other_files() {
        let file = File::open("/dev/null").unwrap();
        let mut uring = Uring::new().unwrap();
        uring.start(&file, &mut []).unwrap();
        let uring = &mut uring.ring;
        let read = |fd| opcode::Read::new(fd, std::ptr::null_mut(), 0).build();
        for (entry, expected) in [
            (opcode::Read::new(types::Fixed(0), std::ptr::null_mut(), 0).build(), 0),
            (read(types::Fd(file.as_raw_fd())), -libc::EACCES),
            (opcode::Fsync::new(types::Fixed(0)).build(), -libc::EACCES),
        ] {
            // SAFETY: none of the requests accesses memory.
            unsafe { uring.submission().push(&entry) }.unwrap();
            uring.submit_and_wait(1).unwrap();
            assert_eq!(uring.completion().next().unwrap().result(), expected);
        }
        assert!(uring.submitter().register_files_update(0, &[file.as_raw_fd()]).is_err());
    }
}
