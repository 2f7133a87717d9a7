//! A tenant's filter: whether a frame from the guest may leave. It does no I/O and reads no clock.
//!
//! `worker::tx` calls [`Guard::judge`] with its private copy of a frame's head, and sends that copy.
//! `ipv4` and `ipv6` have the rules for each protocol, and `dhcp` finds the leases.
//!
//! Invariant: only what is understood passes. The danger is a frame that the guard and its receiver
//! read differently, so lengths that disagree, headers that are cut short or hidden, and offloads
//! that would have the kernel rewrite a header are all refused.

mod addresses;
mod dhcp;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod ipv4;
mod ipv6;
mod offloads;
mod types;

use std::net::Ipv4Addr;

use etherparse::EtherType;

pub use self::addresses::{Address, Addresses, Mac};
use self::addresses::{Own, Ranges};
pub use self::dhcp::{Lease, lease_in};
use self::types::{Bytes, Verdict, refuse};
pub use self::types::{Frame, LeaseBound, Pass, Refusal};
use crate::stats::DropReason;

/// RFC 903. The backend announces a guest with it after a migration.
const RARP: EtherType = EtherType(0x8035);
const ETHERNET_LEN: usize = 14;

/// What a tenant may send from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guard {
    macs: Ranges<u64>,
    /// With none, only the source MAC address is judged.
    addresses: Option<Addresses>,
}

impl Guard {
    pub fn new(macs: &[Mac], addresses: Option<Addresses>) -> Self {
        let numbers = macs.iter().map(|mac| addresses::number(*mac));
        Self { macs: numbers.map(|number| (number, number)).collect(), addresses }
    }

    /// Whether the tenant may also send from what a DHCP server leases to it.
    pub fn uses_dhcp(&self) -> bool {
        self.addresses.as_ref().is_some_and(|addresses| addresses.dhcp)
    }

    fn is_ipv4_only(&self) -> bool {
        self.addresses.as_ref().is_some_and(|addresses| addresses.ipv4_only)
    }

    /// Whether the frames for the tenant must be looked at too.
    pub fn reads_inbound(&self) -> bool {
        self.uses_dhcp() || self.is_ipv4_only()
    }

    /// Whether a frame may reach the tenant.
    pub fn admits(&self, frame: &[u8]) -> bool {
        let Some(&[.., high, low]) = frame.first_chunk::<ETHERNET_LEN>() else { return false };
        let protocol = EtherType(u16::from_be_bytes([high, low]));
        !self.is_ipv4_only() || matches!(protocol, EtherType::IPV4 | EtherType::ARP | RARP)
    }

    /// `leased` is sorted.
    pub fn allows(&self, address: Address, leased: &[Ipv4Addr]) -> bool {
        match (address, self.own(leased)) {
            (Address::Mac(mac), _) => self.macs.contains(addresses::number(mac)),
            (_, None) => true,
            (Address::Ipv4(address), Some(own)) => own.has_ipv4(address),
            (Address::Ipv6(address), Some(own)) => own.has_ipv6(address),
        }
    }

    #[inline]
    fn own<'g>(&'g self, leased: &'g [Ipv4Addr]) -> Option<Own<'g>> {
        Some(Own { macs: &self.macs, addresses: self.addresses.as_ref()?, leased })
    }

    /// `leased` has the addresses of the tenant's present leases, sorted.
    #[inline(always)]
    pub fn judge(&self, frame: Frame<'_>, leased: &[Ipv4Addr]) -> Verdict {
        let whole = Bytes { head: frame.head, at: 0, len: frame.len };
        let (Some(ethernet), Some(packet)) =
            (whole.first::<ETHERNET_LEN>(), whole.after(ETHERNET_LEN))
        else {
            return refuse(DropReason::Runt);
        };
        let [_, _, _, _, _, _, source @ .., high, low] = *ethernet;
        if !self.macs.contains(addresses::number(source)) {
            return Err(Refusal::of(DropReason::ForgedMac, Address::Mac(source)));
        }
        let Some(own) = self.own(leased) else {
            return offloads::spare(frame.header, ETHERNET_LEN).map(|()| Pass::Ethernet);
        };
        // No frame with a VLAN tag passes, whatever is inside.
        match EtherType(u16::from_be_bytes([high, low])) {
            EtherType::IPV4 => ipv4::judge(frame.header, packet, own),
            EtherType::IPV6 if !own.addresses.ipv4_only => ipv6::judge(frame.header, packet, own),
            EtherType::ARP => {
                offloads::none(frame.header).and_then(|()| ipv4::judge_arp(packet, own))
            }
            RARP => offloads::none(frame.header).map(|()| Pass::Ethernet),
            _ => refuse(DropReason::OtherProtocol),
        }
    }
}

#[cfg(test)]
mod tests;
