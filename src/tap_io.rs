//! The hot path's system calls: batches of reads or writes on one TAP queue, in order, with
//! io_uring or one by one. Each worker has a [`QueueIo`].
//!
//! Invariant: no request ever waits. With `RWF_NOWAIT`, io_uring runs each one inside
//! `io_uring_enter`, in the order given, so nothing is in flight when a batch returns and no buffer
//! outlives its borrow.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vm_memory::VolatileSlice;

use crate::tap::SendBuffer;

/// The most frames per system call: vhost-net's `VHOST_NET_BATCH`, and the budget of a NAPI poll.
pub const MAX_BATCH: u8 = 64;

/// `IORING_UNREGISTER_FILES`, the only change that a ring allows.
pub const UNREGISTER_FILES: u8 = 3;

/// The bytes that one request moved.
pub type Outcome = Result<usize, Errno>;

/// How batches reach the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Engine {
    Uring,
    Plain,
}

impl Engine {
    /// Tries io_uring, on `queue` if there is one: older kernels refuse `RWF_NOWAIT` on a TAP.
    pub fn probe_uring(queue: Option<&Arc<File>>) -> io::Result<()> {
        let Some(queue) = queue else { return IoUring::new(1).map(drop) };
        let mut io = QueueIo::new(queue.clone(), Self::Uring)?;
        let mut batch = io.batch();
        // Empty reads take no frame. Two, because a batch of one does not use the ring.
        for _ in 0..2 {
            batch.push([VolatileSlice::from(&mut [][..])]);
        }
        match batch.read()?[0] {
            Ok(_) | Err(Errno::EAGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Read,
    Write,
}

/// A TAP queue, for the thread that made this value.
pub struct QueueIo {
    file: Arc<File>,
    uring: Option<IoUring>,
    pub send_buffer: SendBuffer,
    buffers: Vec<libc::iovec>,
    /// Each frame's part of `buffers`.
    frames: Vec<Range<usize>>,
    /// With a send buffer, the most that each frame may be charged.
    charges: Vec<usize>,
    outcomes: Vec<Outcome>,
}

impl QueueIo {
    pub fn new(file: Arc<File>, engine: Engine) -> io::Result<Self> {
        Ok(Self {
            uring: (engine == Engine::Uring).then(|| restricted_uring(&file)).transpose()?,
            send_buffer: SendBuffer::Unlimited,
            file,
            buffers: Vec::with_capacity(1024),
            frames: Vec::with_capacity(MAX_BATCH.into()),
            charges: Vec::with_capacity(MAX_BATCH.into()),
            outcomes: Vec::with_capacity(MAX_BATCH.into()),
        })
    }

    pub fn batch<'memory>(&mut self) -> Batch<'_, 'memory> {
        self.buffers.clear();
        self.frames.clear();
        self.charges.clear();
        self.outcomes.clear();
        Batch { io: self, memory: PhantomData }
    }

    /// Runs the requests that have no outcome yet, and stops after the first that would block.
    fn run_plain(&mut self, direction: Direction) {
        let fd = self.file.as_raw_fd();
        for frame in &self.frames[self.outcomes.len()..] {
            let buffers = &self.buffers[frame.clone()];
            let count = libc::c_int::try_from(buffers.len()).unwrap_or(libc::c_int::MAX);
            // SAFETY: `Batch` borrows the memory of every buffer. It is volatile memory, which
            // the kernel may read and write whatever else accesses it.
            let result = unsafe {
                match (direction, buffers) {
                    (Direction::Read, [one]) => libc::read(fd, one.iov_base, one.iov_len),
                    (Direction::Write, [one]) => libc::write(fd, one.iov_base, one.iov_len),
                    (Direction::Read, _) => libc::readv(fd, buffers.as_ptr(), count),
                    (Direction::Write, _) => libc::writev(fd, buffers.as_ptr(), count),
                }
            };
            let outcome = usize::try_from(result).map_err(|_| Errno::last());
            self.outcomes.push(outcome);
            if outcome == Err(Errno::EAGAIN) {
                break;
            }
        }
    }

    fn run(&mut self, direction: Direction) -> io::Result<&[Outcome]> {
        while let count @ 2.. = self.requests_for_uring(direction) {
            self.run_uring(direction, count)?;
            if self.outcomes.last() == Some(&Err(Errno::EAGAIN)) {
                return Ok(&self.outcomes);
            }
        }
        self.run_plain(direction);
        Ok(&self.outcomes)
    }

    /// How many of the next requests may go in one call. A write that fails for want of room there
    /// could be overtaken by the next, so those are only writes that cannot.
    fn requests_for_uring(&self, direction: Direction) -> usize {
        let frames = &self.frames[self.outcomes.len()..];
        let is_writable = || {
            let mut queue = [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)];
            poll(&mut queue, PollTimeout::ZERO).is_ok() && queue[0].all() == Some(true)
        };
        match (direction, self.send_buffer) {
            _ if self.uring.is_none() => 0,
            (Direction::Read, _) | (_, SendBuffer::Unlimited) => frames.len(),
            (Direction::Write, buffer) => {
                match buffer.frames_that_fit(&self.charges[self.outcomes.len()..]) {
                    count @ 2.. if is_writable() => count,
                    _ => 0,
                }
            }
        }
    }

    fn run_uring(&mut self, direction: Direction, count: usize) -> io::Result<()> {
        let (uring, start) = (self.uring.as_mut().expect("a ring"), self.outcomes.len());
        let mut submissions = uring.submission();
        for (frame, index) in self.frames[start..][..count].iter().zip(start as u64..) {
            let entry = request(direction, &self.buffers[frame.clone()]).user_data(index);
            // SAFETY: `Batch` borrows the memory of every buffer, and this function returns only
            // when every request has completed, or with the ring that holds them closed.
            unsafe { submissions.push(&entry) }.expect("the ring holds a whole batch");
        }
        drop(submissions);

        self.outcomes.resize(start + count, Err(Errno::EAGAIN));
        let mut pending = count;
        while pending > 0 {
            match uring.submit_and_wait(pending) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    self.uring = None;
                    return Err(error);
                }
                _ => {}
            }
            for completion in uring.completion() {
                let index = usize::try_from(completion.user_data()).expect("an index of ours");
                let result = completion.result();
                self.outcomes[index] =
                    usize::try_from(result).map_err(|_| Errno::from_raw(-result));
                pending -= 1;
            }
        }
        Ok(())
    }
}

impl Drop for QueueIo {
    /// Closing the ring alone would keep the TAP busy for a while after the process has ended.
    fn drop(&mut self) {
        if let Some(uring) = &self.uring {
            let _ = uring.submitter().unregister_files();
        }
    }
}

impl AsRawFd for QueueIo {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

/// Up to `MAX_BATCH` frames to read or write.
pub struct Batch<'io, 'memory> {
    io: &'io mut QueueIo,
    memory: PhantomData<VolatileSlice<'memory>>,
}

impl<'io, 'memory> Batch<'io, 'memory> {
    /// Adds one frame, made of `parts`.
    pub fn push(&mut self, parts: impl IntoIterator<Item = VolatileSlice<'memory>>) {
        assert!(self.io.frames.len() < MAX_BATCH.into());
        let start = self.io.buffers.len();
        let (mut first, mut len) = (None, 0);
        for part in parts {
            (first, len) = (first.or(Some(part)), len + part.len());
            let base = part.ptr_guard_mut().as_ptr().cast();
            match self.io.buffers[start..].last_mut() {
                // Guests allocate their buffers from larger blocks, and the kernel copies one
                // faster.
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == base => {
                    last.iov_len += part.len()
                }
                _ => self.io.buffers.push(libc::iovec { iov_base: base, iov_len: part.len() }),
            }
        }
        self.io.frames.push(start..self.io.buffers.len());
        if self.io.send_buffer != SendBuffer::Unlimited {
            self.io.charges.push(SendBuffer::charge(first, len));
        }
    }

    /// The outcomes may end early, after an `EAGAIN`; and a frame may follow an `EAGAIN`.
    pub fn read(self) -> io::Result<&'io [Outcome]> {
        self.io.run(Direction::Read)
    }

    /// The outcomes end early if the TAP has no room; the rest was not written.
    pub fn write(self) -> io::Result<&'io [Outcome]> {
        let can_block = self.io.send_buffer != SendBuffer::Unlimited;
        let mut outcomes = self.io.run(Direction::Write)?;
        while let ([written @ .., Err(Errno::EAGAIN)], true) = (outcomes, can_block) {
            outcomes = written;
        }
        Ok(outcomes)
    }
}

fn request(direction: Direction, buffers: &[libc::iovec]) -> squeue::Entry {
    const FILE: types::Fixed = types::Fixed(0);
    const FLAGS: i32 = libc::RWF_NOWAIT;
    let len = |len: usize| u32::try_from(len).unwrap_or(u32::MAX);
    match (direction, buffers) {
        (Direction::Read, [one]) => {
            opcode::Read::new(FILE, one.iov_base.cast(), len(one.iov_len)).rw_flags(FLAGS).build()
        }
        (Direction::Write, [one]) => {
            opcode::Write::new(FILE, one.iov_base.cast(), len(one.iov_len)).rw_flags(FLAGS).build()
        }
        (Direction::Read, _) => {
            opcode::Readv::new(FILE, buffers.as_ptr(), len(buffers.len())).rw_flags(FLAGS).build()
        }
        (Direction::Write, _) => {
            opcode::Writev::new(FILE, buffers.as_ptr(), len(buffers.len())).rw_flags(FLAGS).build()
        }
    }
}

/// A ring that can read and write `file` and do nothing else, since seccomp does not see inside it.
fn restricted_uring(file: &File) -> io::Result<IoUring> {
    let uring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_submit_all()
        .setup_r_disabled()
        .build(MAX_BATCH.into())?;
    let submitter = uring.submitter();
    submitter.register_files(&[file.as_raw_fd()])?;
    submitter.register_restrictions(&mut [
        Restriction::register_op(UNREGISTER_FILES),
        Restriction::sqe_op(opcode::Read::CODE),
        Restriction::sqe_op(opcode::Readv::CODE),
        Restriction::sqe_op(opcode::Write::CODE),
        Restriction::sqe_op(opcode::Writev::CODE),
        Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
    ])?;
    submitter.register_enable_rings()?;
    Ok(uring)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_other_operations_and_other_files() {
        let file = File::open("/dev/null").unwrap();
        let mut uring = restricted_uring(&file).unwrap();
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
