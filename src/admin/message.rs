//! A message with descriptors: the framing of all that is said on the `.admin` socket.
//!
//! On the socket come the value's length and the number of descriptors, as 32 bits each in
//! little-endian order; the value in CBOR; and then one byte for each descriptor, which carries it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::sys::{self, Received};

/// How many descriptors go in one `sendmsg`: the most that `sys::receive` takes.
const CHUNK: usize = 32;

/// Stands for a descriptor in a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FileRef(usize);

#[derive(Default)]
pub struct Files(Vec<Option<File>>);

impl Files {
    /// Adds a copy of `file`.
    pub fn put(&mut self, file: impl AsFd) -> io::Result<FileRef> {
        let reference = self.next_ref();
        self.0.push(Some(file.as_fd().try_clone_to_owned()?.into()));
        Ok(reference)
    }

    /// What the next `put` will return.
    pub fn next_ref(&self) -> FileRef {
        FileRef(self.0.len())
    }

    pub fn put_any(&mut self, file: Option<impl AsFd>) -> io::Result<Option<FileRef>> {
        file.map(|file| self.put(file)).transpose()
    }

    pub fn take(&mut self, FileRef(index): FileRef) -> io::Result<File> {
        self.0
            .get_mut(index)
            .and_then(Option::take)
            .ok_or_else(|| io::Error::other("a descriptor is missing"))
    }

    pub fn take_any(&mut self, file: Option<FileRef>) -> io::Result<Option<File>> {
        file.map(|file| self.take(file)).transpose()
    }
}

pub fn send(socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    send_with(socket, value, &Files::default())
}

pub fn send_with(mut socket: &UnixStream, value: &impl Serialize, files: &Files) -> io::Result<()> {
    let descriptors = Vec::from_iter(files.0.iter().flatten().map(AsRawFd::as_raw_fd));
    let mut bytes = vec![0; 8];
    ciborium::into_writer(value, &mut bytes).map_err(io::Error::other)?;
    for (at, number) in [(0, bytes.len() - 8), (4, descriptors.len())] {
        bytes[at..at + 4]
            .copy_from_slice(&u32::try_from(number).map_err(io::Error::other)?.to_le_bytes());
    }
    socket.write_all(&bytes)?;
    for chunk in descriptors.chunks(CHUNK) {
        socket.send_with_fds(&[&[0; CHUNK][..chunk.len()]], chunk)?;
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    Ok(receive_with(socket)?.0)
}

pub fn receive_with<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Files)> {
    let (mut header, mut bytes, mut all) = ([[0; 4]; 2], Vec::new(), Files::default());
    socket.read_exact(header.as_flattened_mut())?;
    let [len, count] = header.map(u32::from_le_bytes);
    socket.take(len.into()).read_to_end(&mut bytes)?;
    while let missing @ 1.. = (count as usize).saturating_sub(all.0.len()) {
        match sys::receive(socket, &mut [0; CHUNK][..missing.min(CHUNK)])? {
            Received { len, files: Some(files) } if len > 0 && len == files.len() => {
                all.0.extend(files.into_iter().map(Some));
            }
            _ => return Err(io::Error::other("descriptors are missing; is ulimit -n too low?")),
        }
    }
    Ok((ciborium::from_reader(&bytes[..]).map_err(io::Error::other)?, all))
}
