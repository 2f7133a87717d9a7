//! The system calls that the rig needs and `nix` lacks.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use io_uring::{IoUring, opcode, squeue, types};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use vmm_sys_util::eventfd::EventFd;

/// The kernel's flag.
pub const IFF_BACKPRESSURE: i32 = 0x80;
/// The flags with which the backend wants its queues opened.
pub const TAP_FLAGS: i32 = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Opens a device file as a TAP queue must be opened.
pub fn open_device(path: impl AsRef<std::path::Path>) -> File {
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path).unwrap()
}

/// Opens a queue of the TAP `name`, and creates the device if need be.
pub fn open_tap(name: &str, flags: i32) -> File {
    let queue = open_device("/dev/net/tun");
    configure_queue(&queue, libc::TUNSETIFF, name, flags);
    queue
}

/// Attaches a queue of a multiqueue TAP, or detaches it.
pub fn set_attached(queue: &File, attached: bool) {
    let flags = if attached { libc::IFF_ATTACH_QUEUE } else { libc::IFF_DETACH_QUEUE };
    configure_queue(queue, libc::TUNSETQUEUE, "", flags);
}

fn configure_queue(queue: &File, request: libc::Ioctl, name: &str, flags: i32) {
    let mut ifreq = [0_u8; size_of::<libc::ifreq>()];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    ifreq[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_le_bytes()[..2]);
    // SAFETY: the callers' requests access one `ifreq`.
    check(unsafe { libc::ioctl(queue.as_raw_fd(), request, ifreq.as_mut_ptr()) }).unwrap();
}

pub(crate) fn int_request(file: impl AsFd, request: libc::Ioctl, mut value: i32) -> i32 {
    // SAFETY: the callers' requests access one int.
    check(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request, &raw mut value) }).unwrap();
    value
}

/// Wakes the threads that wait for pages of a userfaultfd's process.
pub(crate) fn wake_faults(userfault: impl AsFd, start: u64, len: u64) {
    const UFFDIO_WAKE: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 2);
    // SAFETY: the request reads a start and a length.
    check(unsafe {
        libc::ioctl(userfault.as_fd().as_raw_fd(), UFFDIO_WAKE, [start, len].as_ptr())
    })
    .unwrap();
}

/// The same eventfd, as the `vhost` crate wants it.
pub(crate) fn share_event(event: impl AsFd) -> EventFd {
    let copy = event.as_fd().try_clone_to_owned().unwrap();
    // SAFETY: the copy has no other owner.
    unsafe { EventFd::from_raw_fd(copy.into_raw_fd()) }
}

/// Sets the length of the virtio-net header.
pub fn set_header_len(queue: &File, len: i32) {
    int_request(queue, libc::TUNSETVNETHDRSZ, len);
}

/// Limits the bytes that a queue may have on their way through the host.
pub fn set_tap_send_buffer(queue: &File, bytes: i32) {
    int_request(queue, libc::TUNSETSNDBUF, bytes);
}

/// The flags for TAP devices that this kernel knows.
pub(crate) fn tap_features(queue: &File) -> i32 {
    int_request(queue, libc::TUNGETFEATURES, 0)
}

pub(crate) fn set_offloads(queue: &File, offloads: u32) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETOFFLOAD, u64::from(offloads)) })
        .map(drop)
}

/// Whether an io_uring of the kind that the backend uses can read `queue` without waiting.
pub(crate) fn uring_reads(queue: &File) -> bool {
    let Ok(mut uring) =
        IoUring::<squeue::Entry>::builder().setup_single_issuer().setup_defer_taskrun().build(1)
    else {
        return false;
    };
    let read = opcode::Read::new(types::Fd(queue.as_raw_fd()), std::ptr::null_mut(), 0);
    // SAFETY: a read of no bytes accesses no memory.
    unsafe { uring.submission().push(&read.rw_flags(libc::RWF_NOWAIT).build()) }.unwrap();
    uring.submit_and_wait(1).unwrap();
    uring.completion().all(|done| done.result() == 0 || done.result() == -libc::EAGAIN)
}

/// What an XDP program does with each frame.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Xdp {
    Drop = 1,
    Pass = 2,
}

/// Has the driver of `device` run such a program, for as long as the returned link is open.
pub fn attach_xdp(device: &str, verdict: Xdp) -> OwnedFd {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;
    const PROG_TYPE_XDP: u64 = 6;
    const ATTACH_XDP: u64 = 37;
    const DRIVER_MODE: u64 = 4;
    // `r0 = verdict`, and `exit`.
    let steps: [u64; 2] = [0xb7 | (verdict as u64) << 32, 0x95];
    let bpf = |command: i32, attributes: &[u64]| {
        // SAFETY: the kernel reads `attributes`, and the program and licence to which those point.
        let fd = unsafe {
            libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
        };
        let fd = check(fd.try_into().unwrap()).unwrap();
        // SAFETY: both commands return a new descriptor.
        unsafe { OwnedFd::from_raw_fd(fd) }
    };
    let (code, licence) =
        (steps.as_ptr().expose_provenance() as u64, c"Apache-2.0".as_ptr().addr() as u64);
    let program = bpf(PROG_LOAD, &[PROG_TYPE_XDP | (steps.len() as u64) << 32, code, licence]);
    let index = u64::from(nix::net::if_::if_nametoindex(device).unwrap());
    let fd = u64::from(program.as_raw_fd().cast_unsigned());
    bpf(LINK_CREATE, &[fd | index << 32, ATTACH_XDP | DRIVER_MODE << 32])
}

/// Sets a socket option that is an int.
pub fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) {
    set_option_words(socket, level, name, &[value]);
}

/// Sets a socket option that is several ints.
pub fn set_option_words(socket: impl AsFd, level: i32, name: i32, words: &[i32]) {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(words).try_into().unwrap());
    // SAFETY: the kernel reads no more than the length that is given.
    check(unsafe { libc::setsockopt(fd, level, name, words.as_ptr().cast(), len) }).unwrap();
}

pub(crate) fn bind_packet_socket(socket: impl AsFd, device: u32, protocol: u16) {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET.try_into().unwrap(),
        sll_protocol: protocol.to_be(),
        sll_ifindex: device.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address).try_into().unwrap();
    // SAFETY: `address` has the length that is given.
    check(unsafe { libc::bind(socket.as_fd().as_raw_fd(), (&raw const address).cast(), len) })
        .unwrap();
}

/// Sends datagrams until one fails, and returns how many were sent.
pub(crate) fn send_many(socket: impl AsFd, datagrams: &[Vec<u8>]) -> io::Result<usize> {
    let buffer = |bytes: &Vec<u8>| libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let mut buffers: Vec<_> = datagrams.iter().map(buffer).collect();
    let header = |buffer: &mut libc::iovec| {
        // SAFETY: all zeroes is a valid `mmsghdr`.
        let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
        (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (buffer, 1);
        header
    };
    let mut headers: Vec<_> = buffers.iter_mut().map(header).collect();
    let count = headers.len().try_into().unwrap();
    // SAFETY: each header points to one buffer, which points to a datagram; all outlive the call.
    let sent = check(unsafe {
        libc::sendmmsg(socket.as_fd().as_raw_fd(), headers.as_mut_ptr(), count, 0)
    })?;
    Ok(sent.try_into().unwrap())
}

/// Has the child killed when the thread that starts it ends, so that nothing is left running.
pub(crate) fn die_with_parent(command: &mut Command) {
    // SAFETY: prctl is async-signal-safe.
    unsafe {
        command.pre_exec(|| check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)).map(drop))
    };
}

/// Leaves `fd` open in the child under the number `target`. It must stay open until the spawn.
pub fn inherit(command: &mut Command, fd: impl AsFd, target: RawFd) {
    let fd = fd.as_fd().as_raw_fd();
    // SAFETY: dup2 and fcntl are async-signal-safe, and change only the child's descriptors.
    unsafe {
        command.pre_exec(move || {
            check(libc::dup2(fd, target))?;
            check(libc::fcntl(target, libc::F_SETFD, 0)).map(drop)
        })
    };
}

/// Leaves `fd` open in the child under its own number, which is returned.
pub fn pass(command: &mut Command, fd: impl AsFd) -> String {
    let number = fd.as_fd().as_raw_fd();
    inherit(command, fd, number);
    number.to_string()
}

/// Makes the system call `number` fail with EPERM in the child, as a container's filter does.
pub fn forbid(command: &mut Command, number: libc::c_long) {
    forbid_matching(command, &[(0, number.try_into().unwrap())]);
}

/// The same for one request of `ptrace`.
pub fn forbid_ptrace(command: &mut Command, request: u32) {
    forbid_matching(command, &[(0, libc::SYS_ptrace.try_into().unwrap()), (16, request)]);
}

/// The same for one request of `ioctl`.
pub fn forbid_ioctl(command: &mut Command, request: libc::Ioctl) {
    let [a, b, c, d, ..] = request.to_le_bytes();
    let request = u32::from_le_bytes([a, b, c, d]);
    forbid_matching(command, &[(0, libc::SYS_ioctl.try_into().unwrap()), (24, request)]);
}

/// Each of `words` is an offset into `struct seccomp_data`, and the value there.
fn forbid_matching(command: &mut Command, words: &[(u32, u32)]) {
    let step = |code, jf, k| libc::sock_filter { code, jt: 0, jf, k };
    let allow = step(0x06, 0, libc::SECCOMP_RET_ALLOW);
    let unless = |(offset, value)| {
        [step(0x20, 0, offset), libc::sock_filter { jt: 1, ..step(0x15, 0, value) }, allow]
    };
    let mut filter = Vec::from_iter(words.iter().copied().flat_map(unless));
    filter.push(step(0x06, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned()));
    let len = filter.len().try_into().unwrap();
    // SAFETY: prctl is async-signal-safe, and only reads the program.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
            check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program))
                .map(drop)
        })
    };
}

/// Pins the calling thread, and those that it starts, to `cpus`.
pub fn pin(cpus: impl IntoIterator<Item = usize>) {
    pin_thread(0, cpus);
}

/// Pins the thread with the id `thread` to `cpus`.
pub fn pin_thread(thread: i32, cpus: impl IntoIterator<Item = usize>) {
    let mut set = CpuSet::new();
    cpus.into_iter().for_each(|cpu| set.set(cpu).unwrap());
    sched_setaffinity(Pid::from_raw(thread), &set).expect("CPUs that this machine has");
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> std::time::Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

/// Gives the thread with the id `thread`, or for 0 the calling one, `SCHED_FIFO` at `priority`. What
/// the thread starts inherits that.
pub fn set_fifo_priority(thread: i32, priority: i32) {
    // SAFETY: `sched_param` holds only integers, for which zeros are valid.
    let mut parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    parameters.sched_priority = priority;
    // SAFETY: the call only reads the parameters.
    check(unsafe { libc::sched_setscheduler(thread, libc::SCHED_FIFO, &parameters) }).unwrap();
}
