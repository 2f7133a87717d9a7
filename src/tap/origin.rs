//! The TAPs that this program makes, and how a later process knows one by its alias.

use std::fs::File;
use std::io;

use nix::unistd::geteuid;
use strum::EnumString;

use super::ioctl;
use crate::netlink::{Link, Netlink};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, strum::IntoStaticStr)]
pub enum Origin {
    /// `prepare` has made it, so a backend sets it up like one of its own.
    #[strum(serialize = "made by vhost-user-tap")]
    Prepared,
    /// It also has a tenant's filter.
    #[strum(serialize = "made by vhost-user-tap, filtered")]
    Filtered,
}

impl Origin {
    pub fn of(link: &Link) -> Option<Self> {
        link.alias.parse().ok()
    }

    pub fn mark(self, netlink: &Netlink, link: &Link) -> io::Result<()> {
        netlink.set_alias(link.index, self.into())
    }
}

/// What each new TAP gets.
pub(super) fn claim(netlink: &Netlink, link: &Link, queue: &File) -> io::Result<()> {
    // Without an owner, `tun_not_capable` lets any user add a queue, and so get a share of its flows.
    if link.multi_queue {
        ioctl::set_owner(queue, geteuid())?;
    }
    // A bridge takes the lowest address among its ports, so this is a high one, as libvirt's are.
    netlink.set_address(link.index, [&[0xfe], link.address.get(1..).unwrap_or_default()].concat())
}
