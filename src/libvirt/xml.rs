//! Edits XML in place, so that all the rest stays as it was, down to its comments and quotes.

use std::ops::Range;

use roxmltree::{Document, Node};

/// Replaces a range of the text.
pub struct Edit(Range<usize>, String);

pub fn parse(text: &str) -> Result<Document<'_>, String> {
    Document::parse(text).map_err(|error| format!("the input is not well-formed XML: {error}"))
}

/// Makes the edits that `find` gives for the root element. They must not overlap.
pub fn edit(
    text: &mut String,
    find: impl FnOnce(Node<'_, '_>) -> Result<Vec<Edit>, String>,
) -> Result<(), String> {
    let mut edits = find(parse(text)?.root_element())?;
    edits.sort_by_key(|Edit(range, _)| (range.start, range.end));
    for Edit(range, new) in edits.into_iter().rev() {
        text.replace_range(range, &new);
    }
    Ok(())
}

/// The first child with that `name`, in any namespace.
pub fn child<'a, 'x>(node: Node<'a, 'x>, name: &str) -> Option<Node<'a, 'x>> {
    node.children().find(|child| child.has_tag_name(name))
}

pub fn children<'a, 'x>(node: Node<'a, 'x>, name: &'a str) -> impl Iterator<Item = Node<'a, 'x>> {
    node.children().filter(move |child| child.has_tag_name(name))
}

pub fn elements<'a, 'x>(node: Node<'a, 'x>) -> impl Iterator<Item = Node<'a, 'x>> {
    node.children().filter(Node::is_element)
}

pub fn name<'a>(node: Node<'a, '_>) -> &'a str {
    node.tag_name().name()
}

/// An attribute of the first child with that `name`.
pub fn child_attribute<'a>(node: Node<'a, '_>, name: &str, attribute: &str) -> Option<&'a str> {
    child(node, name)?.attribute(attribute)
}

pub fn child_text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    Some(child(node, name)?.text()?.trim())
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('\'', "&apos;")
}

/// An element as libvirt would write it, with `inside` indented by two spaces.
pub fn element(name: &str, attributes: &[(&str, &str)], inside: &[String]) -> String {
    let attributes = attributes.iter().map(|(key, value)| format!(" {key}='{}'", escaped(value)));
    let start = format!("{name}{}", String::from_iter(attributes));
    if inside.is_empty() {
        return format!("<{start}/>");
    }
    format!("<{start}>\n  {}\n</{name}>", inside.join("\n").replace('\n', "\n  "))
}

/// A copy without namespaces, which `virsh metadata` adds to every element.
pub fn copy(node: Node<'_, '_>) -> String {
    if let Some(text) = node.text().map(str::trim).filter(|text| !text.is_empty()) {
        return format!("<{0}>{1}</{0}>", name(node), escaped(text));
    }
    let attributes = Vec::from_iter(node.attributes().map(|it| (it.name(), it.value())));
    element(name(node), &attributes, &Vec::from_iter(elements(node).map(copy)))
}

fn source<'x>(node: Node<'_, 'x>) -> &'x str {
    node.document().input_text()
}

/// The white space in front of it.
fn lead<'x>(node: Node<'_, 'x>) -> &'x str {
    let before = &source(node)[..node.range().start];
    &before[before.trim_end().len()..]
}

/// The line ending and the indentation in front of it, if it starts a line.
fn line_start<'x>(node: Node<'_, 'x>) -> &'x str {
    let lead = lead(node);
    let Some(at) = lead.rfind('\n') else { return "" };
    &lead[at - usize::from(lead[..at].ends_with('\r'))..]
}

fn lines(start: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("{start}{}", text.replace('\n', start))).collect()
}

/// Its name with its prefix.
pub fn qualified_name<'x>(node: Node<'_, 'x>) -> &'x str {
    let rest = &source(node)[node.range().start + 1..];
    rest.split(|end: char| end.is_whitespace() || "/>".contains(end)).next().unwrap_or_default()
}

pub fn insert_after(node: Node<'_, '_>, texts: &[String]) -> Edit {
    Edit(node.range().end..node.range().end, lines(line_start(node), texts))
}

/// Adds elements as the last children.
pub fn append(parent: Node<'_, '_>, texts: &[String]) -> Edit {
    if let Some(last) = elements(parent).last() {
        return insert_after(last, texts);
    }
    let (outer, range) = (line_start(parent), parent.range());
    let inside = lines(&format!("{outer}  "), texts);
    let whole = &source(parent)[range.clone()];
    if whole.ends_with("/>") {
        return Edit(
            range.end - 2..range.end,
            format!(">{inside}{outer}</{}>", qualified_name(parent)),
        );
    }
    let end = range.start + whole[..whole.rfind("</").unwrap_or(0)].trim_end().len();
    Edit(end..end, inside)
}

pub fn replace(node: Node<'_, '_>, text: &str) -> Edit {
    Edit(node.range(), text.replace('\n', line_start(node)))
}

pub fn remove(node: Node<'_, '_>) -> Edit {
    Edit(node.range().start - line_start(node).len()..node.range().end, String::new())
}

/// Removes it with those of its ancestors that have no other element, but not the root.
pub fn prune(mut node: Node<'_, '_>) -> Edit {
    while let Some(parent) = node.parent_element()
        && parent.parent_element().is_some()
        && elements(parent).count() == 1
    {
        node = parent;
    }
    remove(node)
}

/// Gives an attribute a `value`, or removes it.
pub fn set(node: Node<'_, '_>, attribute: &str, value: Option<&str>) -> Edit {
    let after_name = node.range().start + 1 + qualified_name(node).len();
    let end = node.attributes().next_back().map_or(after_name, |last| last.range().end);
    match (node.attribute_node(attribute), value.map(escaped)) {
        (Some(old), Some(value)) => Edit(old.range_value(), value),
        (Some(old), None) => Edit(old.range().start - 1..old.range().end, String::new()),
        (None, Some(value)) => Edit(end..end, format!(" {attribute}='{value}'")),
        (None, None) => Edit(end..end, String::new()),
    }
}
