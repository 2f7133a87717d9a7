//! A card's name, which is its TAP's, and the files that follow from it.

use std::fmt::{self, Display, Formatter};
use std::fs::DirBuilder;
use std::hash::Hasher;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use fnv::FnvHasher;

/// Where the package's units have their sockets too.
pub const DIRECTORY: &str = "/run/vhost-user-tap";

/// FNV-1a, so that it is the same in every release.
pub fn stable_hash(bytes: &[u8]) -> [u8; 4] {
    let mut hasher = FnvHasher::default();
    hasher.write(bytes);
    let [a, b, c, d, e, f, g, h] = hasher.finish().to_le_bytes();
    [a ^ e, b ^ f, c ^ g, d ^ h]
}

/// It needs no escaping as a device, a file, a unit, or in XML.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardName(String);

impl CardName {
    /// The start of the VM's `label`, and a hash of what tells this card from all others.
    pub fn derive(label: &str, identity: &[u8]) -> Self {
        let start = String::from_iter(label.chars().filter(char::is_ascii_alphanumeric).take(6));
        let start = if start.is_empty() { "vm" } else { &start };
        Self(format!("{start}-{:08x}", u32::from_be_bytes(stable_hash(identity))))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its file with this `extension` in [`DIRECTORY`].
    pub fn file(&self, extension: &str) -> PathBuf {
        Path::new(DIRECTORY).join(format!("{self}.{extension}"))
    }

    pub fn socket(&self) -> PathBuf {
        self.file("sock")
    }

    pub fn make_directory() -> Result<(), String> {
        let made: io::Result<()> = DirBuilder::new().recursive(true).mode(0o755).create(DIRECTORY);
        made.map_err(|error| format!("cannot make {DIRECTORY}: {error}; run this as root"))
    }
}

impl FromStr for CardName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        if text.len() < libc::IFNAMSIZ
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(is_plain)
        {
            return Ok(Self(text.into()));
        }
        Err(format!("'{text}' is not up to 15 letters, digits, '-', '_' and '.'"))
    }
}

impl Display for CardName {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}
