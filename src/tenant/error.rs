//! Why a tenant's card cannot be prepared.

use std::io;

use crate::tap;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the card has no {0}; a tenant needs both MAC and ADDRESSES, or ADDRESSES=any for no filter"
    )]
    Missing(&'static str),
    #[error("{0} is given twice, in different letter cases")]
    Twice(&'static str),
    #[error("{key}: '{value}' {cause}")]
    Value { key: &'static str, value: String, cause: String },
    #[error(
        "there is no bridge {0}; make it in the host's network configuration, or correct BRIDGE"
    )]
    NoBridge(String),
    #[error("cannot put the TAP on {bridge}: {source}; BRIDGE must name a bridge")]
    Join { bridge: String, source: io::Error },
    #[error("'{0}' cannot go into nftables's rules; use only letters, digits and . _ - / in it")]
    Unquotable(String),
    #[error("cannot run nft: {0}; install nftables")]
    NoNft(io::Error),
    #[error("cannot load the filter against forged addresses: {0}")]
    Nft(String),
    #[error("cannot query or change the host's devices: {0}")]
    Netlink(io::Error),
    #[error(
        "{0} exists, and a tenant needs a TAP that the unit has made; stop its backend, and delete it"
    )]
    ForeignTap(String),
    #[error(transparent)]
    Tap(#[from] tap::Error),
}
