//! The file `PATH.card`, in which a backend leaves the next what a restart must not forget: what its
//! card has set on the TAP, and the tenant's leases.
//!
//! It is one JSON object, and a stored format: `tests/samples` has one.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::error::Error;
use crate::netlink::Link;
use crate::take_over::{SavedCard, SavedLease};

/// Release 0.2.0 kept no record, and gave each TAP that it had prepared one of these aliases.
const PREPARED: &str = "made by vhost-user-tap";
const FILTERED: &str = "made by vhost-user-tap, filtered";

/// What is known of a TAP for which no backend has left a record.
pub fn found_without_record(tap: &Link) -> SavedCard {
    SavedCard { tap: tap.index, filtered: tap.alias == FILTERED, ..SavedCard::default() }
}

pub(super) fn has_old_alias(tap: &Link) -> bool {
    [PREPARED, FILTERED].contains(&&*tap.alias)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub card: SavedCard,
    pub leases: Vec<SavedLease>,
}

/// It is opened at the start, since the sandbox would not allow that.
#[derive(Debug)]
pub struct Record(File);

impl Record {
    /// Opens the file, and reads it. Returns `None` if there is none, unless it is to `create` one
    /// and can.
    pub fn open(path: &Path, create: bool) -> Result<Option<(Self, Contents)>, Error> {
        let failed = |source| Error::Record { path: path.into(), source };
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = match options.open(path) {
            Ok(file) => file,
            Err(_) if path.symlink_metadata().is_err() => return Ok(None),
            Err(error) => return Err(failed(error)),
        };
        let contents = read(&file).map_err(failed)?;
        Ok(Some((Self(file), contents)))
    }

    /// Blank lines cover what is left of a longer one. So it takes one call, and a kill leaves it whole.
    pub fn write(&self, contents: &Contents) -> io::Result<()> {
        let mut json = serde_json::to_vec(contents)?;
        let len = usize::try_from(self.0.metadata()?.len()).unwrap_or(0);
        json.resize(len.max(json.len() + 1), b'\n');
        self.0.write_all_at(&json, 0)
    }
}

/// Whoever may write the file can grant leases.
fn read(file: &File) -> io::Result<Contents> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || ![0, geteuid().as_raw()].contains(&metadata.uid()) {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "it is not a file of this user's"));
    }
    if metadata.len() == 0 {
        return Ok(Contents::default());
    }
    Ok(serde_json::from_reader(io::BufReader::new(file))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_is_read_whole() {
        let sample = include_str!("../../tests/samples/card-record-1.json");
        let contents: Contents = serde_json::from_str(sample).unwrap();
        assert!(contents.card.filtered && contents.leases.len() == 1);
        assert_eq!(serde_json::to_string(&contents).unwrap(), sample.trim());
    }
}
