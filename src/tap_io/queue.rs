//! A TAP queue, and the batches of requests on it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vm_memory::VolatileSlice;

use super::request::{Direction, MAX_BATCH, Outcome, Request, iovec};
use super::uring::Uring;
use crate::tap::SendBuffer;

/// A TAP queue, for the thread that made this value.
pub struct QueueIo {
    file: Arc<File>,
    uring: Option<Uring>,
    pub send_buffer: SendBuffer,
    requests: Vec<Request>,
    vectors: Vec<libc::iovec>,
    /// With a send buffer, the most that each frame may be charged.
    charges: Vec<usize>,
    outcomes: Vec<Outcome>,
}

impl QueueIo {
    /// Without `uring` it makes plain calls. `slots` is where most reads will go.
    pub fn new(file: Arc<File>, mut uring: Option<Uring>, slots: &mut [u8]) -> io::Result<Self> {
        uring.iter_mut().try_for_each(|uring| uring.start(&file, slots))?;
        Ok(Self {
            uring,
            send_buffer: SendBuffer::Unlimited,
            file,
            vectors: Vec::with_capacity(1024),
            requests: Vec::with_capacity(MAX_BATCH.into()),
            charges: Vec::with_capacity(MAX_BATCH.into()),
            outcomes: Vec::with_capacity(MAX_BATCH.into()),
        })
    }

    pub fn batch<'memory>(&mut self) -> Batch<'_, 'memory> {
        self.vectors.clear();
        self.requests.clear();
        self.charges.clear();
        self.outcomes.clear();
        Batch { io: self, memory: PhantomData }
    }

    /// Runs the requests that have no outcome yet, and stops after the first that would block.
    fn run_plain(&mut self, direction: Direction) {
        let (fd, start) = (self.file.as_raw_fd(), self.outcomes.len());
        self.outcomes.resize(self.requests.len(), Ok(0));
        let pending = self.requests[start..].iter().zip(&mut self.outcomes[start..]);
        for (index, (request, outcome)) in pending.enumerate() {
            // SAFETY: `Batch` borrows the memory of every buffer. It is volatile memory, which
            // the kernel may read and write whatever else accesses it.
            match unsafe { request.call(direction, fd, &self.vectors) } {
                Ok(len) => *outcome = Ok(len),
                Err(errno) => {
                    *outcome = Err(errno);
                    if errno == Errno::EAGAIN {
                        return self.outcomes.truncate(start + index + 1);
                    }
                }
            }
        }
    }

    fn run(&mut self, direction: Direction) -> io::Result<&[Outcome]> {
        assert!(self.requests.len() <= MAX_BATCH.into());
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
        let frames = &self.requests[self.outcomes.len()..];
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
        self.outcomes.resize(start + count, Err(Errno::EAGAIN));
        let (requests, outcomes) = (&self.requests[start..][..count], &mut self.outcomes[start..]);
        // SAFETY: as in `run_plain`, and the ring is dropped after an error.
        unsafe { uring.run(direction, requests, &self.vectors, outcomes) }
            .inspect_err(|_| self.uring = None)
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
    /// The frames so far.
    pub fn len(&self) -> usize {
        self.io.requests.len()
    }

    /// Adds frames that are in one piece each.
    #[inline]
    pub fn push_each(&mut self, frames: impl Iterator<Item = VolatileSlice<'memory>> + Clone) {
        self.io.requests.extend(frames.clone().map(|frame| Request::Buffer(iovec(frame))));
        if self.io.send_buffer != SendBuffer::Unlimited {
            self.io
                .charges
                .extend(frames.map(|frame| SendBuffer::charge(Some(frame), frame.len())));
        }
    }

    /// Adds a frame that is made of `parts`.
    pub fn push(&mut self, parts: impl IntoIterator<Item = VolatileSlice<'memory>>) {
        let (vectors, mut first, mut len) = (&mut self.io.vectors, None, 0);
        let start = vectors.len();
        for part in parts {
            (first, len) = (first.or(Some(part)), len + part.len());
            let part = iovec(part);
            match vectors[start..].last_mut() {
                // Guests allocate their buffers from larger blocks, and the kernel copies one
                // faster.
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == part.iov_base => {
                    last.iov_len += part.iov_len
                }
                _ => vectors.push(part),
            }
        }
        let request = match vectors[start..] {
            [one] => Request::Buffer(one),
            _ => Request::Vector(start..vectors.len()),
        };
        self.io.requests.push(request);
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
