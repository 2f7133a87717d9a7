//! The Unix sockets: listening on a path, connecting to one, or inheriting one.
//!
//! Invariant: the backend removes or replaces a file only if that is a socket of its own, or one on
//! which no one listens.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, getsockopt, sockopt};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid};
use serde_bytes::ByteBuf;

use super::config::{Config, Endpoint};
use super::error::Error;
use super::marker_file::MarkerFile;
use super::service_manager::ServiceManager;
use crate::admin::{Files, admin_path, stats_path};
use crate::sys::{self, Inherited};
use crate::take_over::{SavedListener, SavedSockets};

/// A listening socket. If it made its file, it removes it again.
pub struct Listener {
    socket: UnixListener,
    /// The path, and the inode that shows whether the file is still ours.
    file: Option<(PathBuf, u64)>,
    /// During a take-over, another process owns the file.
    owns_file: bool,
}

impl Listener {
    /// Only this user, and `group`, may connect. Call it before any thread is started.
    pub fn bind(path: &Path, group: Option<Gid>) -> Result<Self, Error> {
        let failed = |source| Error::Listen { path: path.into(), source };
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(Error::NotASocket(path.into()));
            }
            // A datagram cannot connect to a live stream socket either, but fails differently; and
            // so its owner is not bothered by a connection.
            match sys::with_short_path(path, |path| UnixDatagram::unbound()?.connect(path)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(failed)?
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(failed(error));
                }
                _ => return Err(Error::SocketInUse(path.into())),
            }
        }
        let mask = umask(Mode::from_bits_truncate(0o177));
        let socket = sys::bind_any_path(path);
        umask(mask);
        let socket = socket.map_err(failed)?;
        let listener = Self {
            socket,
            file: Some((
                std::path::absolute(path).map_err(failed)?,
                fs::metadata(path).map_err(failed)?.ino(),
            )),
            owns_file: true,
        };
        listener.socket.set_nonblocking(true).map_err(failed)?;
        if let Some(group) = group {
            lchown(path, None, Some(group.as_raw()))
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o660)))
                .map_err(|source| Error::SocketGroup { path: path.into(), source })?;
        }
        Ok(listener)
    }

    /// The path is made absolute by whoever binds, so it holds for a successor too.
    fn save(&self, files: &mut Files) -> io::Result<SavedListener> {
        let file = self.file.as_ref().map(|(path, inode)| (bytes_of(path), *inode));
        Ok(SavedListener { socket: files.put(&self.socket)?, file })
    }

    /// The file is removed in the end, so `owner` may name none but a socket of its own.
    fn restore(saved: &SavedListener, files: &mut Files, owner: Uid) -> io::Result<Self> {
        let is_theirs = |(path, inode): &(PathBuf, u64)| {
            fs::symlink_metadata(path).is_ok_and(|file| {
                file.file_type().is_socket() && (file.uid(), file.ino()) == (owner.as_raw(), *inode)
            })
        };
        Ok(Self {
            socket: OwnedFd::from(files.take(saved.socket)?).into(),
            file: saved
                .file
                .as_ref()
                .map(|(path, inode)| (path_of(path), *inode))
                .filter(is_theirs),
            owns_file: false,
        })
    }

    /// Returns `None` if no one is waiting.
    pub fn accept(&self) -> io::Result<Option<UnixStream>> {
        match self.socket.accept() {
            Ok((stream, _)) => Ok(Some(stream)),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && self.owns_file
            && fs::symlink_metadata(path).is_ok_and(|file| file.ino() == *inode)
            && let Err(error) = fs::remove_file(path)
        {
            log::warn!("cannot remove {}: {error}", path.display());
        }
    }
}

/// The source of front ends.
pub enum FrontEnds {
    Listening(Listener),
    Connecting(PathBuf),
    /// A connected socket, until it has been handed out.
    Once(Option<UnixStream>),
}

impl FrontEnds {
    pub fn open(
        endpoint: &Endpoint,
        group: Option<Gid>,
        inherited: &mut Inherited,
    ) -> Result<Self, Error> {
        match endpoint {
            Endpoint::Listen(path) => {
                // A front end can connect only to a path that fits an address.
                let fits = SocketAddr::from_pathname(path);
                fits.map_err(|source| Error::Listen { path: path.clone(), source })?;
                Listener::bind(path, group).map(Self::Listening)
            }
            Endpoint::Connect(path) => Ok(Self::Connecting(path.clone())),
            Endpoint::Inherited(fd) => inherited
                .take(*fd)
                .and_then(Self::inherit)
                .map_err(|source| Error::BadSocket { fd: *fd, source }),
        }
    }

    fn inherit(socket: OwnedFd) -> io::Result<Self> {
        if getsockopt(&socket, sockopt::SockType)? != SockType::Stream {
            return Err(Errno::EPROTOTYPE.into());
        }
        if getsockopt(&socket, sockopt::AcceptConn)? {
            let socket = UnixListener::from(socket);
            socket.local_addr()?;
            socket.set_nonblocking(true)?;
            return Ok(Self::Listening(Listener { socket, file: None, owns_file: true }));
        }
        let stream = UnixStream::from(socket);
        stream.peer_addr()?;
        Ok(Self::Once(Some(stream)))
    }

    /// The path by which users know this backend, if there is one.
    pub fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Listening(listener) => {
                listener.socket.local_addr().ok()?.as_pathname().map(Into::into)
            }
            Self::Connecting(path) => Some(path.clone()),
            Self::Once(_) => None,
        }
    }

    /// The next front end, if one is there. Never waits.
    pub fn next(&mut self) -> io::Result<Option<UnixStream>> {
        match self {
            Self::Listening(listener) => listener.accept(),
            Self::Connecting(path) => connect(path),
            Self::Once(stream) => Ok(stream.take()),
        }
    }
}

fn connect(path: &Path) -> io::Result<Option<UnixStream>> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    match socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?) {
        Ok(()) => Ok(Some(stream.into())),
        Err(Errno::ENOENT | Errno::ECONNREFUSED | Errno::EAGAIN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn bytes_of(path: &Path) -> ByteBuf {
    ByteBuf::from(path.as_os_str().as_bytes())
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// All that the backend listens on or connects to, and the file beside those.
pub struct Sockets {
    pub front_ends: FrontEnds,
    /// A second front end, which gets the card when the first has gone.
    pub waiting: Option<UnixStream>,
    pub marker: Option<MarkerFile>,
    pub stats: Option<Listener>,
    pub admin: Option<Listener>,
    pub manager: ServiceManager,
}

impl Sockets {
    pub fn open(config: &Config, inherited: &mut Inherited) -> Result<Self, Error> {
        let front_ends = FrontEnds::open(&config.endpoint, config.socket_group, inherited)?;
        let path = front_ends.path();
        let stats = config.stats_socket.clone().or_else(|| path.as_deref().map(stats_path));
        let stats = stats.map(|path| Listener::bind(&path, config.socket_group)).transpose()?;
        let admin =
            match path.as_ref().map(|path| Listener::bind(&admin_path(path), None)).transpose() {
                // With --stats-socket, the socket may lie where this user cannot make another.
                Err(error @ Error::Listen { .. }) => {
                    log::warn!("`set` and --take-over will not work: {error}");
                    None
                }
                admin => admin?,
            };
        let places = path.as_deref().into_iter().chain(config.stats_socket.as_deref());
        let marker = MarkerFile::beside(places, true)?;
        let manager = ServiceManager::connect();
        Ok(Self { front_ends, waiting: None, marker, stats, admin, manager })
    }

    pub fn save(&self, files: &mut Files) -> io::Result<SavedSockets> {
        let mut save =
            |listener: Option<&Listener>| listener.map(|listener| listener.save(files)).transpose();
        let listening = if let FrontEnds::Listening(listener) = &self.front_ends {
            Some(listener)
        } else {
            None
        };
        Ok(SavedSockets {
            front_ends: save(listening)?,
            stats: save(self.stats.as_ref())?,
            admin: save(self.admin.as_ref())?,
            manager: files.put_any(self.manager.0.as_ref())?,
            waiting: files.put_any(self.waiting.as_ref())?,
        })
    }

    pub fn restore(
        saved: &SavedSockets,
        files: &mut Files,
        path: &Path,
        owner: Uid,
        marker: Option<MarkerFile>,
    ) -> io::Result<Self> {
        let mut restore = |saved: &Option<SavedListener>| {
            saved.as_ref().map(|saved| Listener::restore(saved, files, owner)).transpose()
        };
        Ok(Self {
            front_ends: restore(&saved.front_ends)?
                .map_or(FrontEnds::Connecting(path.into()), FrontEnds::Listening),
            stats: restore(&saved.stats)?,
            admin: restore(&saved.admin)?,
            manager: ServiceManager(
                files.take_any(saved.manager)?.map(|file| OwnedFd::from(file).into()),
            ),
            waiting: files.take_any(saved.waiting)?.map(|file| OwnedFd::from(file).into()),
            marker,
        })
    }

    /// Whether this process removes their files when it ends.
    pub fn set_owns_files(&mut self, owns_file: bool) {
        let listening = if let FrontEnds::Listening(listener) = &mut self.front_ends {
            Some(listener)
        } else {
            None
        };
        for listener in [listening, self.stats.as_mut(), self.admin.as_mut()].into_iter().flatten()
        {
            listener.owns_file = owns_file;
        }
        if let Some(marker) = &mut self.marker {
            marker.is_owned = owns_file;
        }
    }
}
