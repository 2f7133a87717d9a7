//! One front end's connection: pause, apply a message, resume.
//!
//! The `vhost` crate decodes most messages. It refuses SET_VRING_ENABLE before SET_FEATURES, which
//! is when QEMU sends it, and the padded SET_MEM_TABLE of User-mode Linux. It lacks SEND_RARP,
//! NET_SET_MTU and SET_LOG_FD, and would block on the channel for the backend's requests.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use vhost::vhost_user::message::FrontendReq;
use vhost::vhost_user::{
    BackendReqHandler, Error as VhostError, VhostUserBackendReqHandlerMut,
    VhostUserProtocolFeatures,
};

use super::descriptors::{notifier, notify};
use super::error::{Fatal, ProtocolError};
use super::message::{Message, Peeked, Scope, VERSION};
use super::rings::Part;
use super::session::Session;
use super::{announce, memory};
use crate::admin::{self, Files};
use crate::ring::CommandRing;
use crate::stats::FrontEnd;
use crate::sys;
use crate::take_over::SavedConnection;
use crate::tap::LinkState;
use crate::worker::RingId;

/// How long a front end may leave a message unfinished, or its replies unread. One that works needs
/// microseconds, even on a busy host far less than this.
const TIMEOUT: Duration = Duration::from_secs(5);
/// QEMU changes a memory region by removing it and adding it again. Workers that ran in between
/// would find good buffers outside memory, so after a removal they wait this long for the rest.
const SETTLING: Duration = Duration::from_millis(40);
/// A front end changes its rings with a run of messages. After this much silence, it has left them
/// as it means to. Frames wait meanwhile, and the default `--stall-timeout` lets them for as long.
const SILENCE: Duration = Duration::from_secs(2);
/// Virtio 1.2, 5.1.4.1: the least MTU that a device may give.
const MIN_MTU: u16 = 68;

/// The state of a connection after `serve`.
#[derive(Debug)]
pub enum Progress {
    /// Call again when the socket is readable, or at [`Connection::review_at`].
    Served,
    /// Call again when the socket is readable, or else shortly.
    Settling,
    /// The front end is in the middle of something. Call again shortly.
    Waiting,
    Closed,
    /// The front end broke the protocol, in the way described.
    Broken(String),
}

/// What a connection needs of the TAP and its workers.
pub trait DeviceControl {
    fn pause(&mut self, scope: Scope) -> Result<(), Fatal>;
    /// Brings the TAP in line with `session`, and resumes the paused workers.
    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal>;
    fn announce(&mut self, frame: &[u8]);
    fn check_mtu(&mut self, mtu: u16);
    fn warn(&self, message: Arguments<'_>);
}

pub struct Connection {
    socket: UnixStream,
    decoder: BackendReqHandler<Mutex<Session>>,
    session: Arc<Mutex<Session>>,
    waiting_since: Option<Instant>,
    /// Until then, the workers stay paused unless another message comes.
    settling_until: Option<Instant>,
    /// When to look at the rings as the front end has left them, unless it changes them before.
    review_at: Option<Instant>,
    /// The control ring on which the driver has made its settings.
    control_ring: Option<RingId>,
}

impl Connection {
    pub fn new(socket: UnixStream, session: Session) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        // A byte out of band would count as unread, and yet never be read.
        setsockopt(&socket, sockopt::OobInline, &true)?;
        let session = Arc::new(Mutex::new(session));
        let decoder = BackendReqHandler::from_stream(socket.try_clone()?, session.clone());
        Ok(Self {
            socket,
            decoder,
            session,
            waiting_since: None,
            settling_until: None,
            review_at: None,
            control_ring: None,
        })
    }

    /// All workers must be paused. Half a message may be left, since that is still in the socket.
    pub fn save(&self, files: &mut Files) -> io::Result<SavedConnection> {
        Ok(SavedConnection {
            socket: files.put(&self.socket)?,
            session: self.session().save(files)?,
        })
    }

    /// The crate's decoder learns what was negotiated only from messages. So it gets those over a
    /// socket of ours, and then the front end's in its place.
    pub fn restore(
        saved: &SavedConnection,
        files: &mut Files,
        mut session: Session,
    ) -> io::Result<Self> {
        session.restore(&saved.session, files)?;
        let protocol = session.protocol.bits().to_ne_bytes();
        let (mut ours, decoders) = UnixStream::pair()?;
        let mut connection = Self::new(decoders, session)?;
        for (request, body) in
            [(FrontendReq::GET_FEATURES, &[][..]), (FrontendReq::SET_PROTOCOL_FEATURES, &protocol)]
        {
            let header =
                [request.into(), VERSION, body.len().try_into().map_err(io::Error::other)?];
            ours.write_all(&[header.map(u32::to_ne_bytes).as_flattened(), body].concat())?;
            connection.decoder.handle_request().map_err(io::Error::other)?;
        }
        connection.socket = OwnedFd::from(files.take(saved.socket)?).into();
        sys::redirect(&mut connection.decoder, &connection.socket)?;
        connection.review_at = Some(Instant::now() + SILENCE);
        Ok(connection)
    }

    /// Resumes the paused workers.
    pub fn resume(&self, device: &mut impl DeviceControl) -> Result<(), Fatal> {
        device.apply_session(&self.session())
    }

    /// When `serve` has work even if nothing comes.
    pub fn review_at(&self) -> Option<Instant> {
        self.review_at
    }

    /// The front end's process.
    pub fn pid(&self) -> Option<i32> {
        admin::peer(&self.socket).ok().map(|peer| peer.pid())
    }

    pub fn summary(&self) -> FrontEnd {
        self.session().summary()
    }

    pub fn update_link(&self, link: LinkState) {
        self.session().update_link(link);
    }

    /// What becomes readable when the driver may have a command.
    pub fn command_kick(&self) -> Option<Arc<File>> {
        let session = self.session();
        session.control_ring().filter(|_| self.settling_until.is_none())?.0.kick().cloned()
    }

    /// Carries out the driver's next command, if it has one. The answer follows the effect.
    pub fn serve_command(&mut self, device: &mut impl DeviceControl) -> Result<(), Fatal> {
        let Some(kick) = self.command_kick() else { return Ok(()) };
        let _ = (&*kick).read(&mut [0; 8]);
        let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((_, config)) = session.control_ring() else { return Ok(()) };
        let (memory, log) = (session.memory.memory(), config.log.as_ref());
        let log = log.map(|(log, address)| (&**log, *address));
        let ring = CommandRing { vring: &config.vring, memory: &memory, log };

        // A ring that is started again with answers in it has only been suspended.
        let new_driver = self.control_ring.replace(config.id) != Some(config.id) && ring.is_new();
        let before = session.driver_settings.filter(|_| !new_driver).unwrap_or_default();
        let command = ring.next();
        let bytes = command.iter().flatten().next().map(|command| &command.bytes);
        let after =
            bytes.and_then(|bytes| before.after(bytes, session.accepted(), session.pairs()));
        let settings = after.or(Some(before));
        if std::mem::replace(&mut session.driver_settings, settings) != settings {
            device.pause(Scope::AllPairs)?;
            device.apply_session(&session)?;
        }
        let answer = |command| ring.answer(&command, after.is_some());
        match command.and_then(|command| command.map(answer).transpose()) {
            // One kick may stand for several commands.
            Ok(Some(())) => notify(&kick),
            Ok(None) => {}
            Err(error) => {
                device.warn(format_args!("control ring stopped until it is reset: {error}"))
            }
        }
        Ok(())
    }

    /// Handles the next message, if it is all there. Never waits for the front end.
    pub fn serve(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        let message = match Message::peek(&self.socket) {
            Ok(Peeked::Nothing) if self.settling_until.is_none() => return self.review(device),
            Ok(Peeked::Nothing) => return self.settle(device),
            Ok(Peeked::Closed) => return Ok(Progress::Closed),
            Ok(Peeked::Partial) => return Ok(self.wait("it stopped in the middle of a message")),
            Ok(Peeked::Whole(message)) => message,
            Err(error) => return Ok(Progress::Broken(error.to_string())),
        };
        if self.readiness().is_empty() {
            return Ok(self.wait("it does not read its replies"));
        }
        self.waiting_since = None;
        log::debug!("front end: {:?}", message.request);

        let (scope, mtu) = (message.scope(&self.socket), self.session().format().mtu);
        device.pause(scope)?;
        if scope != Scope::NoPair {
            self.review_at = Some(Instant::now() + SILENCE);
        }
        match self.apply(message, device) {
            Ok(()) => {
                // GET_CONFIG pauses no worker, and yet may have given the driver its MTU.
                if self.session().format().mtu != mtu {
                    device.pause(Scope::AllPairs)?;
                }
                let removal = message.request == FrontendReq::REM_MEM_REG;
                self.settling_until = removal.then(|| Instant::now() + SETTLING);
                self.settle(device)
            }
            Err(VhostError::Disconnected | VhostError::SocketBroken(_)) => Ok(Progress::Closed),
            Err(error) => {
                Ok(Progress::Broken(format!("{:?}: {}", message.request, describe(error))))
            }
        }
    }

    /// Once the front end is silent, ends a pause that holds for only some rings, and says which
    /// rings cannot start.
    fn review(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        if self.review_at.take_if(|at| *at <= Instant::now()).is_none() {
            return Ok(Progress::Served);
        }
        let mut session = self.session();
        let (rings, common) = session.rings_mut();
        for (ring, parts) in rings.take_incomplete(common) {
            let parts = Vec::from_iter(parts.iter().map(Part::to_string)).join(", ");
            device.warn(format_args!("ring {ring} is enabled and cannot start; it lacks {parts}"));
        }
        if rings.is_partly_suspended() {
            rings.disable_suspended_receivers();
            device.pause(Scope::AllPairs)?;
            device.apply_session(&session)?;
        }
        Ok(Progress::Served)
    }

    fn settle(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        self.settling_until = self.settling_until.filter(|end| Instant::now() < *end);
        match self.settling_until {
            Some(_) => Ok(Progress::Settling),
            None => device.apply_session(&self.session()).map(|()| Progress::Served),
        }
    }

    fn apply(
        &mut self,
        message: Message,
        device: &mut impl DeviceControl,
    ) -> Result<(), VhostError> {
        let number = || {
            message.read(&self.socket).map(u64::from_ne_bytes).map_err(VhostError::ReqHandlerError)
        };
        let result = match message.request {
            FrontendReq::SET_VRING_ENABLE => {
                let body = number()?;
                let index = u32::try_from(body & 0xffff_ffff).expect("32 bits");
                match body >> 32 {
                    value @ (0 | 1) => self.session().set_vring_enable(index, value == 1),
                    value => Err(ProtocolError::Value(value).into()),
                }
            }
            FrontendReq::SEND_RARP => {
                let [mac @ .., _, _] = number()?.to_ne_bytes();
                device.announce(&announce::rarp(mac));
                Ok(())
            }
            FrontendReq::NET_SET_MTU => {
                let value = number()?;
                let mtu = u16::try_from(value).ok().filter(|mtu| *mtu >= MIN_MTU);
                self.session().mtu = mtu;
                mtu.map(|mtu| device.check_mtu(mtu)).ok_or(ProtocolError::Value(value).into())
            }
            FrontendReq::SET_MEM_TABLE => {
                let (body, files) =
                    message.take(&self.socket).map_err(VhostError::ReqHandlerError)?;
                match memory::parse_table(&body, files.len()) {
                    Some(regions) => self.session().set_mem_table(&regions, files, None).map(drop),
                    None => Err(ProtocolError::Malformed.into()),
                }
            }
            FrontendReq::SET_BACKEND_REQ_FD => {
                let (_, files) = message.take(&self.socket).map_err(VhostError::ReqHandlerError)?;
                let channel = <[File; 1]>::try_from(files).map_err(|_| ProtocolError::Malformed);
                let channel = channel.and_then(|[file]| notifier(file)).map_err(Into::into);
                channel.map(|channel| self.session().config.channel = Some(channel))
            }
            // It offers a way to say that the log has changed, which no front end relies on.
            FrontendReq::SET_LOG_FD => {
                message.read::<0>(&self.socket).map(drop).map_err(VhostError::ReqHandlerError)
            }
            _ => return self.decoder.handle_request(),
        };
        if self.session().protocol.contains(VhostUserProtocolFeatures::REPLY_ACK) {
            message.acknowledge(&self.socket, result.is_ok()).map_err(VhostError::SocketBroken)?;
        }
        result
    }

    fn wait(&mut self, complaint: &str) -> Progress {
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        if self.readiness().contains(PollFlags::POLLHUP) || since.elapsed() >= TIMEOUT {
            Progress::Broken(complaint.into())
        } else {
            Progress::Waiting
        }
    }

    /// Empty if a reply would block.
    fn readiness(&self) -> PollFlags {
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
        let polled = poll(&mut socket, PollTimeout::ZERO).ok();
        polled.and(socket[0].revents()).unwrap_or(PollFlags::empty())
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn describe(error: VhostError) -> String {
    match error {
        VhostError::ReqHandlerError(cause) => cause.to_string(),
        VhostError::InvalidMessage
        | VhostError::InvalidParam
        | VhostError::IncorrectFds
        | VhostError::SocketRetry(_) => ProtocolError::Malformed.to_string(),
        other => other.to_string(),
    }
}
