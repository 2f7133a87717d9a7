//! Turns the elements of an interface into a card's file. libvirt's `formatdomain` says what they mean.
//!
//! Each value is parsed before it is written, so no text of the XML reaches the file.

use std::fmt::{self, Display, Formatter};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use macaddr::MacAddr6;
use roxmltree::Node;

use super::network::Network;
use super::xml;
use crate::card::{MTUS, VLANS};
use crate::vm_card::CardName;

/// The elements that go into the metadata.
pub const MOVED: [&str; 9] =
    ["source", "target", "alias", "mtu", "bandwidth", "filterref", "vlan", "port", "tune"];
/// Those that mean the same on a vhost-user interface.
pub const KEPT: [&str; 8] = ["mac", "model", "driver", "address", "boot", "rom", "link", "acpi"];

/// libvirt's filter `clean-traffic`.
#[derive(Debug, Default)]
pub struct Filter {
    /// They replace the interface's own.
    macs: Vec<MacAddr6>,
    /// With none, the address is learnt.
    addresses: Vec<Ipv4Addr>,
    /// libvirt would also learn it from the guest's first frame.
    pub learnt_from_any_frame: bool,
}

impl Filter {
    pub fn learns(&self) -> bool {
        self.addresses.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct Settings {
    pub bridge: String,
    pub mac: Option<MacAddr6>,
    pub mtu: Option<u16>,
    vlan: Option<u16>,
    isolated: bool,
    pub filter: Option<Filter>,
    pub options: Vec<String>,
}

pub fn refusal(what: impl Display) -> String {
    format!("{what} cannot be carried over")
}

fn number<T>(element: &str, text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: std::str::FromStr + PartialOrd + Display,
{
    match text.trim().parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => Err(format!(
            "<{element}> has '{text}', and not a number from {} to {}",
            range.start(),
            range.end()
        )),
    }
}

fn mac(element: &str, text: &str) -> Result<MacAddr6, String> {
    text.trim().parse().map_err(|_| format!("<{element}> has '{text}', which is no MAC address"))
}

/// Refuses any attribute or child of `node` but the `known` ones.
fn only(node: Node<'_, '_>, known: &[&str]) -> Result<(), String> {
    let name = xml::name(node);
    if let Some(other) = node.attributes().find(|it| !known.contains(&it.name())) {
        return Err(refusal(format_args!("<{name} {}='{}'>", other.name(), other.value())));
    }
    match xml::elements(node).find(|it| !known.contains(&xml::name(*it))) {
        Some(other) => Err(refusal(format_args!("<{}> in <{name}>", xml::name(other)))),
        None => Ok(()),
    }
}

impl Settings {
    /// `moved` has the elements in [`MOVED`], and is the `interface` itself before its conversion.
    pub fn read(
        interface: Node<'_, '_>,
        moved: Node<'_, '_>,
        network: Option<&Network>,
    ) -> Result<Self, String> {
        let mut settings = Self::default();
        settings.read_interface(interface)?;
        if let Some(network) = network {
            settings.read_network(network)?;
        }
        for node in xml::elements(moved) {
            match xml::name(node) {
                "source" => {
                    only(node, &["bridge", "network", "portid"])?;
                    let bridge =
                        network.map_or(node.attribute("bridge"), |it| it.bridge.as_deref());
                    let bridge = bridge.unwrap_or_default().parse::<CardName>();
                    settings.bridge = bridge
                        .map_err(|cause| format!("the bridge of <source>: {cause}"))?
                        .to_string();
                }
                "target" => only(node, &["dev"])?,
                "mtu" => {
                    settings.mtu =
                        Some(number("mtu", node.attribute("size").unwrap_or_default(), MTUS)?)
                }
                "bandwidth" => settings.read_bandwidth(node)?,
                "filterref" => settings.filter = Some(filter(node)?),
                "vlan" => settings.vlan = Some(vlan(node)?),
                "port" => {
                    only(node, &["isolated"])?;
                    settings.isolated = match node.attribute("isolated") {
                        None => settings.isolated,
                        Some("yes") => true,
                        Some("no") => false,
                        Some(other) => {
                            return Err(format!("<port> has '{other}', and not yes or no"));
                        }
                    };
                }
                "tune" => settings.read_tune(node)?,
                "alias" => {}
                // QEMU sets the link up whenever it reconnects to a backend.
                "link" if node.attribute("state") == Some("down") => {
                    return Err(refusal("<link state='down'>"));
                }
                name if moved == interface && KEPT.contains(&name) => {}
                name => return Err(refusal(format_args!("<{name}>"))),
            }
        }
        if settings.bridge.is_empty() {
            return Err("it has no <source>".into());
        }
        Ok(settings)
    }

    fn read_interface(&mut self, interface: Node<'_, '_>) -> Result<(), String> {
        self.mac = xml::child_attribute(interface, "mac", "address")
            .map(|text| mac("mac", text))
            .transpose()?;
        let Some(driver) = xml::child(interface, "driver") else { return Ok(()) };
        if let Some(feature) =
            ["rss", "rss_hash_report"].into_iter().find(|it| driver.attribute(*it) == Some("on"))
        {
            return Err(refusal(format_args!("<driver {feature}='on'>")));
        }
        if let Some(queues) = driver.attribute("queues") {
            self.options.push(format!("--queue-pairs {}", number("driver", queues, 1..=128_u16)?));
        }
        Ok(())
    }

    fn read_network(&mut self, network: &Network) -> Result<(), String> {
        if let Some(what) = network.unsupported {
            return Err(refusal(format_args!("its network's {what}")));
        }
        self.isolated = network.isolated;
        self.mtu = network.mtu.as_deref().map(|size| number("mtu", size, MTUS)).transpose()?;
        Ok(())
    }

    /// libvirt gives its figures to tc as `kbps`, which is 1,000 bytes a second, and `kb`.
    fn read_bandwidth(&mut self, bandwidth: Node<'_, '_>) -> Result<(), String> {
        only(bandwidth, &["inbound", "outbound"])?;
        for (direction, option) in
            [("inbound", "--rate-to-guest"), ("outbound", "--rate-from-guest")]
        {
            let Some(node) = xml::child(bandwidth, direction) else { continue };
            only(node, &["average", "peak", "burst"])?;
            let figure = |name| {
                number(direction, node.attribute(name).unwrap_or("0"), 0..=u64::from(u32::MAX))
            };
            let (average, peak, burst) = (figure("average")?, figure("peak")?, figure("burst")?);
            if average == 0 {
                continue;
            }
            let mut rates = format!("{}kbit", 8 * average);
            if burst > 0 {
                // The backend saves up for an hour at most.
                rates += &format!(":{}kb", burst.min(3000 * average));
            }
            if peak > 0 {
                rates += &format!(",{}kbit", 8 * peak);
            }
            self.options.push(format!("{option} {rates}"));
        }
        Ok(())
    }

    fn read_tune(&mut self, tune: Node<'_, '_>) -> Result<(), String> {
        only(tune, &["sndbuf"])?;
        if let Some(bytes) = xml::child_text(tune, "sndbuf").filter(|bytes| *bytes != "0") {
            self.options.push(format!("--sndbuf {}", number("sndbuf", bytes, 4096..=1_u32 << 30)?));
        }
        Ok(())
    }
}

fn vlan(vlan: Node<'_, '_>) -> Result<u16, String> {
    only(vlan, &["tag", "trunk"])?;
    match Vec::from_iter(xml::elements(vlan))[..] {
        [tag] if vlan.attribute("trunk") != Some("yes") => {
            only(tag, &["id"])?;
            number("vlan", tag.attribute("id").unwrap_or_default(), VLANS)
        }
        _ => Err(refusal("a <vlan> that is a trunk")),
    }
}

fn filter(reference: Node<'_, '_>) -> Result<Filter, String> {
    only(reference, &["filter", "parameter"])?;
    let name = reference.attribute("filter").unwrap_or_default();
    if name != "clean-traffic" {
        return Err(
            refusal(format_args!("<filterref filter='{name}'>")) + "; only clean-traffic can"
        );
    }
    let (mut filter, mut learning) = (Filter::default(), "any".to_owned());
    for parameter in xml::elements(reference) {
        let value = parameter.attribute("value").unwrap_or_default().trim();
        match parameter.attribute("name").unwrap_or_default() {
            "IP" => filter.addresses.push(
                value
                    .parse()
                    .map_err(|_| format!("<filterref> has '{value}', which is no IPv4 address"))?,
            ),
            "MAC" => filter.macs.push(mac("filterref", value)?),
            "CTRL_IP_LEARNING" => learning = value.to_lowercase(),
            other => return Err(refusal(format_args!("the parameter {other} of <filterref>"))),
        }
    }
    match &*learning {
        "any" => filter.learnt_from_any_frame = filter.learns(),
        "dhcp" => {}
        "none" if !filter.learns() => {}
        _ => return Err(format!("<filterref> has no IP, and CTRL_IP_LEARNING is '{learning}'")),
    }
    Ok(filter)
}

impl Display for Settings {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "BRIDGE={}", self.bridge)?;
        if let Some(filter) = &self.filter {
            let macs = if filter.macs.is_empty() { self.mac.as_slice() } else { &filter.macs };
            let macs = macs.iter().map(ToString::to_string);
            writeln!(out, "MAC={}", Vec::from_iter(macs).join(" "))?;
            let listed = Vec::from_iter(filter.addresses.iter().map(ToString::to_string)).join(" ");
            writeln!(
                out,
                "ADDRESSES=ipv4-only {}",
                if filter.learns() { "dhcp" } else { &listed }
            )?;
        } else {
            writeln!(out, "ADDRESSES=any")?;
        }
        self.mtu.iter().try_for_each(|mtu| writeln!(out, "MTU={mtu}"))?;
        self.vlan.iter().try_for_each(|vlan| writeln!(out, "VLAN={vlan}"))?;
        if self.isolated {
            writeln!(out, "ISOLATED=yes")?;
        }
        writeln!(out, "OPTIONS={}", self.options.join(" "))
    }
}
