//! A page of the manual, as far as the tests read it.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// A fenced block of code.
pub struct Block {
    /// The anchor of the heading above it.
    pub section: String,
    /// What follows its fence: `sh` for the host, and `sh guest` for the guest.
    pub info: String,
    pub text: String,
}

#[derive(Default)]
pub struct Page {
    pub anchors: Vec<String>,
    pub links: Vec<String>,
    pub blocks: Vec<Block>,
}

impl Page {
    pub fn all() -> Vec<PathBuf> {
        let files = ["", "docs"].map(|name| fs::read_dir(Path::new(PROJECT).join(name)).unwrap());
        let paths = files.into_iter().flatten().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|kind| kind == "md")).collect()
    }

    pub fn read(path: impl AsRef<Path>) -> Self {
        let source = fs::read_to_string(Path::new(PROJECT).join(path)).unwrap();
        let (mut page, mut text, mut info) = (Self::default(), String::new(), String::new());
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(words))) => {
                    (text, info) = (String::new(), words.into_string());
                }
                Event::Text(more) | Event::Code(more) => text += &more,
                Event::End(TagEnd::Heading(_)) => page.anchors.push(github_slugger::slug(&text)),
                Event::End(TagEnd::CodeBlock) => {
                    let section = page.anchors.last().cloned().unwrap_or_default();
                    page.blocks.push(Block { section, info: info.clone(), text: text.clone() });
                }
                _ => {}
            }
        }
        page
    }
}
