//! A card's file, and what follows from it: the TAP's place on a bridge, and a tenant's guard with
//! its leases.
//!
//! `cli` has `file` read a [`Card`]. The `daemon` has `port` plan and make the changes to the host,
//! and gives the workers the [`Tenant`]. `record` keeps what the next backend must know.
//!
//! Invariant: a mistake in the file is an error, and changes nothing. Only `ADDRESSES=any` lifts a
//! filter.

mod error;
mod file;
mod port;
mod record;
mod tenant;
mod values;

pub use self::error::Error;
pub use self::file::FileError;
pub use self::port::Port;
pub use self::record::{Contents, Record, found_without_record};
pub use self::tenant::{Kinds, Leased, Tenant};
use crate::guard::Guard;

/// The default is that of an empty file: a plain TAP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub bridge: Option<String>,
    pub mtu: Option<u16>,
    pub vlan: Option<u16>,
    pub isolated: Option<bool>,
    /// The file has `ADDRESSES`, and so says whether there is to be a guard.
    pub has_addresses: bool,
    pub guard: Option<Guard>,
    /// More arguments for the backend, and their line.
    pub options: Vec<String>,
    pub options_line: usize,
    /// As the variable `RUST_LOG`.
    pub log_filter: Option<String>,
}

impl Card {
    /// Whether the file describes the TAP, which then outlives the backend.
    pub fn owns_tap(&self) -> bool {
        self.has_addresses || self.mtu.is_some()
    }
}
