//! userfaultfd(2), for a post-copy migration. Only faults in user mode wait for their page, which
//! needs no privilege, and lets the kernel tell at once whether a page is there.
//!
//! The `userfaultfd` crate opens `/dev/userfaultfd` wherever that exists, which the sandbox forbids.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use linux_raw_sys::general::{
    UFFD_API, UFFD_USER_MODE_ONLY, uffdio_api, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE};
use nix::errno::Errno;
use nix::sys::mman::{MmapAdvise, madvise};
use rustix::ioctl::{Updater, ioctl};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// `UFFDIO_REGISTER_MODE_MISSING`.
const MODE_MISSING: u64 = 1;

/// The front end reads the faults from it, and wakes the thread when a page has come.
#[derive(Debug)]
pub struct Userfault(OwnedFd);

impl Userfault {
    /// All that the sandbox has to allow: the flags of the call, and the ioctls.
    pub const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC
        .union(UserfaultfdFlags::NONBLOCK)
        .union(UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY));
    pub const REQUESTS: [u32; 4] = [UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE];

    pub fn new() -> io::Result<Self> {
        // SAFETY: a new descriptor concerns no memory.
        let new = Self(unsafe { userfaultfd(Self::FLAGS) }?);
        let mut api = uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { ioctl(&new, Updater::<UFFDIO_API, _>::new(&mut api)) }?;
        Ok(new)
    }

    /// Fails unless this process can use all that is here.
    pub fn probe() -> io::Result<()> {
        let page = MmapRegion::<()>::new(1).map_err(io::Error::other)?;
        Self::new().and_then(|_| Ok(populate(page.as_volatile_slice())?))
    }

    /// From now on, a thread that touches a missing page of `mapping` waits for it.
    pub fn register(&self, mapping: &MmapRegion) -> io::Result<()> {
        let mut request = uffdio_register { range: range(mapping), mode: MODE_MISSING, ioctls: 0 };
        // SAFETY: the request takes this structure. The mapping is only accessed as volatile memory.
        Ok(unsafe { ioctl(self, Updater::<UFFDIO_REGISTER, _>::new(&mut request)) }?)
    }

    /// Ends that, once all pages have come.
    pub fn unregister(&self, mapping: &MmapRegion) -> io::Result<()> {
        // SAFETY: the request takes this structure, and changes no memory.
        Ok(unsafe { ioctl(self, Updater::<UFFDIO_UNREGISTER, _>::new(&mut range(mapping))) }?)
    }

    /// Ends it while pages are still missing, and puts blank memory in the place of `mapping`. A
    /// thread that waits would otherwise fill its page with zeros, in the guest's own memory.
    pub fn abandon(&self, mapping: &MmapRegion) -> io::Result<()> {
        let flags = MapFlags::FIXED | MapFlags::PRIVATE | MapFlags::NORESERVE;
        let (start, access) = (mapping.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the range is one live mapping of volatile memory, and stays mapped as it was.
        unsafe { mmap_anonymous(start, mapping.size(), access, flags) }?;
        // SAFETY: the request takes this structure, and changes no memory.
        Ok(unsafe { ioctl(self, Updater::<UFFDIO_WAKE, _>::new(&mut range(mapping))) }?)
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn range(mapping: &MmapRegion) -> uffdio_range {
    let len = mapping.size().next_multiple_of(rustix::param::page_size());
    uffdio_range { start: mapping.as_ptr().addr() as u64, len: len as u64 }
}

/// Whether all pages of a slice can be touched without a wait for the front end.
pub fn is_present(bytes: VolatileSlice<'_>) -> bool {
    populate(bytes) != Err(Errno::EFAULT)
}

/// Has the kernel take the faults that reading would.
fn populate(bytes: VolatileSlice<'_>) -> nix::Result<()> {
    let pointer = bytes.ptr_guard_mut().as_ptr();
    let offset = pointer.addr() % rustix::param::page_size();
    let start = NonNull::new(pointer.wrapping_sub(offset).cast()).ok_or(Errno::EINVAL)?;
    // SAFETY: the pages of a slice are mapped, and this advice does not change their contents.
    unsafe { madvise(start, offset + bytes.len(), MmapAdvise::MADV_POPULATE_READ) }
}
