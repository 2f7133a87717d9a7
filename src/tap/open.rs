//! Gets the queues of a TAP: by creating it, attaching to it, or inheriting them.
//!
//! In `tun_set_iff`, whoever opens a device first sets its flags for all. So the flags that were
//! granted are read back, and never assumed.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::unistd::geteuid;

use super::error::Error;
use super::holders::Holders;
use super::ioctl::{self, Flags};
use crate::netlink::{Kind, Link, Netlink};
use crate::sys;
use crate::sys::Inherited;

/// How long the queues of a process that has ended may stay open. The kernel tears an io_uring down
/// in the background, which on a busy host can take far longer than the usual milliseconds.
const LINGER: Duration = Duration::from_secs(2);

/// Where the queues come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A TAP that is made `persistent` outlives the backend, and takes any number of queues.
    Named {
        name: String,
        queues: u16,
        persistent: bool,
    },
    Inherited(Vec<RawFd>),
}

/// Whether `IFF_BACKPRESSURE` is in effect, and why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Backpressure {
    #[strum(to_string = "IFF_BACKPRESSURE is set")]
    On,
    #[strum(to_string = "--backpressure off was given")]
    Declined,
    #[strum(to_string = "this kernel has no IFF_BACKPRESSURE; use Linux 7.3 or later")]
    KernelLacksIt,
    #[strum(to_string = "macvtap has no IFF_BACKPRESSURE; use a TAP on a bridge")]
    Macvtap,
    #[strum(
        to_string = "whoever opened the TAP first did not set IFF_BACKPRESSURE; have them set it"
    )]
    OpenedWithout,
}

pub(super) struct Opened {
    pub queues: Vec<File>,
    pub link: Link,
    pub created: bool,
    pub backpressure: Backpressure,
}

pub fn clone_device() -> io::Result<File> {
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")
}

/// `wanted` is whether backpressure is demanded, refused or left open.
pub(super) fn open(
    netlink: &Netlink,
    source: &Source,
    wanted: Option<bool>,
    inherited: &mut Inherited,
) -> Result<Opened, Error> {
    let (queues, created) = match source {
        Source::Named { name, queues, persistent } => {
            let mut flags = Flags::empty();
            flags.set(Flags::BACKPRESSURE, wanted != Some(false));
            flags.set(Flags::MULTI_QUEUE, *queues > 1 || *persistent);
            attach_when_free(netlink, name, *queues, flags)?
        }
        Source::Inherited(fds) => (inherit(fds, inherited)?, false),
    };
    let opened = examine(netlink, queues, created, wanted)?;
    let Opened { link, queues, .. } = &opened;
    if let (Source::Inherited(fds), true) = (source, link.packet_info) {
        return Err(Error::BadDescriptor { fd: fds[0], cause: "it lacks IFF_NO_PI".into() });
    }
    let own = queues.iter().filter(|queue| {
        ioctl::interface(queue).is_ok_and(|(_, flags)| !flags.contains(Flags::DETACH_QUEUE))
    });
    if link.attached_queues as usize > own.count() {
        return Err(Error::Busy(link.name.clone()));
    }
    Ok(opened)
}

/// Finds the device of `queues`, of which there is at least one. It changes nothing.
pub(super) fn examine(
    netlink: &Netlink,
    queues: Vec<File>,
    created: bool,
    wanted: Option<bool>,
) -> Result<Opened, Error> {
    let first = &queues[0];
    let (name, flags) = ioctl::interface(first).map_err(Error::during("query", "the TAP"))?;
    let link =
        link_of(first, || netlink.link_named(&name)).map_err(Error::during("query", &name))?;
    let link = link.ok_or_else(|| Error::OtherNamespace(name.clone()))?;

    // An older kernel ignores the flag, and so does a device that another process opened first.
    let supported = ioctl::supported_flags(first).map_err(Error::during("query", &name))?;
    let backpressure = match (flags.contains(Flags::BACKPRESSURE), wanted) {
        (true, Some(false)) => return Err(Error::BackpressureFixed(name)),
        (true, _) => Backpressure::On,
        (false, Some(false)) => Backpressure::Declined,
        _ if link.kind == Kind::Macvtap => Backpressure::Macvtap,
        _ if !supported.contains(Flags::BACKPRESSURE) => Backpressure::KernelLacksIt,
        _ => Backpressure::OpenedWithout,
    };
    if wanted == Some(true) && backpressure != Backpressure::On {
        return Err(Error::NoBackpressure(backpressure.to_string()));
    }
    Ok(Opened { queues, link, created, backpressure })
}

/// The device of `queue`, which `find` looks up. If the device is in another namespace, `find` may
/// meet another of the same name or index, so the address must be the queue's too. A mismatch says
/// nothing if the address has changed meanwhile, as udev may change it.
pub(super) fn link_of(
    queue: &File,
    find: impl FnOnce() -> io::Result<Option<Link>>,
) -> io::Result<Option<Link>> {
    let before = ioctl::hardware_address(queue)?;
    let link = find()?;
    let changed = ioctl::hardware_address(queue)? != before;
    Ok(link.filter(|link| changed || link.address == before))
}

/// What each new TAP gets.
pub(super) fn claim(netlink: &Netlink, link: &Link, queue: &File) -> io::Result<()> {
    // Without an owner, older kernels let any user add a queue, and so get a share of its flows.
    if link.multi_queue {
        ioctl::set_owner(queue, geteuid())?;
    }
    // A bridge takes the lowest address among its ports, so this is a high one, as libvirt's are.
    netlink.set_address(link.index, [&[0xfe], link.address.get(1..).unwrap_or_default()].concat())
}

/// The kernel closes the queues of a killed backend's io_uring only some time after its process has
/// gone. So a device that is held, but by no process in sight, is given a moment.
fn attach_when_free(
    netlink: &Netlink,
    name: &str,
    count: u16,
    flags: Flags,
) -> Result<(Vec<File>, bool), Error> {
    let start = Instant::now();
    let may_clear = || start.elapsed() < LINGER && Holders::of(name).is_empty();
    loop {
        let existing = netlink.link_named(name).map_err(Error::during("query", name))?;
        let held =
            |link: &Link| link.kind == Kind::Tap && (!link.persistent || link.open_queues > 0);
        if !(existing.as_ref().is_some_and(held) && may_clear()) {
            match attach(existing.as_ref(), name, count, flags) {
                Err(Error::Busy(_)) if may_clear() => {}
                result => return Ok((result?, existing.is_none())),
            }
        }
        std::thread::sleep(LINGER / 200);
    }
}

fn attach(
    existing: Option<&Link>,
    name: &str,
    count: u16,
    wanted: Flags,
) -> Result<Vec<File>, Error> {
    let multi_queue = match existing {
        None => wanted.contains(Flags::MULTI_QUEUE),
        Some(Link { kind: Kind::Tap, multi_queue: false, .. }) if count > 1 => {
            return Err(Error::SingleQueue(name.into()));
        }
        Some(Link { kind: Kind::Tap, multi_queue, .. }) => *multi_queue,
        Some(Link { kind: Kind::Macvtap, .. }) => return Err(Error::Macvtap(name.into())),
        Some(Link { kind, .. }) => {
            return Err(Error::NotTap { name: name.into(), kind: kind.to_string() });
        }
    };
    if existing.is_some_and(|link| link.attached_queues > 0) {
        return Err(Error::Busy(name.into()));
    }
    let mut flags = wanted | Flags::TAP | Flags::NO_PI | Flags::VNET_HDR | Flags::NO_CARRIER;
    flags.set(Flags::MULTI_QUEUE, multi_queue);

    let mut queues = Vec::new();
    for index in 0..count {
        let queue = clone_device().map_err(Error::NoDriver)?;
        flags.set(Flags::EXCLUSIVE, existing.is_none() && index == 0);
        ioctl::set_interface(&queue, name, flags).map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) if existing.is_none() => Error::CannotCreate(name.into()),
            Some(libc::EPERM) => Error::CannotAttach(name.into()),
            Some(libc::EBUSY | libc::E2BIG) => Error::Busy(name.into()),
            _ => Error::during("attach to", name)(error),
        })?;
        queues.push(queue);
    }
    // Another process may have opened the device first, with another frame format.
    let (_, granted) = ioctl::interface(&queues[0]).map_err(Error::during("query", name))?;
    let shared = existing.filter(|link| link.open_queues > 0);
    if !granted.contains(Flags::VNET_HDR) || shared.is_some_and(|link| link.packet_info) {
        return Err(Error::Busy(name.into()));
    }
    Ok(queues)
}

fn inherit(fds: &[RawFd], inherited: &mut Inherited) -> Result<Vec<File>, Error> {
    let mut device = None;
    let mut adopt = |fd: RawFd| -> Result<File, String> {
        let queue = File::from(inherited.take(fd).map_err(|error| error.to_string())?);
        let (name, flags) = ioctl::interface(&queue).map_err(|_| "it is not attached to a TAP")?;
        for (flag, label) in [(Flags::TAP, "IFF_TAP"), (Flags::VNET_HDR, "IFF_VNET_HDR")] {
            if !flags.contains(flag) {
                return Err(format!("it lacks {label}"));
            }
        }
        if fds.len() > 1 && !flags.contains(Flags::MULTI_QUEUE) {
            return Err("it lacks IFF_MULTI_QUEUE".into());
        }
        if *device.get_or_insert(name.clone()) != name {
            return Err(format!("it belongs to {name}, unlike the first"));
        }
        sys::set_nonblocking(&queue).map_err(|error| error.to_string())?;
        Ok(queue)
    };
    fds.iter().map(|&fd| adopt(fd).map_err(|cause| Error::BadDescriptor { fd, cause })).collect()
}
