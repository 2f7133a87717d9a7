//! Shares a domain's memory, and takes that back. The metadata has the old value of each setting.

use roxmltree::Node;

use super::domain;
use super::xml::{self, Edit};

/// An attribute that decides whether memory is shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setting {
    Access,
    Source,
    /// Of the NUMA cell or the memory device with this place among its kind.
    Cell(usize),
    Module(usize),
}

impl Setting {
    fn all(root: Node<'_, '_>) -> Vec<Self> {
        let cells = (0..domain::numa_cells(root).count()).map(Self::Cell);
        let modules = (0..domain::devices(root, "memory").count()).map(Self::Module);
        [Self::Source, Self::Access].into_iter().chain(cells).chain(modules).collect()
    }

    fn name(self) -> String {
        match self {
            Self::Access => "access".into(),
            Self::Source => "source".into(),
            Self::Cell(place) => format!("cell{place}"),
            Self::Module(place) => format!("module{place}"),
        }
    }

    fn attribute(self) -> &'static str {
        match self {
            Self::Access => "mode",
            Self::Source => "type",
            Self::Cell(_) => "memAccess",
            Self::Module(_) => "access",
        }
    }

    fn node<'a, 'x>(self, root: Node<'a, 'x>) -> Option<Node<'a, 'x>> {
        match self {
            Self::Access | Self::Source => {
                xml::child(xml::child(root, "memoryBacking")?, &self.name())
            }
            Self::Cell(place) => domain::numa_cells(root).nth(place),
            Self::Module(place) => domain::devices(root, "memory").nth(place),
        }
    }

    /// The value that it needs, unless it has a good one.
    fn wanted(self, root: Node<'_, '_>) -> Result<Option<&'static str>, String> {
        let node = self.node(root);
        let value = node.and_then(|node| node.attribute(self.attribute()));
        let model = node.and_then(|node| node.attribute("model")).unwrap_or_default();
        // A cell without huge pages would be a file on disk.
        let pages = xml::child(root, "memoryBacking").and_then(|it| xml::child(it, "hugepages"));
        let has_huge_pages = pages.is_some_and(|pages| {
            xml::elements(pages).count() == 0
                || xml::elements(pages).any(|page| !page.has_attribute("nodeset"))
        });
        Ok(match (self, value) {
            (Self::Source, None) if has_huge_pages => None,
            (Self::Source, None | Some("anonymous")) => Some("memfd"),
            (Self::Access, None | Some("private")) => Some("shared"),
            // These are files of the user's, which sharing would let the guest overwrite.
            (Self::Module(_), _) if matches!(model, "nvdimm" | "virtio-pmem") => {
                if value.is_none() && Self::Access.wanted(root)?.is_some() {
                    return Err(format!(
                        "<memory model='{model}'> would become shared with the rest; give it an access"
                    ));
                }
                None
            }
            (Self::Cell(_) | Self::Module(_), Some("private")) => Some("shared"),
            _ => None,
        })
    }

    fn set(self, root: Node<'_, '_>, value: Option<&str>) -> Option<Edit> {
        match (self.node(root), value) {
            (Some(node), None) if matches!(self, Self::Access | Self::Source) => {
                Some(xml::prune(node))
            }
            (Some(node), _) => Some(xml::set(node, self.attribute(), value)),
            (None, None) => None,
            (None, Some(value)) => {
                let new = [xml::element(&self.name(), &[(self.attribute(), value)], &[])];
                Some(match xml::child(root, "memoryBacking") {
                    Some(backing) => xml::append(backing, &new),
                    None => domain::add_section(root, xml::element("memoryBacking", &[], &new)),
                })
            }
        }
    }
}

pub fn share(text: &mut String) -> Result<(), String> {
    let mut changes = Vec::new();
    let document = xml::parse(text)?;
    let root = document.root_element();
    for setting in Setting::all(root) {
        let old = setting.node(root).and_then(|node| node.attribute(setting.attribute()));
        changes.extend(setting.wanted(root)?.map(|new| (setting, old.map(String::from), new)));
    }
    for (setting, old, new) in changes {
        let name = setting.name();
        let mut was = vec![("setting", &*name)];
        was.extend(old.as_deref().map(|old| ("value", old)));
        xml::edit(text, |root| Ok(vec![domain::add_metadata(root, "was", &was, &[])]))?;
        xml::edit(text, |root| Ok(Vec::from_iter(setting.set(root, Some(new)))))?;
    }
    Ok(())
}

/// Whether a device of the domain needs shared memory.
fn is_needed(root: Node<'_, '_>) -> bool {
    let devices = xml::child(root, "devices").into_iter().flat_map(|devices| devices.descendants());
    let mut kinds = devices.flat_map(|node| [node.attribute("type"), node.attribute("name")]);
    kinds.any(|kind| matches!(kind, Some("vhostuser" | "virtiofs")))
}

pub fn unshare(text: &mut String) -> Result<(), String> {
    let document = xml::parse(text)?;
    if is_needed(document.root_element()) {
        return Ok(());
    }
    for setting in Setting::all(document.root_element()) {
        xml::edit(text, |root| {
            let mut all =
                domain::metadata(root).into_iter().flat_map(|ours| xml::children(ours, "was"));
            let was = all.find(|was| was.attribute("setting") == Some(&setting.name()));
            Ok(Vec::from_iter(was.and_then(|was| setting.set(root, was.attribute("value")))))
        })?;
    }
    Ok(())
}
