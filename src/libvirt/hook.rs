//! `libvirt hook`: starts a domain's cards before its QEMU, and removes them afterwards.
//!
//! libvirt's `hooks` page has the operations. `prepare` comes before each start, restore and
//! incoming migration, and `release` after each end, also of a start that has failed.
//!
//! Invariant: it prints nothing, which libvirt would take for new XML, and never calls libvirt,
//! which would deadlock.

use nix::unistd::Uid;
use roxmltree::Node;

use super::domain::{self, Card};
use super::host::HostCard;
use super::network::{self, Network};
use super::settings::Settings;
use super::{overrides, xml};
use crate::vm_card;

pub fn hook(operation: &str, input: &str) -> Result<(), String> {
    let is_ours = input.contains(domain::NAMESPACE);
    let document = match xml::parse(input) {
        Ok(document) => document,
        Err(error) if is_ours && operation == "prepare" => return Err(error),
        Err(_) => return Ok(()),
    };
    let root = document.root_element();
    let owner = xml::child_text(root, "uuid").or(xml::child_text(root, "name")).unwrap_or_default();
    match operation {
        "prepare" => prepare(root, owner),
        "start" if is_ours => open_to_qemu(root, owner),
        // A card that was plugged in may be missing from the XML.
        "release" => HostCard::all_of(owner).iter().try_for_each(HostCard::remove),
        _ => Ok(()),
    }
}

pub(super) fn settings(
    root: Node<'_, '_>,
    card: &Card<'_, '_>,
    networks: impl Fn(&str) -> Result<Network, String>,
) -> Result<Option<Settings>, String> {
    let Some(interface) = card.interface else { return Ok(None) };
    // libvirt would accept these here, and not enforce them.
    if let Some(name) = ["bandwidth", "filterref", "tune"]
        .into_iter()
        .find(|name| xml::child(interface, name).is_some())
    {
        return Err(format!(
            "its interface has a <{name}>, which has no effect there; move that to the card in <metadata>"
        ));
    }
    let network =
        xml::child_attribute(card.metadata, "source", "network").map(networks).transpose()?;
    let mut settings = Settings::read(interface, card.metadata, network.as_ref())?;
    let alias = xml::child_attribute(interface, "alias", "name").unwrap_or_default();
    if let Some(told) = overrides::mtu(root, alias)
        && told.parse().ok() != settings.mtu
    {
        return Err(format!(
            "its <mtu>, or its network's, is not the host_mtu {told} in <qemu:override>; change that too"
        ));
    }
    let regions = vm_card::memory_regions(
        domain::numa_cells(root).count(),
        domain::devices(root, "memory").count(),
    );
    settings.options.extend(regions.map(|regions| format!("--memory-regions {regions}")));
    Ok(Some(settings))
}

fn prepare(root: Node<'_, '_>, owner: &str) -> Result<(), String> {
    let mut started = Vec::new();
    for card in domain::cards(root)? {
        match start(root, &card, owner) {
            Ok(new) => started.extend(new),
            Err(cause) => {
                started.iter().try_for_each(HostCard::remove)?;
                return Err(format!("cannot start the card {}: {cause}", card.name));
            }
        }
    }
    Ok(())
}

/// Returns nothing for a card that is not needed, or serves the domain already.
fn start(root: Node<'_, '_>, card: &Card<'_, '_>, owner: &str) -> Result<Option<HostCard>, String> {
    let Some(settings) = settings(root, card, Network::active)? else { return Ok(None) };
    vm_card::check_bridge(&settings.bridge)?;
    let Some(card) = HostCard::claim(card.name.clone(), owner)? else { return Ok(None) };
    let lease = match (&settings.filter, settings.mac) {
        (Some(filter), Some(mac)) if filter.learns() => network::lease(&settings.bridge, mac),
        _ => None,
    };
    if let Err(cause) = card.start(&settings.to_string(), lease) {
        card.remove()?;
        return Err(cause);
    }
    Ok(Some(card))
}

/// By `start`, libvirt has written QEMU's user into the XML, as `+UID:+GID`.
fn open_to_qemu(root: Node<'_, '_>, owner: &str) -> Result<(), String> {
    let label =
        xml::children(root, "seclabel").find(|label| label.attribute("model") == Some("dac"));
    let user = label.and_then(|label| xml::child_text(label, "label")?.split(':').next());
    let uid = user.and_then(|user| match user.parse() {
        Ok(number) => Some(Uid::from_raw(number)),
        Err(_) => Some(nix::unistd::User::from_name(user).ok()??.uid),
    });
    let Some(uid) = uid else { return Ok(()) };
    HostCard::all_of(owner).iter().try_for_each(|card| card.open_to(uid))
}
