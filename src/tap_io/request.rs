//! One read or write of a frame, as either engine takes it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::RawFd;

use nix::errno::Errno;
use vm_memory::VolatileSlice;

/// The most frames per system call: vhost-net's `VHOST_NET_BATCH`, and the budget of a NAPI poll.
pub const MAX_BATCH: u8 = 64;

/// The bytes that one request moved.
pub type Outcome = Result<u32, Errno>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// Where a frame is. The kernel takes one buffer with less work than a vector of one.
#[derive(Clone)]
pub enum Request {
    Buffer(libc::iovec),
    /// A part of the batch's vectors.
    Vector(Range<usize>),
}

#[inline]
pub fn iovec(slice: VolatileSlice<'_>) -> libc::iovec {
    libc::iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() }
}

impl Request {
    /// Makes a system call for it. The C library's `read` and `write` would each add some fifty
    /// instructions, to be points of cancellation.
    ///
    /// # Safety
    ///
    /// Its buffers must be memory that the kernel may read and write.
    #[inline]
    pub unsafe fn call(&self, direction: Direction, fd: RawFd, vectors: &[libc::iovec]) -> Outcome {
        let (calls, pointer, len) = match self {
            Self::Buffer(one) => {
                ([libc::SYS_read, libc::SYS_write], one.iov_base.cast_const(), one.iov_len)
            }
            Self::Vector(range) => {
                let vector = &vectors[range.clone()];
                ([libc::SYS_readv, libc::SYS_writev], vector.as_ptr().cast(), vector.len())
            }
        };
        // SAFETY: the caller vouches for the buffers, and these calls access nothing else.
        let result = unsafe {
            libc::syscall(calls[direction as usize], libc::c_long::from(fd), pointer, len)
        };
        u32::try_from(result).map_err(|_| Errno::last())
    }
}
