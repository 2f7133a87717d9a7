//! The addresses that are a tenant's own. A look-up is a binary search.

use std::fmt::{self, Display, Formatter};
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use macaddr::MacAddr6;

pub type Mac = [u8; 6];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Mac(Mac),
    Ipv4(Ipv4Addr),
    Ipv6(Ipv6Addr),
}

impl Display for Address {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => out.write_str(&MacAddr6::from(*mac).to_string().to_lowercase()),
            Self::Ipv4(address) => address.fmt(out),
            Self::Ipv6(address) => address.fmt(out),
        }
    }
}

#[inline]
pub(super) fn number([a, b, c, d, e, f]: Mac) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

/// The first and the last number of each range. They are sorted, and two never overlap in part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Ranges<T>(Vec<(T, T)>);

impl<T: Ord> FromIterator<(T, T)> for Ranges<T> {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        Self(ranges)
    }
}

impl<T: Copy + Ord> Ranges<T> {
    #[inline]
    pub fn contains(&self, number: T) -> bool {
        let candidate = match &self.0[..] {
            [only] => Some(only),
            all => all.get(all.partition_point(|(_, last)| *last < number)),
        };
        candidate.is_some_and(|(first, last)| (*first..=*last).contains(&number))
    }
}

/// The IP addresses that a tenant may send from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses {
    ipv4: Ranges<u32>,
    ipv6: Ranges<u128>,
    /// Also those that a DHCP server has leased to it.
    pub(super) dhcp: bool,
    /// No other protocol passes than IPv4, ARP and RARP, in either direction.
    pub ipv4_only: bool,
}

impl Addresses {
    /// The link-local address that follows from each of `macs` is among them too.
    pub fn new(networks: &[IpNet], macs: &[Mac], dhcp: bool) -> Self {
        let mut all = networks.to_vec();
        all.extend(macs.iter().map(|mac| IpNet::V6(link_local(*mac).into())));
        let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
        for network in IpNet::aggregate(&all) {
            match network {
                IpNet::V4(it) => ipv4.push((it.network().to_bits(), it.broadcast().to_bits())),
                IpNet::V6(it) => ipv6.push((it.network().to_bits(), it.broadcast().to_bits())),
            }
        }
        Self {
            ipv4: Ranges::from_iter(ipv4),
            ipv6: Ranges::from_iter(ipv6),
            dhcp,
            ipv4_only: false,
        }
    }
}

/// RFC 4291, appendix A: the link-local address with the modified EUI-64 of a MAC address.
fn link_local([a, b, c, d, e, f]: Mac) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

/// All that is the tenant's own at this moment.
#[derive(Clone, Copy)]
pub(super) struct Own<'g> {
    pub macs: &'g Ranges<u64>,
    pub addresses: &'g Addresses,
    pub leased: &'g [Ipv4Addr],
}

impl Own<'_> {
    pub fn has_mac(self, mac: Mac) -> bool {
        self.macs.contains(number(mac))
    }

    #[inline]
    pub fn has_ipv4(self, address: Ipv4Addr) -> bool {
        self.addresses.ipv4.contains(address.to_bits())
            || self.leased.binary_search(&address).is_ok()
    }

    #[inline]
    pub fn has_ipv6(self, address: Ipv6Addr) -> bool {
        self.addresses.ipv6.contains(address.to_bits())
    }
}
