//! What a card's file says about its tenant. systemd parses that file, and passes it on as the
//! environment.
//!
//! Invariant: a key that is mistyped leads to an error, or to a card on no bridge. It never leads
//! to a card without its filter.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use macaddr::MacAddr6;

use super::error::Error;

#[derive(Debug, PartialEq, Eq)]
pub struct Card {
    pub bridge: Option<String>,
    /// `None` if the tenant may send from any address.
    pub identity: Option<Identity>,
}

/// The addresses that a tenant may send from.
#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub mac: MacAddr6,
    /// In order, and without overlaps.
    pub networks: Vec<IpNet>,
}

impl Card {
    /// Returns `None` if the variables say nothing of a tenant.
    pub fn from_variables(variables: &[(String, String)]) -> Result<Option<Self>, Error> {
        let get = |key: &'static str| {
            let mut values = variables.iter().filter(|(name, _)| name.eq_ignore_ascii_case(key));
            match (values.next(), values.next()) {
                (_, Some(_)) => Err(Error::Twice(key)),
                // systemd knows no comment after a value, and people write them all the same.
                (first, None) => {
                    Ok(first.and_then(|(_, value)| value.split('#').next()).map(str::trim))
                }
            }
        };
        let (bridge, mac, addresses) = (get("BRIDGE")?, get("MAC")?, get("ADDRESSES")?);
        let identity = match (mac, addresses) {
            (None, None) if bridge.is_none() => return Ok(None),
            (_, Some(any)) if any.eq_ignore_ascii_case("any") => None,
            (_, None | Some("")) => return Err(Error::Missing("ADDRESSES")),
            (None, _) => return Err(Error::Missing("MAC")),
            (Some(mac), Some(addresses)) => Some(Identity::parse(mac, addresses)?),
        };
        Ok(Some(Self { bridge: bridge.filter(|name| !name.is_empty()).map(Into::into), identity }))
    }
}

impl Identity {
    fn parse(mac: &str, addresses: &str) -> Result<Self, Error> {
        let bad = |key, value: &str, cause| Error::Value { key, value: value.into(), cause };
        let unicast = mac.parse().ok().filter(|mac: &MacAddr6| mac.is_unicast() && !mac.is_nil());
        let cause = "is not a card's address, such as 52:54:00:12:34:56";
        let mac = unicast.ok_or_else(|| bad("MAC", mac, cause.into()))?;
        let words = addresses.split(|c: char| c == ',' || c.is_whitespace());
        let networks = words
            .filter(|word| !word.is_empty())
            .map(|word| network(word).map_err(|cause| bad("ADDRESSES", word, cause)));
        let link_local = Ok(IpAddr::from(link_local(mac)).into());
        let networks = networks.chain([link_local]).collect::<Result<_, _>>()?;
        Ok(Self { mac, networks: IpNet::aggregate(&networks) })
    }
}

/// `192.0.2.2/24` is how people write an address, and would here allow all of its neighbours'.
fn network(word: &str) -> Result<IpNet, String> {
    match word.parse::<IpAddr>().map(IpNet::from).or_else(|_| word.parse::<IpNet>()) {
        Ok(network) if network == network.trunc() => Ok(network),
        Ok(network) => Err(format!(
            "is ambiguous; write {} for that address alone, or {} for the whole prefix",
            network.addr(),
            network.trunc()
        )),
        Err(_) => Err("is not an IPv4 or IPv6 address or prefix".into()),
    }
}

/// RFC 4291, appendix A: the link-local address with the modified EUI-64 of `mac`.
fn link_local(mac: MacAddr6) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.into_array();
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(file: &str) -> Result<Option<Card>, String> {
        let variables = file.split(';').filter_map(|line| line.split_once('='));
        let variables = Vec::from_iter(variables.map(|(key, value)| (key.into(), value.into())));
        Card::from_variables(&variables).map_err(|error| error.to_string())
    }

    #[test]
    fn values_as_people_type_them_give_the_same_card() {
        let clean = card("BRIDGE=br0;MAC=52:54:00:ab:00:02;ADDRESSES=192.0.2.2 2001:db8:a::/64");
        let networks =
            &clean.as_ref().unwrap().as_ref().unwrap().identity.as_ref().unwrap().networks;
        assert_eq!(
            Vec::from_iter(networks.iter().map(IpNet::to_string)),
            ["192.0.2.2/32", "2001:db8:a::/64", "fe80::5054:ff:feab:2/128"]
        );
        for typed in [
            "bridge=br0 ;Mac=52-54-00-AB-00-02;addresses=2001:DB8:A:0::/64, 192.0.2.2/32,",
            "BRIDGE=br0 # lan;MAC=5254.00ab.0002;ADDRESSES=192.0.2.2\t2001:db8:a::/64 2001:db8:a::1 # x",
        ] {
            assert_eq!(card(typed), clean, "{typed}");
        }
    }

    #[test]
    fn no_mistake_gives_a_card_without_its_filter() {
        assert_eq!(card("OPTIONS=--batch 4"), Ok(None));
        assert_eq!(card("BRIDGE=br0;ADDRESSES=Any").unwrap().unwrap().identity, None);
        for (file, words) in [
            ("BRIDGE=br0", "no ADDRESSES"),
            ("BRIDGE=br0;MAC=02:00:00:00:00:01;ADRESSES=192.0.2.2", "no ADDRESSES"),
            ("MAC=02:00:00:00:00:01;ADDRESSES=", "no ADDRESSES"),
            ("BRIDGE=br0;MAK=02:00:00:00:00:01;ADDRESSES=192.0.2.2", "no MAC"),
            ("MAC=01:00:00:00:00:01;ADDRESSES=192.0.2.2", "not a card's address"),
            ("MAC=02:00:00:00:00:01;ADDRESSES=192.0.2.2/24", "or 192.0.2.0/24 for the whole"),
            ("MAC=02:00:00:00:00:01;ADDRESSES=192.0.2.2 any", "'any' is not"),
            ("MAC=02:00:00:00:00:01;ADDRESSES=192.0.2.2;addresses=any", "twice"),
        ] {
            assert!(card(file).unwrap_err().contains(words), "{file}");
        }
    }
}
