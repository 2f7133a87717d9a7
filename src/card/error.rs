//! Why a card's file, which is sound in itself, cannot be applied to this host.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no bridge {0}; make it in the host's network configuration, or correct BRIDGE"
    )]
    NoBridge(String),
    #[error("{name} is not a bridge but a device of kind {kind}; correct BRIDGE")]
    NotBridge { name: String, kind: String },
    #[error(
        "the bridge {0} does not filter VLANs, so VLAN would not hold; set its vlan_filtering to 1"
    )]
    NoVlanFiltering(String),
    #[error("{0} is a macvtap, which cannot be a port of a bridge; leave BRIDGE out")]
    Macvtap(String),
    #[error(
        "{0} has had a tenant's filter, and would now have none; pass --card with a file that has its MAC and ADDRESSES, or ADDRESSES=any to lift the filter"
    )]
    FilterLifted(String),
    #[error("BRIDGE, MTU, VLAN and ISOLATED need CAP_NET_ADMIN; run as root")]
    NotPermitted,
    #[error("cannot {action}: {source}")]
    Netlink { action: &'static str, source: io::Error },
    #[error("cannot use {path}, which has the card's state: {source}")]
    Record { path: PathBuf, source: io::Error },
    #[error(
        "a filter on a bridge, and ADDRESSES=dhcp, need a file for what a restart must not forget; pass a --socket-path or a --stats-socket in a directory that this user may write to"
    )]
    NoRecord,
}

impl Error {
    /// For `map_err`.
    pub(super) fn during(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Netlink { action, source }
    }
}
