//! Some backends, and their reports.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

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

/// The statistics socket of each backend, by the path under which it is shown.
#[derive(Default)]
pub struct Fleet(BTreeMap<String, PathBuf>);

impl Fleet {
    pub fn add(&mut self, shown: &Path, stats_socket: PathBuf) {
        self.0.insert(shown.display().to_string(), stats_socket);
    }

    /// It is shown under its vhost-user socket, if it lies beside that.
    pub fn add_found(&mut self, stats_socket: PathBuf) {
        let served = stats_socket.with_extension("");
        let shown = if stats_path(&served) == stats_socket { served } else { stats_socket.clone() };
        self.add(&shown, stats_socket);
    }

    /// No other socket is touched, since it would take a connection for a front end's.
    pub fn add_directory(&mut self, path: &Path) -> io::Result<()> {
        let unreadable =
            |error| io::Error::other(format!("cannot list {}: {error}", path.display()));
        for entry in fs::read_dir(path).map_err(unreadable)?.flatten() {
            let file = entry.path();
            if file == stats_path(&file.with_extension(""))
                && entry.file_type().is_ok_and(|kind| kind.is_socket())
            {
                self.add_found(file);
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// That of one of its [`Reports`].
    pub fn stats_socket(&self, shown: &str) -> PathBuf {
        self.0[shown].clone()
    }

    /// Asks all at once. Of `several`, none is waited for long.
    pub fn reports(&self, several: bool) -> io::Result<Reports> {
        let timeout = if several { FLEET_TIMEOUT } else { TIMEOUT };
        thread::scope(|scope| {
            let ask =
                |path| thread::Builder::new().spawn_scoped(scope, move || fetch(path, timeout));
            let asked =
                self.0.values().map(PathBuf::as_path).map(ask).collect::<io::Result<Vec<_>>>()?;
            let answers = asked.into_iter().map(|thread| thread.join().expect("it does not panic"));
            Ok(self.0.keys().cloned().zip(answers).collect())
        })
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
