//! `libvirt convert`: turns each virtio interface on a bridge into a vhost-user one.

use roxmltree::Node;

use super::network::Network;
use super::settings::{MOVED, Settings};
use super::xml::{self, Edit};
use super::{domain, memory, overrides};
use crate::vm_card::CardName;

/// libvirt keeps only an alias with this prefix, and `<qemu:override>` needs one.
const USER_ALIAS: &str = "ua-";
/// libvirt names its TAPs so at each start.
const GENERATED_TARGETS: [&str; 2] = ["vnet", "vif"];

/// Looks a libvirt network up by its name.
pub type Networks<'n> = &'n dyn Fn(&str) -> Result<Network, String>;

pub fn convert(input: &str, networks: Networks<'_>) -> Result<String, String> {
    let document = xml::parse(input)?;
    domain::check(document.root_element())?;
    let mut text = input.to_owned();
    for (place, interface) in domain::devices(document.root_element(), "interface").enumerate() {
        let label = xml::child_attribute(interface, "mac", "address")
            .map_or(format!("number {}", place + 1), Into::into);
        convert_interface(&mut text, place, networks)
            .map_err(|cause| format!("the interface {label}: {cause}"))?;
    }
    if domain::metadata(xml::parse(&text)?.root_element()).is_some() {
        memory::share(&mut text)?;
    }
    Ok(text)
}

/// Returns `None` for an interface that is left as it is.
fn settings(interface: Node<'_, '_>, networks: Networks<'_>) -> Result<Option<Settings>, String> {
    let model = xml::child_attribute(interface, "model", "type").unwrap_or_default().to_lowercase();
    if !matches!(&*model, "virtio" | "virtio-transitional" | "virtio-non-transitional") {
        return Ok(None);
    }
    let network =
        match (interface.attribute("type"), xml::child_attribute(interface, "source", "network")) {
            (Some("bridge" | "network"), Some(name)) => Some(networks(name)?),
            (Some("bridge"), None) => None,
            _ => return Ok(None),
        };
    if network.as_ref().is_some_and(|network| network.bridge.is_none()) {
        return Ok(None);
    }
    Settings::read(interface, interface, network.as_ref()).map(Some)
}

/// A name that the user has given the TAP stays, since a firewall may know it.
fn card_name(
    root: Node<'_, '_>,
    interface: Node<'_, '_>,
    place: usize,
) -> Result<CardName, String> {
    if let Some(target) = xml::child_attribute(interface, "target", "dev")
        && !GENERATED_TARGETS.iter().any(|prefix| target.starts_with(prefix))
    {
        return target.parse().map_err(|cause| format!("<target>: {cause}"));
    }
    let domain = xml::child_text(root, "name").unwrap_or_default();
    let own = xml::child_attribute(interface, "mac", "address")
        .map_or(place.to_string(), str::to_lowercase);
    Ok(CardName::derive(domain, format!("{domain} {own}").as_bytes()))
}

fn convert_interface(
    text: &mut String,
    place: usize,
    networks: Networks<'_>,
) -> Result<(), String> {
    let mut device = None;
    xml::edit(text, |root| {
        let Some(interface) = domain::devices(root, "interface").nth(place) else {
            return Ok(Vec::new());
        };
        let Some(settings) = settings(interface, networks)? else { return Ok(Vec::new()) };
        let name = card_name(root, interface, place)?;
        if domain::cards(root)?.iter().any(|card| card.name == name) {
            return Err(format!(
                "the metadata has a card {name} already; convert with --revert first"
            ));
        }
        if settings.filter.is_some_and(|filter| filter.learnt_from_any_frame) {
            log::warn!(
                "{name}: the guest's address is learnt from DHCP alone; if it is static, give <filterref> the parameter IP"
            );
        }
        let own_alias = xml::child_attribute(interface, "alias", "name")
            .filter(|it| it.starts_with(USER_ALIAS));
        let alias = own_alias
            .map_or(format!("{USER_ALIAS}{}", name.as_str().replace('.', "_")), Into::into);
        let edits = rewrite(root, interface, &name, &alias);
        device = Some((alias, settings.mtu));
        Ok(edits)
    })?;
    let Some((alias, mtu)) = device else { return Ok(()) };
    xml::edit(text, |root| Ok(vec![overrides::add(root, &alias, mtu)?]))
}

fn rewrite(root: Node<'_, '_>, interface: Node<'_, '_>, name: &CardName, alias: &str) -> Vec<Edit> {
    let moved =
        Vec::from_iter(xml::elements(interface).filter(|node| MOVED.contains(&xml::name(*node))));
    let order = Vec::from_iter(xml::elements(interface).map(xml::name)).join(" ");
    let kind = interface.attribute("type").unwrap_or_default();
    let card = [("name", name.as_str()), ("type", kind), ("order", &order)];
    let copies = Vec::from_iter(moved.iter().copied().map(xml::copy));

    let socket = name.socket().display().to_string();
    let reconnect = xml::element("reconnect", &[("enabled", "yes"), ("timeout", "1")], &[]);
    let source = xml::element(
        "source",
        &[("type", "unix"), ("path", &socket), ("mode", "client")],
        &[reconnect],
    );
    let new = format!("{source}\n{}", xml::element("alias", &[("name", alias)], &[]));

    let mut edits = vec![
        domain::add_metadata(root, "card", &card, &copies),
        xml::set(interface, "type", Some("vhostuser")),
    ];
    for node in moved {
        edits.push(if node.has_tag_name("source") {
            xml::replace(node, &new)
        } else {
            xml::remove(node)
        });
    }
    edits
}
