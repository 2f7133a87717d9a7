//! A look at the next message ("Message Specification") before the `vhost` crate reads it.
//!
//! The crate blocks until a message is complete, and says nothing of what it has handled. Peeking
//! keeps a silent front end from holding up the control thread, and tells which workers to pause.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use vhost::vhost_user::message::{FrontendReq, MAX_MSG_SIZE, VhostUserHeaderFlag};

use super::rings::FIRST_PAIR;
use crate::sys::{self, Received};

const HEADER: usize = 12;
const CONFIRMATION: usize = size_of::<u64>();
pub const VERSION: u32 = 1;
const DESCRIPTORS_CUT: &str =
    "a message has more than 32 descriptors, or the limit on open files (ulimit -n) is too low";

/// What the socket holds.
pub enum Peeked {
    Nothing,
    Closed,
    Partial,
    Whole(Message),
}

/// Whose workers must pause while a message is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    NoPair,
    Pair(usize),
    AllPairs,
}

/// What a request can change.
enum Affects {
    Nothing,
    /// The ring whose index is in these bits of the body's first word.
    Ring {
        index_mask: u32,
    },
    Everything,
}

impl Affects {
    /// `None` for a request that is not supported. The crate never sees those, since it would act
    /// on some of them before it asks.
    fn of(request: FrontendReq) -> Option<Self> {
        use FrontendReq::*;
        Some(match request {
            GET_FEATURES
            | GET_PROTOCOL_FEATURES
            | SET_PROTOCOL_FEATURES
            | GET_QUEUE_NUM
            | GET_MAX_MEM_SLOTS
            | SET_OWNER
            | SET_LOG_FD
            | SET_BACKEND_REQ_FD
            | GET_CONFIG
            | SET_CONFIG
            | IOTLB_MSG
            | POSTCOPY_ADVISE
            | SEND_RARP => Self::Nothing,
            SET_VRING_NUM | SET_VRING_ADDR | SET_VRING_BASE | GET_VRING_BASE | SET_VRING_ENABLE => {
                Self::Ring { index_mask: u32::MAX }
            }
            SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR => Self::Ring { index_mask: 0xff },
            SET_FEATURES | RESET_OWNER | SET_MEM_TABLE | ADD_MEM_REG | REM_MEM_REG
            | SET_LOG_BASE | NET_SET_MTU | POSTCOPY_LISTEN | POSTCOPY_END => Self::Everything,
            _ => return None,
        })
    }
}

/// A message that is still in the socket.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub request: FrontendReq,
    flags: u32,
    size: usize,
}

fn invalid(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text)
}

impl Message {
    pub fn peek(socket: &UnixStream) -> io::Result<Peeked> {
        let mut header = [[0; 4]; 3];
        match sys::peek(socket, header.as_flattened_mut()) {
            // The crate would lose the header, and wait for another.
            Ok(Received { files: None, .. }) => return Err(invalid(DESCRIPTORS_CUT.into())),
            Ok(Received { len: 0, .. }) => return Ok(Peeked::Closed),
            Ok(Received { len: HEADER, .. }) => {}
            Ok(_) => return Ok(Peeked::Partial),
            Err(error) => {
                return match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(Peeked::Nothing),
                    ErrorKind::ConnectionReset => Ok(Peeked::Closed),
                    _ => Err(error),
                };
            }
        }
        let [code, flags, size] = header.map(u32::from_ne_bytes);
        let size = size as usize;
        let request = match FrontendReq::try_from(code) {
            // QEMU confirms under no request at all that its regions have not changed.
            _ if (code, size) == (0, CONFIRMATION) => FrontendReq::SET_MEM_TABLE,
            request => request.map_err(|_| invalid(format!("unknown request {code}")))?,
        };
        if flags & !VhostUserHeaderFlag::NEED_REPLY.bits() != VERSION {
            return Err(invalid(format!(
                "{request:?} has the flags {flags:#x}, not those of a version 1 request"
            )));
        }
        if Affects::of(request).is_none() {
            return Err(invalid(format!("{request:?} is not supported")));
        }
        if size > MAX_MSG_SIZE {
            return Err(invalid(format!(
                "{request:?} has {size} bytes, and the most is {MAX_MSG_SIZE}"
            )));
        }
        let whole = sys::unread_bytes(socket)? >= (HEADER + size) as u64;
        Ok(if whole { Peeked::Whole(Self { request, flags, size }) } else { Peeked::Partial })
    }

    pub fn scope(&self, socket: &UnixStream) -> Scope {
        let mut start = [[0; 4]; 4];
        match (Affects::of(self.request), sys::peek(socket, start.as_flattened_mut())) {
            (Some(Affects::Nothing), _) => Scope::NoPair,
            (Some(Affects::Ring { index_mask }), Ok(Received { len: 16, .. })) => {
                match (self.request, (u32::from_ne_bytes(start[3]) & index_mask) as usize) {
                    // It may suspend the rings of other pairs.
                    (FrontendReq::SET_VRING_ENABLE, ring) if FIRST_PAIR.contains(&ring) => {
                        Scope::AllPairs
                    }
                    (_, ring) => Scope::Pair(ring / 2),
                }
            }
            _ => Scope::AllPairs,
        }
    }

    /// In a post-copy migration, whether it says that the front end has noted the backend's mappings.
    pub fn is_confirmation(&self) -> bool {
        use FrontendReq::{ADD_MEM_REG, REM_MEM_REG, SET_MEM_TABLE};
        self.size == CONFIRMATION
            && matches!(self.request, SET_MEM_TABLE | ADD_MEM_REG | REM_MEM_REG)
    }

    /// Reads the message, and returns its body and its descriptors.
    pub fn take(&self, mut socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<File>)> {
        let mut bytes = vec![0; HEADER + self.size];
        let Received { len, files } = sys::try_receive(socket, &mut bytes)?;
        socket.read_exact(&mut bytes[len..])?;
        Ok((bytes.split_off(HEADER), files.ok_or_else(|| invalid(DESCRIPTORS_CUT.into()))?))
    }

    /// Reads a message whose body is `N` bytes. Any descriptors that came with it are closed.
    pub fn read<const N: usize>(&self, socket: &UnixStream) -> io::Result<[u8; N]> {
        let (body, _) = self.take(socket)?;
        body.try_into().map_err(|_| invalid(format!("it has {} bytes, not {N}", self.size)))
    }

    pub fn needs_reply(&self) -> bool {
        self.flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0
    }

    /// Answers the message, if it asks for that.
    pub fn acknowledge(
        &self,
        socket: &UnixStream,
        success: bool,
        files: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        if !self.needs_reply() {
            return Ok(());
        }
        send(socket, &reply(self.request, &u64::from(!success).to_ne_bytes()), files)
    }
}

pub fn reply(request: FrontendReq, body: &[u8]) -> Vec<u8> {
    let flags = VERSION | VhostUserHeaderFlag::REPLY.bits();
    let header = [request.into(), flags, body.len().try_into().expect("no longer than a request")];
    [header.map(u32::to_ne_bytes).as_flattened(), body].concat()
}

/// Fails rather than waits for a front end that does not read. Under 32 KiB are never cut.
pub fn send(socket: &UnixStream, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let (parts, files) =
        ([IoSlice::new(bytes)], Vec::from_iter(files.iter().map(AsRawFd::as_raw_fd)));
    let rights = (!files.is_empty()).then_some(ControlMessage::ScmRights(&files));
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    Ok(sendmsg::<()>(socket.as_raw_fd(), &parts, rights.as_slice(), flags, None).map(drop)?)
}
