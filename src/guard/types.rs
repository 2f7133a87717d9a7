//! What the guard is given, and what it answers.

use std::net::Ipv4Addr;

use super::addresses::{Address, Mac};
use crate::packet::Header;
use crate::stats::DropReason;

/// The start of a transport header has the ports, or the type of an ICMP message. RFC 1858: a first
/// fragment must hold as much.
pub(super) const TRANSPORT_START: usize = 8;

/// A frame from the guest.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'h> {
    pub header: Header,
    /// Its first bytes, which the guest can no longer change.
    pub head: &'h [u8],
    pub len: usize,
}

/// A frame may leave. It says which source address has been checked last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Ethernet,
    Ipv4,
    Ipv6,
    DhcpRequest(LeaseBound),
}

/// After a client's message, a server may give its address to another: at once if that is not
/// `address`, and otherwise after so many `seconds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseBound {
    pub client: Mac,
    pub address: Option<Ipv4Addr>,
    pub seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: DropReason,
    /// What the frame has claimed as the tenant's own, if that is the cause.
    pub address: Option<Address>,
}

impl Refusal {
    pub(super) fn of(reason: DropReason, address: Address) -> Self {
        Self { reason, address: Some(address) }
    }
}

pub type Verdict = Result<Pass, Refusal>;

pub(super) fn refuse<T>(reason: DropReason) -> Result<T, Refusal> {
    Err(Refusal { reason, address: None })
}

/// A part of a frame. Only its `head` can be read, which is never longer than `len`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bytes<'h> {
    pub head: &'h [u8],
    /// Where it starts in the frame.
    pub at: usize,
    pub len: usize,
}

impl<'h> Bytes<'h> {
    #[inline]
    pub fn first<const N: usize>(self) -> Option<&'h [u8; N]> {
        self.head.first_chunk()
    }

    /// All of it, if that can be read.
    pub fn whole(self) -> Option<&'h [u8]> {
        (self.head.len() == self.len).then_some(self.head)
    }

    /// What follows a header of `len` bytes, if that can be read.
    #[inline]
    pub fn after(self, len: usize) -> Option<Self> {
        Some(Self { head: self.head.get(len..)?, at: self.at + len, len: self.len - len })
    }

    /// Its first `len` bytes, if it has so many.
    #[inline]
    pub fn up_to(self, len: usize) -> Option<Self> {
        let head = &self.head[..len.min(self.head.len())];
        (len <= self.len).then_some(Self { head, len, ..self })
    }
}

/// The `N` bytes at `at` in a header of a fixed size.
#[inline]
pub(super) fn field<const N: usize, const M: usize>(header: &[u8; M], at: usize) -> [u8; N] {
    *header[at..].first_chunk().expect("a field within its header")
}
