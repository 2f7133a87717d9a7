//! Operations on descriptors, mappings and processes.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command};
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::mman::{MmapAdvise, madvise};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Gid, Uid, getpid, getppid, setgid, setgroups, setuid};
use vhost::vhost_user::{BackendReqHandler, VhostUserBackendReqHandler};
use vm_memory::MmapRegion;

pub fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
    fcntl(&fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(())
}

/// A dump would disclose a guest's memory, and allocate all of it.
pub fn leave_out_of_core_dumps(mapping: &MmapRegion) -> io::Result<()> {
    let start = NonNull::new(mapping.as_ptr().cast()).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the range is one live mapping, and this advice changes neither it nor its contents.
    Ok(unsafe { madvise(start, mapping.size(), MmapAdvise::MADV_DONTDUMP) }?)
}

/// The 32 bits of an ioctl request that the kernel looks at. C libraries differ in its type.
pub fn request_number(request: libc::Ioctl) -> u64 {
    let [a, b, c, d, ..] = request.to_le_bytes();
    u32::from_le_bytes([a, b, c, d]).into()
}

/// Has `decoder` use `socket` from now on, for which the `vhost` crate has no call.
pub fn replace_socket<S: VhostUserBackendReqHandler>(
    decoder: &mut BackendReqHandler<S>,
    socket: &UnixStream,
) -> io::Result<()> {
    // SAFETY: a `BackendReqHandler` owns the descriptor that it shows, and `&mut` keeps all others
    // from using that. It stays open, and a Unix stream socket.
    let result = unsafe { libc::dup3(socket.as_raw_fd(), decoder.as_raw_fd(), libc::O_CLOEXEC) };
    nix::errno::Errno::result(result).map(drop).map_err(Into::into)
}

/// Starts `command` as an orphan in a session of its own, and returns its output if that is piped.
pub fn spawn_daemon(mut command: Command) -> io::Result<Option<ChildStdout>> {
    // SAFETY: with these arguments, daemon(3) calls only fork, _exit and setsid, which are
    // async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::daemon(true, true)?)) };
    let mut go_between = command.spawn()?;
    go_between.wait()?;
    Ok(go_between.stdout)
}

/// Whom a program runs as.
#[derive(Clone, Debug)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// The kernel will send `command` the `signal` when the calling thread ends, however that does. A
/// change of the `user` would undo that, so it is made here. It starts with no signal blocked.
pub fn end_with_parent(command: &mut Command, signal: Signal, user: Option<User>) {
    let parent = getpid();
    let prepare = move || {
        if let Some(user) = &user {
            setgroups(&user.groups)?;
            setgid(user.gid)?;
            setuid(user.uid)?;
        }
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(signal)?;
        if getppid() == parent { Ok(()) } else { Err(nix::errno::Errno::ESRCH.into()) }
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}
