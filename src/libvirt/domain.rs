//! Where things are in a domain's XML, before and after its conversion.
//!
//! The metadata is a stored format, of which `tests/samples` has one:
//!
//! ```xml
//! <vut:cards xmlns:vut='urn:vhost-user-tap:cards:1'>
//!   <vut:card name='web-1f0c52aa' type='bridge' order='mac source filterref model'>
//!     <source bridge='br0'/>
//!     <filterref filter='clean-traffic'/>
//!   </vut:card>
//!   <vut:was setting='access'/>
//! </vut:cards>
//! ```
//!
//! A card has the old `type` of its interface, the `order` of that one's elements, and those that
//! were moved. Each `was` has the old `value` of a setting of the memory, if it had one.

use roxmltree::Node;

use super::xml::{self, Edit};
use crate::vm_card::CardName;

pub const NAMESPACE: &str = "urn:vhost-user-tap:cards:1";

pub fn check(root: Node<'_, '_>) -> Result<(), String> {
    if root.has_tag_name("domain") {
        return Ok(());
    }
    Err(format!("the input is a <{}>, and no <domain>", xml::name(root)))
}

pub fn devices<'a, 'x>(root: Node<'a, 'x>, kind: &'a str) -> impl Iterator<Item = Node<'a, 'x>> {
    xml::children(root, "devices").flat_map(move |devices| xml::children(devices, kind))
}

pub fn numa_cells<'a, 'x>(root: Node<'a, 'x>) -> impl Iterator<Item = Node<'a, 'x>> {
    let numa = xml::child(root, "cpu").and_then(|cpu| xml::child(cpu, "numa"));
    numa.into_iter().flat_map(|numa| xml::children(numa, "cell"))
}

pub fn metadata<'a, 'x>(root: Node<'a, 'x>) -> Option<Node<'a, 'x>> {
    xml::child(root, "metadata")?.children().find(|node| node.has_tag_name((NAMESPACE, "cards")))
}

/// Adds an element to the metadata, with whatever prefix libvirt has given that.
pub fn add_metadata(
    root: Node<'_, '_>,
    name: &str,
    attributes: &[(&str, &str)],
    inside: &[String],
) -> Edit {
    if let Some(ours) = metadata(root) {
        let prefix = xml::qualified_name(ours).trim_end_matches("cards");
        return xml::append(ours, &[xml::element(&format!("{prefix}{name}"), attributes, inside)]);
    }
    let new = xml::element(&format!("vut:{name}"), attributes, inside);
    let ours = xml::element("vut:cards", &[("xmlns:vut", NAMESPACE)], &[new]);
    match xml::child(root, "metadata") {
        Some(all) => xml::append(all, &[ours]),
        None => add_section(root, xml::element("metadata", &[], &[ours])),
    }
}

/// Adds an element to the domain, near its top.
pub fn add_section(root: Node<'_, '_>, text: String) -> Edit {
    match xml::child(root, "uuid").or(xml::child(root, "name")) {
        Some(head) => xml::insert_after(head, &[text]),
        None => xml::append(root, &[text]),
    }
}

/// A converted interface.
pub struct Card<'a, 'x> {
    pub name: CardName,
    pub metadata: Node<'a, 'x>,
    /// There is none after it has been detached.
    pub interface: Option<Node<'a, 'x>>,
}

pub fn cards<'a, 'x>(root: Node<'a, 'x>) -> Result<Vec<Card<'a, 'x>>, String> {
    let card = |metadata: Node<'a, 'x>| {
        let name: CardName = metadata.attribute("name").unwrap_or_default().parse()?;
        let interface = devices(root, "interface").find(|interface| {
            interface.attribute("type") == Some("vhostuser")
                && xml::child_attribute(*interface, "source", "path") == name.socket().to_str()
        });
        Ok(Card { name, metadata, interface })
    };
    metadata(root).into_iter().flat_map(|ours| xml::children(ours, "card")).map(card).collect()
}
