//! Unix sockets whose path need not fit a `sockaddr_un`, by way of `/proc/self/fd`.
//!
//! The backend's own sockets add a suffix to the front end's, which may already have all 107 bytes.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

/// A short path to a file, which holds for as long as the `File` is open.
fn alias(path: &Path) -> io::Result<(File, PathBuf)> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    let alias = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, alias.into()))
}

/// Calls `connect` with a path to the socket at `path` that fits an address.
pub fn with_short_path<T>(
    path: &Path,
    connect: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    if SocketAddr::from_pathname(path).is_ok() {
        return connect(path);
    }
    let (_file, alias) = alias(path)?;
    connect(&alias)
}

/// Like `UnixListener::bind`. With a long path, the listener's own address is not that path.
pub fn bind_any_path(path: &Path) -> io::Result<UnixListener> {
    if SocketAddr::from_pathname(path).is_ok() {
        return UnixListener::bind(path);
    }
    let (_directory, alias) = alias(&std::path::absolute(path)?.with_file_name(""))?;
    let temporary = alias.join(format!(".vhost-user-tap-{}", std::process::id()));
    let listener = UnixListener::bind(&temporary)?;
    let linked = fs::hard_link(&temporary, path);
    fs::remove_file(temporary).and(linked).map(|()| listener)
}
