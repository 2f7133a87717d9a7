//! The backends that a command line names, and their reports.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use super::args::StatsArgs;
use crate::admin::stats_path;
use crate::stats::Report;
use crate::sys;

/// How long the only backend may take to answer. It may be waiting 10 s for a worker that hangs.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// How long one of several may take, so that a scrape ends within a second.
const FLEET_TIMEOUT: Duration = Duration::from_millis(700);
/// Many times the report of a backend with 128 pairs.
const MAX_REPORT: u64 = 8 << 20;

/// Each backend's report, or why there is none, by the path of its socket.
pub type Reports = BTreeMap<String, Result<Report, String>>;

impl StatsArgs {
    /// Whether it may name several, of which some may be down.
    pub fn is_fleet(&self) -> bool {
        self.socket_path.len() + self.stats_socket.len() > 1
            || self.socket_path.iter().any(|path| path.is_dir())
    }

    /// Asks all at once.
    pub fn reports(&self) -> io::Result<Reports> {
        let timeout = if self.is_fleet() { FLEET_TIMEOUT } else { TIMEOUT };
        let members = self.members()?;
        thread::scope(|scope| {
            let ask =
                |path| thread::Builder::new().spawn_scoped(scope, move || fetch(path, timeout));
            let asked =
                members.values().map(PathBuf::as_path).map(ask).collect::<io::Result<Vec<_>>>()?;
            let answers = asked.into_iter().map(|thread| thread.join().expect("it does not panic"));
            Ok(members.keys().map(|path| path.display().to_string()).zip(answers).collect())
        })
    }

    /// The statistics socket of each. In a directory no other socket is touched, since it would
    /// take a connection for a front end's.
    fn members(&self) -> io::Result<BTreeMap<PathBuf, PathBuf>> {
        let mut members =
            BTreeMap::from_iter(self.stats_socket.iter().map(|path| (path.clone(), path.clone())));
        for path in &self.socket_path {
            if !path.is_dir() {
                members.insert(path.clone(), stats_path(path));
                continue;
            }
            let unreadable =
                |error| io::Error::other(format!("cannot list {}: {error}", path.display()));
            for entry in fs::read_dir(path).map_err(unreadable)?.flatten() {
                let (file, served) = (entry.path(), entry.path().with_extension(""));
                if file == stats_path(&served)
                    && entry.file_type().is_ok_and(|kind| kind.is_socket())
                {
                    members.insert(served, file);
                }
            }
        }
        Ok(members)
    }
}

/// A stopped backend's backlog fills up in the end, so the connection needs a time limit too.
fn connect(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let socket = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::empty(), None)?;
    let socket = UnixStream::from(socket);
    socket.set_write_timeout(Some(timeout))?;
    socket.set_read_timeout(Some(timeout))?;
    sys::with_short_path(path, |path| {
        Ok(socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?)
    })?;
    Ok(socket)
}

pub fn fetch(path: &Path, timeout: Duration) -> Result<Report, String> {
    let (shown, mut json) = (path.display(), Vec::new());
    let read =
        connect(path, timeout).and_then(|socket| socket.take(MAX_REPORT).read_to_end(&mut json));
    read.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            format!("no permission for {shown}; run as the backend's user or in its --socket-group")
        }
        io::ErrorKind::WouldBlock => {
            format!("the backend on {shown} does not answer; is it stopped?")
        }
        _ => format!(
            "no backend answers on {shown}: {error}; pass the --socket-path of one that runs"
        ),
    })?;
    serde_json::from_slice(&json).map_err(|error| {
        format!(
            "{shown} sent no statistics of this release ({error}); is it a backend's statistics \
             socket, and has that backend been reloaded since the last upgrade?"
        )
    })
}
