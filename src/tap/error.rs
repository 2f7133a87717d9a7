//! Why a TAP cannot be used. Each message names the cause and the cure.

use std::io;
use std::os::fd::RawFd;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open /dev/net/tun: {0}; load the tun module (modprobe tun) and allow access to that file"
    )]
    NoDriver(io::Error),
    #[error(
        "{0} does not exist, and creating it needs CAP_NET_ADMIN; run as root, or create it first: sudo ip tuntap add {0} mode tap user $USER"
    )]
    CannotCreate(String),
    #[error(
        "no permission to attach to {0}; run as root, or recreate it for this user: sudo ip tuntap add {0} mode tap user $USER"
    )]
    CannotAttach(String),
    #[error("{0} is in use by another process; stop that one, or choose another --tap")]
    Busy(String),
    #[error("{name} is not a TAP but a device of kind {kind}; choose another --tap")]
    NotTap { name: String, kind: String },
    #[error("{0} is a macvtap; open its /dev/tapN and pass that with --tap-fd")]
    Macvtap(String),
    #[error("{0} has one queue; recreate it with multi_queue or pass --queue-pairs 1")]
    SingleQueue(String),
    #[error(
        "cannot use --tap-fd {fd}: {cause}; pass a descriptor of a TAP opened with IFF_TAP | IFF_NO_PI | IFF_VNET_HDR"
    )]
    BadDescriptor { fd: RawFd, cause: String },
    #[error("{0} is not in this network namespace; start the backend in the TAP's namespace")]
    OtherNamespace(String),
    #[error("--backpressure on cannot be met: {0}; or pass --backpressure auto")]
    NoBackpressure(String),
    #[error(
        "--backpressure off cannot be met: whoever opened {0} first set IFF_BACKPRESSURE; reopen it without, or pass --backpressure auto"
    )]
    BackpressureFixed(String),
    #[error(
        "this kernel has no qdisc {0}; load its module (modprobe sch_{0}) or choose another --qdisc"
    )]
    UnknownQdisc(String),
    #[error(
        "no permission to {action} {name}; that needs CAP_NET_ADMIN, so run as root or do it beforehand with ip and tc"
    )]
    NotPermitted { action: &'static str, name: String },
    #[error("cannot {action} {name}: {source}")]
    System { action: &'static str, name: String, source: io::Error },
}

impl Error {
    /// For `map_err`: `action` failed on the device `name`.
    pub(super) fn during(action: &'static str, name: &str) -> impl FnOnce(io::Error) -> Self {
        move |source| match source.raw_os_error() {
            Some(libc::EPERM) => Self::NotPermitted { action, name: name.into() },
            _ => Self::System { action, name: name.into(), source },
        }
    }
}
