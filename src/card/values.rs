//! The values in a card's file, as people type them. Each error says what is wrong with one word.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use macaddr::MacAddr6;

use crate::guard::Mac;

/// What a TAP takes.
pub const MTUS: RangeInclusive<u16> = 68..=65_521;
/// IEEE 802.1Q, table 9-2.
pub const VLANS: RangeInclusive<u16> = 1..=4094;
/// Each may have a lease.
const MAX_MACS: usize = 256;

/// The value of `ADDRESSES`.
pub enum Sources {
    Any,
    Listed { networks: Vec<IpNet>, dhcp: bool, ipv4_only: bool },
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

pub fn macs(text: &str) -> Result<Vec<Mac>, String> {
    let mac = |word: &str| match word.parse::<MacAddr6>() {
        Ok(mac) if mac.is_unicast() && !mac.is_nil() => Ok(mac.into_array()),
        _ => Err(format!("'{word}' is not a card's address, such as 52:54:00:12:34:56")),
    };
    let macs: Vec<Mac> = words(text).map(mac).collect::<Result<_, _>>()?;
    if macs.len() > MAX_MACS {
        return Err(format!("there are {} addresses, and the most is {MAX_MACS}", macs.len()));
    }
    Ok(macs)
}

pub fn sources(text: &str) -> Result<Sources, String> {
    if text.eq_ignore_ascii_case("any") {
        return Ok(Sources::Any);
    }
    let (mut networks, mut dhcp, mut ipv4_only) = (Vec::new(), false, false);
    for word in words(text) {
        if word.eq_ignore_ascii_case("dhcp") {
            dhcp = true;
        } else if word.eq_ignore_ascii_case("ipv4-only") {
            ipv4_only = true;
        } else {
            networks.push(network(word)?);
        }
    }
    if ipv4_only && let Some(network) = networks.iter().find(|network| network.addr().is_ipv6()) {
        return Err(format!("'{network}' contradicts ipv4-only"));
    }
    Ok(Sources::Listed { networks, dhcp, ipv4_only })
}

/// `192.0.2.2/24` is how people write an address, and would here allow all of its neighbours'.
fn network(word: &str) -> Result<IpNet, String> {
    match word.parse::<IpAddr>().map(IpNet::from).or_else(|_| word.parse::<IpNet>()) {
        Ok(network) if network == network.trunc() => Ok(network),
        Ok(network) => Err(format!(
            "'{word}' is ambiguous; write {} for that address alone, or {} for the whole prefix",
            network.addr(),
            network.trunc()
        )),
        Err(_) if word.eq_ignore_ascii_case("any") => Err(format!("'{word}' must stand alone")),
        Err(_) => Err(format!("'{word}' is not an IPv4 or IPv6 address or prefix, or dhcp")),
    }
}

pub fn device(text: &str) -> Result<String, String> {
    if text.len() >= libc::IFNAMSIZ || text.contains(char::is_whitespace) {
        return Err(format!("'{text}' is not a device's name"));
    }
    Ok(text.into())
}

pub fn number(text: &str, range: RangeInclusive<u16>) -> Result<u16, String> {
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => Err(format!("'{text}' is not a number from {} to {}", range.start(), range.end())),
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "yes" | "true" | "on" | "1" => Ok(true),
        "no" | "false" | "off" | "0" => Ok(false),
        _ => Err(format!("'{text}' is neither yes nor no")),
    }
}
