//! `libvirt convert --revert`: gives each interface its elements back, and removes the metadata.

use roxmltree::Node;

use super::domain::{self, Card};
use super::xml::{self, Edit};
use super::{memory, overrides};

pub fn revert(input: &str) -> Result<String, String> {
    let document = xml::parse(input)?;
    domain::check(document.root_element())?;
    let mut text = input.to_owned();
    for place in 0..domain::cards(document.root_element())?.len() {
        xml::edit(&mut text, |root| Ok(restore(root, &domain::cards(root)?[place])))?;
    }
    memory::unshare(&mut text)?;
    xml::edit(&mut text, |root| Ok(Vec::from_iter(domain::metadata(root).map(xml::prune))))?;
    Ok(text)
}

fn restore(root: Node<'_, '_>, card: &Card<'_, '_>) -> Vec<Edit> {
    let Some(interface) = card.interface else { return Vec::new() };
    let mut edits = vec![xml::set(interface, "type", card.metadata.attribute("type"))];
    if let Some(alias) = xml::child_attribute(interface, "alias", "name") {
        edits.extend(overrides::remove(root, alias));
    }
    let is_ours = |name: &str| matches!(name, "source" | "alias");
    let order = Vec::from_iter(card.metadata.attribute("order").unwrap_or_default().split(' '));
    for node in xml::elements(card.metadata) {
        // It goes behind the nearest element that stood before it, and is still there.
        let before = order.iter().take_while(|name| **name != xml::name(node));
        let kept =
            before.filter(|name| !is_ours(name)).filter_map(|name| xml::child(interface, name));
        let neighbour = kept.last().or(xml::child(interface, "source"));
        edits.extend(neighbour.map(|neighbour| xml::insert_after(neighbour, &[xml::copy(node)])));
    }
    edits
        .extend(xml::elements(interface).filter(|node| is_ours(xml::name(*node))).map(xml::remove));
    edits
}
