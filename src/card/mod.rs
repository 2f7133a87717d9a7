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
mod settings;
mod tenant;
mod values;

pub use self::error::Error;
pub use self::file::FileError;
pub use self::port::Port;
pub use self::record::{Contents, Record, found_without_record};
pub use self::settings::Card;
pub use self::tenant::{Kinds, Leased, Tenant};
pub use self::values::{MTUS, VLANS};
