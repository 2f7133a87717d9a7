//! What a card's file says, once it has been read.

use crate::guard::{Guard, Mac};

/// The default is that of an empty file: a plain TAP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub bridge: Option<String>,
    pub mtu: Option<u16>,
    pub vlan: Option<u16>,
    pub isolated: Option<bool>,
    pub first_mac: Option<Mac>,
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
