//! The ioctls of a TAP queue, behind safe functions.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use libc::{Ioctl, c_int};
use nix::unistd::Uid;
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref, ioctl_with_val};
use vmm_sys_util::syscall::SyscallReturnCode;

use crate::packet::Offloads;
use crate::sys::request_number;

/// The requests that are still made once the backend serves.
pub const RUNTIME_REQUESTS: [Ioctl; 9] = [
    libc::TUNGETIFF,
    libc::SIOCGIFHWADDR as Ioctl,
    libc::TUNGETSNDBUF,
    libc::TUNSETSNDBUF,
    libc::TUNSETOFFLOAD,
    libc::TUNSETQUEUE,
    libc::TUNSETCARRIER,
    libc::TUNATTACHFILTER,
    libc::TUNDETACHFILTER,
];

bitflags::bitflags! {
    /// The kernel's `IFF_*` flags for TAP devices.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u16 {
        const TAP = 0x0002;
        /// Older kernels ignore it.
        const NO_CARRIER = 0x0040;
        const BACKPRESSURE = 0x0080;
        const MULTI_QUEUE = 0x0100;
        const ATTACH_QUEUE = 0x0200;
        const DETACH_QUEUE = 0x0400;
        /// Also `IFF_NOFILTER`: a filter left by an earlier process is not inherited.
        const NO_PI = 0x1000;
        const VNET_HDR = 0x4000;
        /// Fail rather than attach to a device that exists.
        const EXCLUSIVE = 0x8000;
    }
}

/// A `struct ifreq`, with its union as bytes.
#[derive(Default)]
#[repr(C, align(8))]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    data: [u8; 24],
}

const _: () = assert!(size_of::<Request>() >= size_of::<libc::ifreq>());

impl Request {
    fn new(name: &str, flags: Flags) -> Self {
        let mut request = Self::default();
        for (to, from) in request.name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = from;
        }
        request.data[..2].copy_from_slice(&flags.bits().to_ne_bytes());
        request
    }

    fn issue(mut self, queue: &File, request: Ioctl) -> io::Result<Self> {
        // SAFETY: the callers' requests access one `ifreq`, without following a pointer in it.
        SyscallReturnCode(unsafe { ioctl_with_mut_ref(queue, request_number(request), &mut self) })
            .into_result()?;
        Ok(self)
    }
}

fn with_int(queue: &File, request: Ioctl, mut value: c_int) -> io::Result<c_int> {
    // SAFETY: the callers' requests read or write one int.
    SyscallReturnCode(unsafe { ioctl_with_mut_ref(queue, request_number(request), &mut value) })
        .into_result()?;
    Ok(value)
}

/// The flags that this kernel knows.
pub fn supported_flags(queue: &File) -> io::Result<Flags> {
    let [low, high, ..] = with_int(queue, libc::TUNGETFEATURES, 0)?.to_le_bytes();
    Ok(Flags::from_bits_retain(u16::from_le_bytes([low, high])))
}

/// Makes `queue` a queue of the device `name`, which is created if need be.
pub fn set_interface(queue: &File, name: &str, flags: Flags) -> io::Result<()> {
    Request::new(name, flags).issue(queue, libc::TUNSETIFF).map(drop)
}

/// The name and flags of the queue's device.
pub fn interface(queue: &File) -> io::Result<(String, Flags)> {
    let Request { name, data } = Request::default().issue(queue, libc::TUNGETIFF)?;
    let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
    let flags = Flags::from_bits_retain(u16::from_ne_bytes([data[0], data[1]]));
    Ok((String::from_utf8_lossy(name).into_owned(), flags))
}

pub fn hardware_address(queue: &File) -> io::Result<Vec<u8>> {
    Ok(Request::default().issue(queue, libc::SIOCGIFHWADDR as Ioctl)?.data[2..8].to_vec())
}

/// Lets the kernel steer flows to the queue, or not. A detach purges the queue's ring.
pub fn set_attached(queue: &File, attached: bool) -> io::Result<()> {
    let flags = if attached { Flags::ATTACH_QUEUE } else { Flags::DETACH_QUEUE };
    Request::new("", flags).issue(queue, libc::TUNSETQUEUE).map(drop)
}

pub fn set_header_len(queue: &File, len: usize) -> io::Result<()> {
    with_int(queue, libc::TUNSETVNETHDRSZ, len.try_into().map_err(io::Error::other)?).map(drop)
}

pub fn set_carrier(queue: &File, on: bool) -> io::Result<()> {
    with_int(queue, libc::TUNSETCARRIER, on.into()).map(drop)
}

/// The size of the queue's send buffer. A TAP's default is `c_int::MAX`.
pub fn send_buffer(queue: &File) -> io::Result<c_int> {
    with_int(queue, libc::TUNGETSNDBUF, 0)
}

/// On a TAP this sets it for all attached queues, and on a macvtap for this one.
pub fn set_send_buffer(queue: &File, bytes: c_int) -> io::Result<()> {
    with_int(queue, libc::TUNSETSNDBUF, bytes).map(drop)
}

fn with_value(queue: &File, request: Ioctl, value: u32) -> io::Result<()> {
    // SAFETY: the callers' requests take their argument by value.
    SyscallReturnCode(unsafe { ioctl_with_val(queue, request_number(request), value.into()) })
        .into_empty_result()
}

/// Lets the device outlive its queues.
pub fn set_persistent(queue: &File) -> io::Result<()> {
    with_value(queue, libc::TUNSETPERSIST, 1)
}

pub fn set_owner(queue: &File, user: Uid) -> io::Result<()> {
    with_value(queue, libc::TUNSETOWNER, user.as_raw())
}

pub fn set_offloads(queue: &File, offloads: Offloads) -> io::Result<()> {
    with_value(queue, libc::TUNSETOFFLOAD, offloads.bits())
}

/// Runs a classic BPF program on each frame for the device's attached queues; none if it is empty.
///
/// The kernel keeps the program's address, and `tun_attach` reads it again for the next queue, so
/// remove the filter before that.
pub fn set_filter(queue: &File, program: &[libc::sock_filter]) -> io::Result<()> {
    let request = if program.is_empty() { libc::TUNDETACHFILTER } else { libc::TUNATTACHFILTER };
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads `program` and the `len` instructions that it points to.
    SyscallReturnCode(unsafe { ioctl_with_ref(queue, request_number(request), &program) })
        .into_empty_result()
}
