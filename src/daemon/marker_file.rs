//! Where the [`Marker`] of a post-copy migration is kept, and for how long.
//!
//! Invariant: the file outlives the backend if it tells of a migration, however the backend ends.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::error::Error;
use crate::admin::marker_path;
use crate::vhost::Marker;

pub struct MarkerFile {
    pub marker: Marker,
    path: PathBuf,
    /// During a take-over, another process owns the file.
    pub is_owned: bool,
}

impl MarkerFile {
    /// Opens the one beside the first of these sockets whose directory allows that. One that exists
    /// must be read, since it may tell of a migration.
    pub fn beside<'p>(
        sockets: impl IntoIterator<Item = &'p Path>,
        is_owned: bool,
    ) -> Result<Option<Self>, Error> {
        for path in sockets.into_iter().map(marker_path) {
            match Self::open(&path, is_owned) {
                Ok(file) => return Ok(Some(file)),
                Err(source) if fs::symlink_metadata(&path).is_ok_and(|file| file.len() > 0) => {
                    return Err(Error::Marker { path, source });
                }
                Err(error) => log::debug!("cannot make {}: {error}", path.display()),
            }
        }
        Ok(None)
    }

    fn open(path: &Path, is_owned: bool) -> io::Result<Self> {
        Ok(Self { path: std::path::absolute(path)?, marker: Marker::open(path)?, is_owned })
    }
}

impl Drop for MarkerFile {
    fn drop(&mut self) {
        if self.is_owned && matches!(self.marker.read(), Ok(None)) {
            // One that stays does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}
