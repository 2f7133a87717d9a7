//! The host's side of a device: a packet socket, whose frames go through the qdisc.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, setsockopt, sockopt};
use nix::sys::time::TimeVal;

use crate::{TIMEOUT, frame, sys};

const BURST: usize = 32;
const HUGE_BUFFER: i32 = 1 << 29;

/// Sending blocks while the socket's frames fill its buffer, as an application's would.
pub struct Wire(OwnedFd);

impl Wire {
    /// A socket that only sends.
    pub fn sender(device: &str) -> Self {
        Self::open(device, 0)
    }

    /// A socket that also receives what comes from the guest.
    pub fn duplex(device: &str) -> Self {
        let wire = Self::open(device, libc::ETH_P_ALL.try_into().unwrap());
        sys::set_option(&wire.0, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, HUGE_BUFFER);
        sys::set_option(&wire.0, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, 1);
        wire
    }

    fn open(device: &str, protocol: u16) -> Self {
        let socket =
            socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)
                .unwrap();
        sys::bind_packet_socket(&socket, nix::net::if_::if_nametoindex(device).unwrap(), protocol);
        let patience = TimeVal::new(TIMEOUT.as_secs().cast_signed(), 0);
        setsockopt(&socket, sockopt::SendTimeout, &patience).unwrap();
        setsockopt(&socket, sockopt::ReceiveTimeout, &patience).unwrap();
        Self(socket)
    }

    /// Never blocks: the frames pile up in the qdisc instead.
    pub fn unlimited(self) -> Self {
        sys::set_option(&self.0, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, HUGE_BUFFER);
        self
    }

    /// Frames have a 10-byte virtio-net header in front, both ways.
    pub fn with_offloads(self) -> Self {
        sys::set_option(&self.0, libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1);
        self
    }

    /// Frames go to the class `1:minor` of an HTB qdisc.
    pub fn in_class(self, minor: u16) -> Self {
        sys::set_option(&self.0, libc::SOL_SOCKET, libc::SO_PRIORITY, 1 << 16 | i32::from(minor));
        self
    }

    /// Frames go to the first band of `pfifo_fast`, as those of `TC_PRIO_INTERACTIVE`.
    pub fn interactive(self) -> Self {
        sys::set_option(&self.0, libc::SOL_SOCKET, libc::SO_PRIORITY, 6);
        self
    }

    /// Sends frames, of which the kernel may drop some. Returns how many it refused to our face.
    #[track_caller]
    pub fn send_all(&self, mut frames: &[Vec<u8>]) -> u64 {
        let mut refused = 0;
        while !frames.is_empty() {
            let start = Instant::now();
            let sent = sys::send_many(&self.0, frames).unwrap_or_else(|error| {
                match error.raw_os_error() {
                    Some(libc::ENOBUFS | libc::ENETDOWN | libc::EAGAIN) => 0,
                    _ => panic!("cannot send: {error}"),
                }
            });
            assert!(start.elapsed() < TIMEOUT, "the sender is blocked");
            refused += u64::from(sent < frames.len());
            frames = frames.get(sent + 1..).unwrap_or_default();
        }
        refused
    }

    /// Sends one frame, which the kernel must accept.
    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        socket::send(self.0.as_raw_fd(), frame, MsgFlags::empty()).unwrap();
    }

    /// Sends the frames `numbers` of a flow.
    #[track_caller]
    pub fn send_flow(&self, flow: u16, numbers: Range<u64>, len: usize) {
        for start in numbers.clone().step_by(BURST) {
            let burst = (start..numbers.end).take(BURST);
            self.send_all(&burst.map(|number| frame::build(flow, number, len)).collect::<Vec<_>>());
        }
    }

    /// Sends for `duration`, at `rate` frames a second or as fast as it can, and returns the count.
    /// The frames take their lengths from `lens` in turn, and have no valid pattern.
    pub fn flood(&self, flow: u16, lens: &[usize], rate: Option<u32>, duration: Duration) -> u64 {
        let mut burst: Vec<_> =
            lens.iter().cycle().take(BURST).map(|len| frame::build(flow, 0, *len)).collect();
        let (start, mut sent) = (Instant::now(), 0_u32);
        while start.elapsed() < duration {
            if let Some(rate) = rate {
                std::thread::sleep(
                    (Duration::from_secs(sent.into()) / rate).saturating_sub(start.elapsed()),
                );
            }
            let now = frame::now();
            for frame in &mut burst {
                frame::stamp(frame, sent.into(), now);
                sent += 1;
            }
            self.send_all(&burst);
        }
        sent.into()
    }

    /// The memory of its frames that are still in a qdisc.
    pub fn unsent_bytes(&self) -> u64 {
        sys::int_request(&self.0, libc::TIOCOUTQ, 0).try_into().unwrap()
    }

    /// Waits for a frame from the guest.
    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        let mut buffer = vec![0; 70_000];
        let len =
            self.receive_into(&mut buffer, MsgFlags::empty()).expect("a frame from the guest");
        buffer.truncate(len);
        buffer
    }

    /// Takes a frame from the guest if one is there, and returns its length.
    pub fn try_receive(&self, buffer: &mut [u8]) -> Option<usize> {
        self.receive_into(buffer, MsgFlags::MSG_DONTWAIT)
    }

    fn receive_into(&self, buffer: &mut [u8], flags: MsgFlags) -> Option<usize> {
        loop {
            match socket::recv(self.0.as_raw_fd(), buffer, flags) {
                Err(Errno::EAGAIN) => return None,
                // Reported once after the link was down.
                Err(Errno::ENETDOWN) => {}
                result => return Some(result.unwrap()),
            }
        }
    }

    /// Receives the first `count` frames of a flow: intact, in order, and none missing.
    #[track_caller]
    pub fn expect(&self, count: u64) {
        let mut checker = frame::Checker::default();
        (0..count).for_each(|_| checker.check(&self.receive()));
        assert_eq!(checker.gaps, 0, "frames from the guest were lost");
    }
}
