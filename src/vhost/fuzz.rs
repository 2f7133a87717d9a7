//! The fuzz targets for a connection's messages, and for its part of the take-over state.

use std::fs::File;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use arbitrary::Unstructured;
use nix::sys::eventfd::EventFd;
use nix::sys::memfd::{MFdFlags, memfd_create};
use vhost::vhost_user::message::FrontendReq::{self, *};
use vhost_user_backend::VringT;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::error::Fatal;
use super::features::{Features, PROTOCOL};
use super::message::Scope;
use super::session::Session;
use super::{Card, Connection, DeviceControl, OffloadSet, PostcopySupport, Progress};
use crate::admin::Files;
use crate::fuzzing::{Number, next};
use crate::logging::LogLimiter;
use crate::packet::Offloads;
use crate::ring::{Access, Ring};
use crate::stats::{ControlStats, QueueStats};
use crate::take_over::SavedConnection;
use crate::tap::LinkState;

const MEMORY: u64 = 1 << 16;

/// Stands in for the TAP and the workers.
struct NoDevice {
    warnings: LogLimiter,
    stats: ControlStats,
}

impl DeviceControl for NoDevice {
    fn pause(&mut self, _: Scope) -> Result<(), Fatal> {
        Ok(())
    }

    /// Looks at each ring as a worker would, so that there are misses.
    fn apply_session(&mut self, session: &Session) -> Result<(), Fatal> {
        for config in (0..session.pairs()).map(|pair| session.pair_config(pair)) {
            for ring in config.rx.iter().chain(&config.tx) {
                let (stats, mut state) = (QueueStats::default(), ring.vring.get_mut());
                let context = ring.context(&config.memory, Access::Read, &stats, &self.warnings);
                let _ = Ring::open(&mut state, context).map(|mut ring| ring.pop(2));
            }
        }
        Ok(())
    }

    fn announce(&mut self, frame: &[u8]) {
        assert_eq!(frame.len(), 60);
    }

    fn check_mtu(&mut self, _: u16) {}

    fn warnings(&self) -> &LogLimiter {
        &self.warnings
    }

    fn stats(&mut self) -> &mut ControlStats {
        &mut self.stats
    }
}

fn new_session(pairs: u16) -> Session {
    static POSTCOPY: LazyLock<PostcopySupport> =
        LazyLock::new(|| PostcopySupport::new(true, None).unwrap());
    let card =
        Card { pairs, offloads: OffloadSet::both(Offloads::all()), mac: None, qemu_regions: 512 };
    Session::new(&card, LinkState { up: true, mtu: 1500 }, POSTCOPY.clone())
}

/// The front end's side.
struct FrontEnd {
    socket: UnixStream,
    memory: File,
    event: EventFd,
    device: NoDevice,
    pairs: u16,
    sent: usize,
}

impl FrontEnd {
    /// Also returns the backend's end of the socket.
    fn new() -> (Self, UnixStream) {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let memory = File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap());
        memory.set_len(MEMORY).unwrap();
        let device =
            NoDevice { warnings: LogLimiter::new(String::new()), stats: ControlStats::default() };
        (Self { socket, memory, event: EventFd::new().unwrap(), device, pairs: 2, sent: 0 }, theirs)
    }

    fn file(&self, is_memory: bool) -> BorrowedFd<'_> {
        if is_memory { self.memory.as_fd() } else { self.event.as_fd() }
    }

    /// Returns `None` once the connection has ended.
    fn send(
        &mut self,
        connection: &mut Connection,
        bytes: &[u8],
        files: (usize, bool),
    ) -> Option<()> {
        let files = vec![self.file(files.1).as_raw_fd(); files.0];
        self.sent += self.socket.send_with_fds(&[bytes], &files).ok()?;
        let progress = connection.serve(&mut self.device).unwrap();
        (!matches!(progress, Progress::Broken(_) | Progress::Closed)).then_some(())?;
        connection.serve_rings(&mut self.device).unwrap();
        while let Ok(1..) = self.socket.read(&mut [0; 1024]) {}
        Some(())
    }

    fn send_valid(
        &mut self,
        connection: &mut Connection,
        kind: u8,
        ring: u8,
        input: &mut Unstructured<'_>,
    ) -> Option<()> {
        valid_messages(kind, ring, input).into_iter().try_for_each(|(request, words)| {
            let has_memory = matches!(request, SET_MEM_TABLE | ADD_MEM_REG | SET_LOG_BASE);
            let has_event = matches!(request, SET_VRING_KICK | SET_VRING_CALL | SET_BACKEND_REQ_FD);
            let files = ((has_memory || has_event).into(), has_memory);
            self.send(connection, &message(request.into(), kind, &words), files)
        })
    }

    /// Offers one on the control ring, as `valid_messages` sets that up.
    fn give_command(
        &mut self,
        connection: &mut Connection,
        input: &mut Unstructured<'_>,
    ) -> Option<()> {
        let (table, buffer, len) = (4 << 12, 0x6000, u64::from(next::<u8>(input) % 12));
        let descriptors =
            [buffer, len | 1 << 32 | 1 << 48, buffer + 16, 1 | 2 << 32].map(u64::to_le_bytes);
        let command = [
            &next::<[u8; 2]>(input).map(|byte| byte % 8)[..],
            &u64::from(next::<Number>(input)).to_le_bytes(),
        ]
        .concat();
        let mut used_index = [0; 2];
        self.memory.read_exact_at(&mut used_index, table + 0x202).ok()?;
        let avail_index = u16::from_le_bytes(used_index).wrapping_add(1).to_le_bytes();
        for (bytes, at) in
            [(descriptors.as_flattened(), table), (&command, buffer), (&avail_index, table + 0x102)]
        {
            self.memory.write_all_at(bytes, at).ok()?;
        }
        connection.serve_rings(&mut self.device).ok()
    }

    /// One move: mostly a message, and else a write to the guest's memory or a take-over.
    fn step(&mut self, connection: &mut Connection, input: &mut Unstructured<'_>) -> Option<()> {
        let (code, shape) = (next::<u8>(input) % 64, next::<u8>(input));
        let files = (usize::from(shape >> 4 & 3), shape & 0x40 == 0);
        match code {
            48..59 => self.send_valid(connection, next(input), next(input), input),
            59 => self.give_command(connection, input),
            60 | 61 => {
                let (at, word) = (next::<u16>(input) % 0x8000, u64::from(next::<Number>(input)));
                self.memory.write_all_at(&word.to_le_bytes(), at.into()).ok()
            }
            62 => {
                let mut files = Files::default();
                if let Ok(saved) = connection.save(&mut files) {
                    *connection = Connection::restore(&saved, &mut files, new_session(self.pairs))
                        .expect("its own state");
                }
                Some(())
            }
            63 => {
                let bytes = input.bytes(input.len().min(usize::from(shape % 32))).unwrap();
                self.send(connection, bytes, files)
            }
            _ => {
                let words = Vec::from_iter((0..shape % 8).map(|_| next::<Number>(input).into()));
                self.send(connection, &message(code.into(), shape, &words), files)
            }
        }
    }

    /// No call may block, and the connection must end.
    fn run(mut self, mut connection: Connection, input: &mut Unstructured<'_>) {
        while !input.is_empty() {
            if self.step(&mut connection, input).is_none() {
                return;
            }
        }
        connection.summary();
        connection.update_link(LinkState { up: false, mtu: 9000 });
        self.socket.shutdown(Shutdown::Both).unwrap();
        let mut outcomes =
            (0..=self.sent / 12 + 1).map(|_| connection.serve(&mut self.device).unwrap());
        assert!(
            outcomes.any(|progress| matches!(progress, Progress::Broken(_) | Progress::Closed))
        );
    }
}

fn message(code: u32, shape: u8, words: &[u64]) -> Vec<u8> {
    let header = [code, 1 | u32::from(shape & 8), size_of_val(words).try_into().unwrap()];
    let words = words.iter().flat_map(|word| word.to_ne_bytes());
    header.into_iter().flat_map(u32::to_ne_bytes).chain(words).collect()
}

/// A run of messages that a real front end might send, which chance would seldom find.
fn valid_messages(
    kind: u8,
    ring: u8,
    input: &mut Unstructured<'_>,
) -> Vec<(FrontendReq, Vec<u64>)> {
    let ring = u64::from(ring % 5);
    let declined = Features::MAC | Features::LOG_ALL | Features::ACCESS_PLATFORM;
    let mut number = || u64::from(next::<Number>(input));
    let (table, half) = (ring << 12, MEMORY / 2 * (ring % 2));
    match kind % 10 {
        0 => vec![
            (GET_FEATURES, vec![]),
            (SET_PROTOCOL_FEATURES, vec![PROTOCOL.bits()]),
            (SET_BACKEND_REQ_FD, vec![]),
        ],
        1 => vec![(SET_FEATURES, vec![(Features::all() - declined).bits() ^ number()])],
        2 => vec![(SET_MEM_TABLE, vec![1, 0, MEMORY, 0, 0])],
        3 => vec![(ADD_MEM_REG, vec![0, half, MEMORY / 2, half, half])],
        4 => vec![(REM_MEM_REG, vec![0, half, MEMORY / 2, half, half])],
        5 => vec![
            (SET_VRING_NUM, vec![ring | 8 << 32]),
            (SET_VRING_ADDR, vec![ring, table, table + 0x200, table + 0x100, 0]),
            (SET_VRING_CALL, vec![ring]),
            (SET_VRING_KICK, vec![ring]),
            (SET_VRING_ENABLE, vec![ring | 1 << 32]),
        ],
        6 => vec![(IOTLB_MSG, vec![number(), number(), number(), 0x200 | number() & 0x103])],
        7 => vec![(POSTCOPY_ADVISE, vec![]), (POSTCOPY_ADVISE, vec![]), (POSTCOPY_LISTEN, vec![])],
        8 => vec![(SET_LOG_BASE, vec![MEMORY, 0])],
        _ => vec![(
            if ring == 0 { SET_CONFIG } else { GET_CONFIG },
            vec![number() & 0xff | 4 << 32, 0],
        )],
    }
}

/// Sends the messages that `input` describes, in half the cases to a device that runs.
pub fn messages(input: &[u8]) {
    let (mut input, (mut front_end, socket)) = (Unstructured::new(input), FrontEnd::new());
    let mut connection = Connection::new(socket, new_session(front_end.pairs)).unwrap();
    let start = [(0, 0), (1, 0), (2, 0), (5, 0), (5, 1), (5, 4)];
    let mut steps = start.into_iter().take(if next(&mut input) { start.len() } else { 0 });
    if steps
        .all(|(kind, ring)| front_end.send_valid(&mut connection, kind, ring, &mut input).is_some())
    {
        front_end.run(connection, &mut input);
    }
}

/// Restores a connection with descriptors of the kinds that `saved` names, and goes on with it.
pub fn resume(saved: &SavedConnection, input: &mut Unstructured<'_>) {
    let ((mut front_end, socket), mut files) = (FrontEnd::new(), Files::default());
    let session = &saved.session;
    let mappings = session.regions.iter().map(|region| &region.mapping).chain(&session.log);
    let memory = Vec::from_iter(mappings.map(|mapping| mapping.file));
    front_end.memory.set_len(1 << 40).unwrap();
    for _ in 0..32 {
        let next = files.next_ref();
        let file = if next == saved.socket {
            socket.as_fd()
        } else {
            front_end.file(memory.contains(&next))
        };
        files.put(file).unwrap();
    }
    let pairs = (session.rings.len() / 2).clamp(1, 32).try_into().unwrap();
    if let Ok(connection) = Connection::restore(saved, &mut files, new_session(pairs)) {
        connection.resume(&mut front_end.device).unwrap();
        front_end.pairs = pairs;
        front_end.run(connection, input);
    }
}
