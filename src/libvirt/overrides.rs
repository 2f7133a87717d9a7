//! The properties of QEMU's device for which libvirt has no element, in `<qemu:override>`.

use roxmltree::Node;

use super::xml::{self, Edit};

const NAMESPACE: &str = "http://libvirt.org/schemas/domain/qemu/1.0";
/// QEMU does not tell the backend when a guest turns its offloads off, so the guest may not.
const OFFLOADS: &str = "ctrl_guest_offloads";
/// For `<mtu>`, libvirt would set the MTU of a TAP that it does not have.
const MTU: &str = "host_mtu";

fn section<'a, 'x>(root: Node<'a, 'x>) -> Option<Node<'a, 'x>> {
    root.children().find(|node| node.has_tag_name((NAMESPACE, "override")))
}

fn device<'a, 'x>(root: Node<'a, 'x>, alias: &str) -> Option<Node<'a, 'x>> {
    xml::children(section(root)?, "device").find(|device| device.attribute("alias") == Some(alias))
}

fn is_ours(property: &Node<'_, '_>) -> bool {
    [Some(OFFLOADS), Some(MTU)].contains(&property.attribute("name"))
}

pub fn add(root: Node<'_, '_>, alias: &str, mtu: Option<u16>) -> Result<Edit, String> {
    let prefix = section(root)
        .map_or("qemu:", |node| xml::qualified_name(node).trim_end_matches("override"));
    let element = |name, attributes: &[(&str, &str)], inside: &[String]| {
        xml::element(&format!("{prefix}{name}"), attributes, inside)
    };
    let property = |name, kind, value: &str| {
        element("property", &[("name", name), ("type", kind), ("value", value)], &[])
    };
    let mut properties = vec![property(OFFLOADS, "bool", "false")];
    properties.extend(mtu.map(|mtu| property(MTU, "unsigned", &mtu.to_string())));

    if let Some(frontend) = device(root, alias).and_then(|device| xml::child(device, "frontend")) {
        if let Some(own) = xml::elements(frontend).find(is_ours) {
            return Err(format!(
                "<qemu:override> sets {} itself; delete that",
                own.attribute("name").unwrap_or_default()
            ));
        }
        return Ok(xml::append(frontend, &properties));
    }
    let device = element("device", &[("alias", alias)], &[element("frontend", &[], &properties)]);
    Ok(match section(root) {
        Some(section) => xml::append(section, &[device]),
        None => xml::append(root, &[element("override", &[("xmlns:qemu", NAMESPACE)], &[device])]),
    })
}

/// The MTU that the guest is told.
pub fn mtu<'a>(root: Node<'a, '_>, alias: &str) -> Option<&'a str> {
    let mut properties = xml::elements(xml::child(device(root, alias)?, "frontend")?);
    properties.find(|property| property.attribute("name") == Some(MTU))?.attribute("value")
}

pub fn remove(root: Node<'_, '_>, alias: &str) -> Vec<Edit> {
    let Some(frontend) = device(root, alias).and_then(|device| xml::child(device, "frontend"))
    else {
        return Vec::new();
    };
    if xml::elements(frontend).all(|property| is_ours(&property)) {
        return vec![xml::prune(frontend)];
    }
    xml::elements(frontend).filter(is_ours).map(xml::remove).collect()
}
