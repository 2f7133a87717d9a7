//! One front end's connection: pause, apply a message, resume.
//!
//! The `vhost` crate decodes most messages, for `handler`, and `requests` has the others.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use vhost::vhost_user::message::FrontendReq;
use vhost::vhost_user::{BackendReqHandler, Error as VhostError};
use vhost_user_backend::VringT;

use super::descriptors::notify;
use super::device_control::DeviceControl;
use super::error::{Fatal, ProtocolError};
use super::message::{Message, Peeked, Scope, VERSION};
use super::requests::{self, Failure, Handled, Request};
use super::rings::Part;
use super::session::Session;
use crate::admin::{self, Files};
use crate::logging::LogLimiter;
use crate::ring::{Access, CommandRing, Ring};
use crate::stats::{FrontEnd, Mistake, QueueStats};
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
/// A run of removals pauses them for no longer than this, since their senders wait meanwhile.
const LONGEST_SETTLING: Duration = Duration::from_millis(200);
/// A front end changes its rings with a run of messages. After this much silence, it has left them
/// as it means to. Frames wait meanwhile, and the default `--stall-timeout` lets them for as long.
const SILENCE: Duration = Duration::from_secs(2);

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
    /// The same, by a mistake in the VM's or the backend's options.
    Refused(String, Mistake),
}

pub struct Connection {
    socket: UnixStream,
    decoder: BackendReqHandler<Mutex<Session>>,
    session: Arc<Mutex<Session>>,
    waiting_since: Option<Instant>,
    /// The workers stay paused for this time, unless another message comes.
    settling: Option<Range<Instant>>,
    /// When to look at the rings as the front end has left them, unless it changes them before.
    review_at: Option<Instant>,
    /// When to look at the rings' misses again.
    misses_due: Option<Instant>,
    /// The control ring on which the driver has made its settings.
    control_ring: Option<RingId>,
    /// The front end has fallen silent without sharing the guest's memory.
    lacks_shared_memory: bool,
}

impl Connection {
    pub fn new(socket: UnixStream, mut session: Session) -> io::Result<Self> {
        session.postcopy.front_end = admin::peer(&socket)?.pid();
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
            settling: None,
            review_at: None,
            misses_due: None,
            control_ring: None,
            lacks_shared_memory: false,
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
        sys::replace_socket(&mut connection.decoder, &connection.socket)?;
        connection.session().postcopy.front_end = admin::peer(&connection.socket)?.pid();
        connection.review_at = Some(Instant::now() + SILENCE);
        Ok(connection)
    }

    /// Resumes the paused workers.
    pub fn resume(&self, device: &mut impl DeviceControl) -> Result<(), Fatal> {
        device.apply_session(&self.session())
    }

    /// When it has work even if nothing comes.
    pub fn review_at(&self) -> Option<Instant> {
        [self.review_at, self.misses_due, self.session().postcopy.next_count()]
            .into_iter()
            .flatten()
            .min()
    }

    /// The front end's process.
    pub fn pid(&self) -> Option<i32> {
        admin::peer(&self.socket).ok().map(|peer| peer.pid())
    }

    pub fn summary(&self) -> FrontEnd {
        FrontEnd { pid: self.pid().filter(|pid| *pid > 0), ..self.session().summary() }
    }

    /// Follows [`Progress::Closed`].
    pub fn note_hang_up(&self) {
        let session = self.session();
        session.postcopy.forget_front_end(&session.memory);
    }

    /// False once the front end has hung up, even if messages are left.
    pub fn is_open(&self) -> bool {
        !self.readiness().contains(PollFlags::POLLHUP)
    }

    pub fn lacks_shared_memory(&self) -> bool {
        self.lacks_shared_memory && self.session().lacks_shared_memory()
    }

    /// The regions of a QEMU that has more of them than a new connection would allow it.
    pub fn excess_regions(&self) -> Option<usize> {
        let session = self.session();
        let regions = session.memory.len();
        (session.is_qemu() && regions > session.card.qemu_regions.into()).then_some(regions)
    }

    pub fn update_link(&self, link: LinkState) {
        self.session().update_link(link);
    }

    /// What becomes readable when the driver may have a command.
    pub fn command_kick(&self) -> Option<Arc<File>> {
        if self.settling.is_some() {
            return None;
        }
        self.session().control_ring()?.0.kick().cloned()
    }

    /// Does what the rings want of the control thread. It follows each `serve`.
    pub fn serve_rings(&mut self, device: &mut impl DeviceControl) -> Result<(), Fatal> {
        self.serve_command(device)?;
        let is_silent = || sys::unread_bytes(&self.socket).is_ok_and(|bytes| bytes == 0);
        let due = self.session().serve_misses(device.stats(), is_silent);
        self.misses_due = due;
        Ok(())
    }

    /// Carries out the driver's next command, if it has one. The answer follows the effect.
    fn serve_command(&mut self, device: &mut impl DeviceControl) -> Result<(), Fatal> {
        let Some(kick) = self.command_kick() else { return Ok(()) };
        let _ = (&*kick).read(&mut [0; 8]);
        let mut session = lock(&self.session);
        let look = |id, ring: &mut CommandRing<'_>| (id, ring.is_new(), ring.command());
        let Some((id, is_new, command)) = with_control_ring(&session, device.warnings(), look)
        else {
            return Ok(());
        };

        // A ring that is started again with answers in it has only been suspended.
        let new_driver = self.control_ring.replace(id) != Some(id) && is_new;
        let before = session.driver_settings.filter(|_| !new_driver).unwrap_or_default();
        let after = command
            .as_ref()
            .and_then(|bytes| before.after(bytes, session.accepted(), session.pairs()));
        let settings = after.or(Some(before));
        if std::mem::replace(&mut session.driver_settings, settings) != settings {
            device.pause(Scope::AllPairs)?;
            device.apply_session(&session)?;
        }
        if command.is_some() {
            with_control_ring(&session, device.warnings(), |_, ring| ring.answer(after.is_some()));
            // One kick may stand for several commands.
            notify(&kick);
        }
        Ok(())
    }

    /// Handles the next message, if it is all there. Never waits for the front end.
    pub fn serve(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        let message = match Message::peek(&self.socket) {
            Ok(Peeked::Nothing) if self.settling.is_none() => return self.review(device),
            Ok(Peeked::Nothing) => return self.settle(device),
            Ok(Peeked::Closed) => return Ok(Progress::Closed),
            Ok(Peeked::Partial) => {
                return self.wait("it stopped in the middle of a message", device);
            }
            Ok(Peeked::Whole(message)) => message,
            Err(error) => return Ok(Progress::Broken(error.to_string())),
        };
        if self.readiness().is_empty() {
            return self.wait("it does not read its replies", device);
        }
        self.waiting_since = None;
        self.session().note_message(&message);
        log::debug!("front end: {:?}", message.request);

        let was_resumed = self.session().postcopy.is_resumed();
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
                if self.session().postcopy.is_resumed() && !was_resumed {
                    device.warnings().warn(format_args!(
                        "this guest's post-copy migration began under an earlier backend, so \
                         frames wait until it brings their pages by itself; if they still wait \
                         once it is complete, delete the file *.postcopy and restart the backend"
                    ));
                }
                let earlier = self.settling.take();
                if message.request == FrontendReq::REM_MEM_REG {
                    let now = Instant::now();
                    let start = earlier.map_or(now, |earlier| earlier.start);
                    self.settling = Some(start..(now + SETTLING).min(start + LONGEST_SETTLING));
                }
                self.settle(device)
            }
            Err(Failure::Backend(fatal)) => Err(fatal),
            Err(Failure::Connection(VhostError::Disconnected | VhostError::SocketBroken(_))) => {
                Ok(Progress::Closed)
            }
            Err(Failure::Connection(error)) => {
                let mistake = mistake_behind(&error);
                let cause = format!("{:?}: {}", message.request, describe(error));
                Ok(match mistake {
                    Some(mistake) => Progress::Refused(cause, mistake),
                    None => Progress::Broken(cause),
                })
            }
        }
    }

    /// Ends a post-copy migration of which no END comes. Once the front end is silent, ends a pause
    /// that holds for only some rings, and says which rings cannot start.
    fn review(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        let (now, mut session) = (Instant::now(), lock(&self.session));
        if session.postcopy.has_all_pages(now) {
            device.pause(Scope::AllPairs)?;
            if let Err(error) = session.postcopy.end() {
                return Ok(Progress::Broken(error.to_string()));
            }
            device.apply_session(&session)?;
        }
        if self.review_at.take_if(|at| *at <= now).is_none() {
            return Ok(Progress::Served);
        }
        self.lacks_shared_memory = session.lacks_shared_memory();
        if self.lacks_shared_memory && session.memory.len() == 0 {
            device.warnings().warn(format_args!("{}", Mistake::MemoryNotShared));
            return Ok(Progress::Served);
        }
        let (rings, common) = session.rings_mut();
        for (ring, parts) in rings.take_incomplete(common) {
            let parts = Vec::from_iter(parts.iter().map(Part::to_string)).join(", ");
            device
                .warnings()
                .warn(format_args!("ring {ring} is enabled and cannot start; it lacks {parts}"));
        }
        if rings.is_partly_suspended() {
            rings.disable_suspended_receivers();
            device.pause(Scope::AllPairs)?;
            device.apply_session(&session)?;
        }
        Ok(Progress::Served)
    }

    fn settle(&mut self, device: &mut impl DeviceControl) -> Result<Progress, Fatal> {
        self.settling.take_if(|settling| settling.end <= Instant::now());
        match self.settling {
            Some(_) => Ok(Progress::Settling),
            None => device.apply_session(&self.session()).map(|()| Progress::Served),
        }
    }

    fn apply(&mut self, message: Message, device: &mut impl DeviceControl) -> Result<(), Failure> {
        let socket = &self.socket;
        if (Request { message, socket, session: &mut self.session(), device }).serve()?
            == Handled::No
        {
            self.decoder.handle_request()?;
            requests::send_early_replies(message.request, socket, &mut self.session())?;
        }
        Ok(())
    }

    fn wait(
        &mut self,
        complaint: &str,
        device: &mut impl DeviceControl,
    ) -> Result<Progress, Fatal> {
        if self.settling.is_some() {
            self.settle(device)?;
        }
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        if self.readiness().contains(PollFlags::POLLHUP) || since.elapsed() >= TIMEOUT {
            Ok(Progress::Broken(complaint.into()))
        } else {
            Ok(Progress::Waiting)
        }
    }

    /// Empty if a reply would block.
    fn readiness(&self) -> PollFlags {
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
        let polled = poll(&mut socket, PollTimeout::ZERO).ok();
        polled.and(socket[0].revents()).unwrap_or(PollFlags::empty())
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        lock(&self.session)
    }
}

fn lock(session: &Mutex<Session>) -> MutexGuard<'_, Session> {
    session.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Opens the control ring for one `step`, if it runs here and can be reached.
fn with_control_ring<T>(
    session: &Session,
    warnings: &LogLimiter,
    step: impl FnOnce(RingId, &mut CommandRing<'_>) -> T,
) -> Option<T> {
    let (_, config) = session.control_ring()?;
    let (memory, uncounted, mut state) =
        (session.device_memory(), QueueStats::default(), config.vring.get_mut());
    let context = config.context(&memory, Access::Both, &uncounted, warnings);
    let ring = Ring::open(&mut state, context).ok()?;
    Some(step(config.id, &mut CommandRing(ring)))
}

fn mistake_behind(error: &VhostError) -> Option<Mistake> {
    let VhostError::ReqHandlerError(cause) = error else { return None };
    match cause.get_ref()?.downcast_ref()? {
        ProtocolError::NoSuchRing { .. } => Some(Mistake::TooManyPairs),
        _ => None,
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
