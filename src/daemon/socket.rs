//! The Unix sockets: listening on a path, connecting to one, or inheriting one.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, getsockopt, sockopt};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Gid;

use super::{Endpoint, Error};
use crate::inherited::Inherited;

/// A listening socket. If it made its file, it removes it again.
pub struct Listener {
    socket: UnixListener,
    /// The path, and the inode that shows whether the file is still ours.
    file: Option<(PathBuf, u64)>,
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
            match UnixDatagram::unbound().and_then(|probe| probe.connect(path)) {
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
        let socket = UnixListener::bind(path);
        umask(mask);
        let socket = socket.map_err(failed)?;
        let listener =
            Self { socket, file: Some((path.into(), fs::metadata(path).map_err(failed)?.ino())) };
        listener.socket.set_nonblocking(true).map_err(failed)?;
        if let Some(group) = group {
            lchown(path, None, Some(group.as_raw()))
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o660)))
                .map_err(|source| Error::SocketGroup { path: path.into(), source })?;
        }
        Ok(listener)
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
    Dialling(PathBuf),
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
            Endpoint::Listen(path) => Listener::bind(path, group).map(Self::Listening),
            Endpoint::Connect(path) => Ok(Self::Dialling(path.clone())),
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
            return Ok(Self::Listening(Listener { socket, file: None }));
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
            Self::Dialling(path) => Some(path.clone()),
            Self::Once(_) => None,
        }
    }

    /// The next front end, if one is there. Never waits.
    pub fn next(&mut self) -> io::Result<Option<UnixStream>> {
        match self {
            Self::Listening(listener) => listener.accept(),
            Self::Dialling(path) => dial(path),
            Self::Once(stream) => Ok(stream.take()),
        }
    }
}

fn dial(path: &Path) -> io::Result<Option<UnixStream>> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    match socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?) {
        Ok(()) => Ok(Some(stream.into())),
        Err(Errno::ENOENT | Errno::ECONNREFUSED | Errno::EAGAIN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
