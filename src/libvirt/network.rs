//! What a libvirt network means for its interfaces.

use std::fs;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use macaddr::MacAddr6;
use serde::Deserialize;

use super::xml;
use crate::take_over::SavedLease;

/// libvirt's files for the networks that are active, for those that are defined, and for dnsmasq.
const ACTIVE: &str = "/run/libvirt/network";
const DEFINED: &str = "/etc/libvirt/qemu/networks";
const LEASES: &str = "/var/lib/libvirt/dnsmasq";

#[derive(Clone, Debug, Default)]
pub struct Network {
    /// A network of macvtaps or of host devices has none.
    pub(super) bridge: Option<String>,
    pub(super) isolated: bool,
    pub(super) mtu: Option<String>,
    /// What it gives each interface that a card cannot have.
    pub(super) unsupported: Option<&'static str>,
}

fn read(directory: &str, name: &str) -> Option<String> {
    fs::read_to_string(format!("{directory}/{name}.xml")).ok()
}

impl Network {
    /// For the hook, which must not call libvirt.
    pub(super) fn active(name: &str) -> Result<Self, String> {
        let text = read(ACTIVE, name)
            .ok_or(format!("the network '{name}' is not active; run virsh net-start"))?;
        Self::parse(&text)
    }

    /// Only root may read libvirt's files, so another user asks virsh.
    pub fn defined(name: &str) -> Result<Self, String> {
        if let Some(text) = read(ACTIVE, name).or_else(|| read(DEFINED, name)) {
            return Self::parse(&text);
        }
        let mut virsh = Command::new("virsh");
        virsh.args(["net-dumpxml", "--network", name]).stdin(Stdio::null());
        if std::env::var_os("LIBVIRT_DEFAULT_URI").is_none() {
            virsh.env("LIBVIRT_DEFAULT_URI", "qemu:///system");
        }
        let cause = match virsh.output() {
            Ok(output) if output.status.success() => {
                return Self::parse(&String::from_utf8_lossy(&output.stdout));
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; "),
            Err(error) => format!("cannot run virsh: {error}"),
        };
        Err(format!("<source> names the network '{name}', which cannot be looked up: {cause}"))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let document = xml::parse(text)?;
        let mut nodes = document.descendants();
        let network =
            nodes.find(|node| node.has_tag_name("network")).ok_or("libvirt gave no <network>")?;
        let attribute = |name, attribute| xml::child_attribute(network, name, attribute);
        let has_default_group = xml::children(network, "portgroup")
            .any(|group| group.attribute("default") == Some("yes"));
        let unsupported = [
            ("<virtualport>", xml::child(network, "virtualport").is_some()),
            ("<vlan>", xml::child(network, "vlan").is_some()),
            ("<portgroup default='yes'>", has_default_group),
            (
                "<bridge macTableManager='libvirt'>",
                attribute("bridge", "macTableManager") == Some("libvirt"),
            ),
        ];
        Ok(Self {
            bridge: attribute("bridge", "name").map(Into::into),
            isolated: attribute("port", "isolated") == Some("yes"),
            mtu: attribute("mtu", "size").map(Into::into),
            unsupported: unsupported.into_iter().find(|(_, has)| *has).map(|(what, _)| what),
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Lease {
    ip_address: String,
    mac_address: Option<String>,
    expiry_time: Option<u64>,
}

/// What libvirt's own DHCP server on the `bridge` has leased to `mac`. A guest that is restored
/// still has that address, and does not ask for it again.
pub fn lease(bridge: &str, mac: MacAddr6) -> Option<SavedLease> {
    let leases: Vec<Lease> =
        serde_json::from_slice(&fs::read(format!("{LEASES}/{bridge}.status")).ok()?).ok()?;
    let own = leases.into_iter().filter_map(|lease| {
        let address: Ipv4Addr = lease.ip_address.parse().ok()?;
        // Zero stands for a lease without end.
        let end = lease.expiry_time.filter(|time| *time > 0).unwrap_or(u32::MAX.into());
        (lease.mac_address?.parse() == Ok(mac)).then_some(SavedLease {
            client: mac.into_array(),
            address: address.octets(),
            end,
        })
    });
    own.max_by_key(|lease| lease.end)
}
