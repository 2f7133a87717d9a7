//! Has `nft` load the rules of `packaging/tenant.nft` for one TAP.
//!
//! Invariant: the new rules replace the old ones in one transaction, and the counters go on.

use std::path::Path;
use std::process::Command;

use ipnet::IpNet;

use super::card::Identity;
use super::error::Error;

/// Without an identity, it removes the TAP's rules.
pub fn load(tap: &str, identity: Option<&Identity>, rules: &Path) -> Result<(), Error> {
    let table = table(tap)?;
    let script = match identity {
        Some(identity) => script(&table, tap, identity, word(&rules.to_string_lossy())?),
        None => format!("add table {table}\ndelete table {table}\n"),
    };
    let output = Command::new("nft").arg(script).output().map_err(Error::NoNft)?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let cause = complaint.lines().find(|line| line.contains("Error")).unwrap_or(&complaint);
    output.status.success().then_some(()).ok_or_else(|| Error::Nft(cause.into()))
}

/// Whether the TAP's rules are there. Only a privileged user can see them.
pub fn is_loaded(tap: &str) -> bool {
    let list = |table| Command::new("nft").arg(format!("list chain {table} from_guest")).output();
    let listing = table(tap).ok().and_then(|table| list(table).ok());
    listing.is_some_and(|listing| String::from_utf8_lossy(&listing.stdout).contains("policy drop"))
}

fn table(tap: &str) -> Result<String, Error> {
    Ok(format!("netdev vhost-user-tap-{}", word(tap)?))
}

/// nftables's language cannot escape a character.
fn word(text: &str) -> Result<&str, Error> {
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c));
    plain.then_some(text).ok_or_else(|| Error::Unquotable(text.into()))
}

fn script(table: &str, tap: &str, Identity { mac, networks }: &Identity, rules: &str) -> String {
    let (mut ipv4, mut ipv6, mut ipv6_numbers) = (Vec::new(), Vec::new(), Vec::new());
    for network in networks {
        match network {
            IpNet::V4(network) => ipv4.push(format!("add element {table} ipv4 {{ {network} }}\n")),
            IpNet::V6(network) => {
                let [first, last] = [network.network(), network.broadcast()].map(u128::from);
                ipv6.push(network.to_string());
                ipv6_numbers.push(format!("{first:#x}-{last:#x}"));
            }
        }
    }
    let (ipv4, ipv6, ipv6_numbers) = (ipv4.concat(), ipv6.join(", "), ipv6_numbers.join(", "));
    let mac_number = mac.to_string().replace(':', "");
    format!(
        "define tap = \"{tap}\"
         define mac = {mac}
         define mac_number = 0x{mac_number}
         define ipv6 = {{ {ipv6} }}
         define ipv6_numbers = {{ {ipv6_numbers} }}
         add table {table}
         flush table {table}
         table {table} {{
             include \"{rules}\"
         }}
         flush set {table} ipv4
         {ipv4}"
    )
}
