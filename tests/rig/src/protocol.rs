//! The front end's side of the vhost-user socket, down to single bytes.

use std::io::{self, IoSlice, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::TIMEOUT;
use crate::features::protocol::REPLY_ACK;

/// The requests, by their numbers in the specification.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Request {
    GetFeatures = 1,
    SetFeatures = 2,
    SetOwner = 3,
    SetMemTable = 5,
    SetLogBase = 6,
    SetLogFd = 7,
    SetVringNum = 8,
    SetVringAddr = 9,
    SetVringBase = 10,
    GetVringBase = 11,
    SetVringKick = 12,
    SetVringCall = 13,
    SetVringErr = 14,
    GetProtocolFeatures = 15,
    SetProtocolFeatures = 16,
    GetQueueNum = 17,
    SetVringEnable = 18,
    SendRarp = 19,
    NetSetMtu = 20,
    SetBackendReqFd = 21,
    IotlbMsg = 22,
    GetConfig = 24,
    SetConfig = 25,
    PostcopyAdvise = 28,
    PostcopyListen = 29,
    PostcopyEnd = 30,
    GetMaxMemSlots = 36,
    AddMemReg = 37,
    RemMemReg = 38,
}

const VERSION: u32 = 1;
const NEED_REPLY: u32 = 8;

/// A ring's index and a value, as one word of a message.
pub fn state(ring: usize, value: u32) -> u64 {
    ring as u64 | u64::from(value) << 32
}

/// A message's header.
pub fn header(code: u32, flags: u32, size: usize) -> Vec<u8> {
    [code, flags, size.try_into().unwrap()].map(u32::to_ne_bytes).concat()
}

fn message(request: Request, flags: u32, body: &[u64]) -> Vec<u8> {
    let mut bytes = header(request as u32, flags, size_of_val(body));
    bytes.extend(body.iter().flat_map(|word| word.to_ne_bytes()));
    bytes
}

/// A connection to a backend. Bodies are given as 64-bit words.
pub struct FrontEnd {
    /// The socket itself.
    pub socket: UnixStream,
    /// Whether it asks for each message to be acknowledged.
    pub acknowledged: bool,
    /// Held from a request to its reply, since an IOMMU sends from a thread of its own.
    turn: Arc<Mutex<()>>,
}

impl FrontEnd {
    /// Connects, and says nothing yet.
    pub fn connect(path: &Path) -> Self {
        Self::new(UnixStream::connect(path).unwrap())
    }

    /// Uses a connected socket.
    pub fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { socket, acknowledged: false, turn: Arc::default() }
    }

    /// The same connection, for another thread.
    pub(crate) fn share(&self) -> Self {
        Self { socket: self.socket.try_clone().unwrap(), turn: self.turn.clone(), ..*self }
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a message that asks to be acknowledged, and returns whether it was accepted. The
    /// connection may have been closed.
    pub fn try_set(&self, request: Request, body: &[u64]) -> bool {
        let (_turn, mut reply) = (self.turn(), [1; 20]);
        let sent = self.send_bytes(&message(request, VERSION | NEED_REPLY, body), &[]);
        sent.and_then(|()| (&self.socket).read_exact(&mut reply)).is_ok() && reply[12..] == [0; 8]
    }

    /// Accepts those protocol features of `mask` that are offered.
    pub fn negotiate(&mut self, mask: u64) {
        self.get(Request::GetFeatures, &[]);
        let features = self.get(Request::GetProtocolFeatures, &[]) & mask;
        self.set(Request::SetProtocolFeatures, &[features], &[]);
        self.acknowledged = features & REPLY_ACK != 0;
    }

    /// Sends any bytes, with descriptors.
    pub fn send_bytes(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = Vec::from_iter((!fds.is_empty()).then_some(ControlMessage::ScmRights(&fds)));
        sendmsg::<()>(
            self.socket.as_raw_fd(),
            &[IoSlice::new(bytes)],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(())
    }

    /// Sends a message, and waits for nothing.
    pub fn send(&self, request: Request, body: &[u64], fds: &[BorrowedFd<'_>]) {
        self.send_with(request, VERSION, body, fds);
    }

    fn send_with(&self, request: Request, flags: u32, body: &[u64], fds: &[BorrowedFd<'_>]) {
        self.send_bytes(&message(request, flags, body), fds).unwrap();
    }

    /// Reads the reply to `request`, and returns its first word.
    #[track_caller]
    pub fn reply(&self, request: Request) -> u64 {
        self.reply_body(request).first_chunk().map_or(0, |word| u64::from_ne_bytes(*word))
    }

    /// The same, and returns all of it.
    #[track_caller]
    pub fn reply_body(&self, request: Request) -> Vec<u8> {
        let mut header = [[0; 4]; 3];
        (&self.socket)
            .read_exact(header.as_flattened_mut())
            .unwrap_or_else(|error| panic!("{request:?}: {error}"));
        let [code, flags, size] = header.map(u32::from_ne_bytes);
        assert_eq!((code, flags), (request as u32, VERSION | 4));
        let mut body = vec![0; size as usize];
        (&self.socket).read_exact(&mut body).unwrap();
        body
    }

    fn send_config(&self, request: Request, offset: u32, bytes: &[u8]) {
        let body = [header(offset, bytes.len().try_into().unwrap(), 0), bytes.into()].concat();
        self.send_bytes(&[header(request as u32, VERSION, body.len()), body].concat(), &[])
            .unwrap();
    }

    /// Reads from the device's configuration.
    #[track_caller]
    pub fn config<const N: usize>(&self, offset: u32) -> [u8; N] {
        let _turn = self.turn();
        self.send_config(Request::GetConfig, offset, &[0; N]);
        self.reply_body(Request::GetConfig)[12..].try_into().unwrap()
    }

    /// Writes to it.
    pub fn set_config(&self, offset: u32, bytes: &[u8]) {
        self.send_config(Request::SetConfig, offset, bytes);
    }

    /// Sends a message that has a reply.
    #[track_caller]
    pub fn get(&self, request: Request, body: &[u64]) -> u64 {
        self.get_with(request, body, &[])
    }

    /// The same without a body. With `need_reply` it has that flag, as each of Alioth's has.
    #[track_caller]
    pub fn get_asking(&self, request: Request, need_reply: bool) -> u64 {
        let _turn = self.turn();
        self.send_with(request, VERSION | if need_reply { NEED_REPLY } else { 0 }, &[], &[]);
        self.reply(request)
    }

    /// The same with descriptors.
    #[track_caller]
    pub fn get_with(&self, request: Request, body: &[u64], fds: &[BorrowedFd<'_>]) -> u64 {
        let _turn = self.turn();
        self.send(request, body, fds);
        self.reply(request)
    }

    /// Sends a message without a reply, and waits until it has been acted on.
    #[track_caller]
    pub fn set(&self, request: Request, body: &[u64], fds: &[BorrowedFd<'_>]) {
        let _turn = self.turn();
        self.send_with(
            request,
            VERSION | if self.acknowledged { NEED_REPLY } else { 0 },
            body,
            fds,
        );
        if self.acknowledged {
            assert_eq!(self.reply(request), 0, "{request:?} was refused");
        }
    }

    /// Waits until all earlier messages have taken their full effect.
    pub fn sync(&self) {
        self.get(Request::GetFeatures, &[]);
    }

    /// Waits until the backend closes the connection.
    #[track_caller]
    pub fn expect_close(&self) {
        let _turn = self.turn();
        match io::copy(&mut &self.socket, &mut io::sink()) {
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                panic!("still open: {error}")
            }
            _ => {}
        }
    }
}
