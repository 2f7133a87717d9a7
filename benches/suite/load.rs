//! The traffic that is timed: how it is made, and where it ends.

use std::io::Read;
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn};
use qemu_guest::GUEST;
use rig::packet::{Checksum, Packet};
use rig::{Host, TAP, Wire, frame, lab, sys};

/// The most frames in a round.
pub const FRAMES: usize = 20_000;
/// What the IP stack keeps in front of a large frame's pages: the Ethernet, IP and UDP headers.
pub const STACK_HEAD: u8 = 42;
/// The segments of a large frame for the guest.
const SEGMENTS: usize = 44;
const HUGE_BUFFER: i32 = 1 << 29;
const UDP_HEADERS: usize = 42;
const TCP_HEADERS: usize = 54;

#[derive(Clone, Copy)]
pub enum Traffic {
    /// Single frames, of which the kernel keeps `head` bytes in front of their pages.
    RxFrames {
        head: u8,
    },
    /// Large frames, for the kernel or the backend to segment.
    RxTcp,
    RxUdp,
    /// Frames for another host, which this one drops at once.
    TxFrames,
    /// To a socket, from a number of flows in turn.
    TxUdp {
        flows: u16,
        checksum: Checksum,
    },
    TxTcp,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    pub traffic: Traffic,
    /// The length of the guest's frames.
    pub len: usize,
    /// The length of the TAP's ring. The frames that do not fit wait in the qdisc.
    pub ring: usize,
}

impl Load {
    pub const fn new(name: &'static str, traffic: Traffic, len: usize) -> Self {
        Self { name, traffic, len, ring: FRAMES }
    }

    pub const fn udp(name: &'static str, payload: usize, flows: u16, checksum: Checksum) -> Self {
        Self::new(name, Traffic::TxUdp { flows, checksum }, UDP_HEADERS + payload)
    }

    pub fn is_rx(self) -> bool {
        matches!(self.traffic, Traffic::RxFrames { .. } | Traffic::RxTcp | Traffic::RxUdp)
    }

    /// The frames in a round: whole batches, and whole large frames.
    pub fn count(self) -> usize {
        let frames = lab::scaled(FRAMES.min((128 << 20) / self.len) as u64);
        let segmented = matches!(self.traffic, Traffic::RxTcp | Traffic::RxUdp);
        let unit = if segmented { 16 * SEGMENTS } else { 64 };
        usize::try_from(frames).unwrap() / unit * unit
    }

    pub fn prepare(self, host: &Host) {
        host.sh(&format!("ip link set tap0 mtu 65521 txqueuelen {} up", self.ring));
        if self.ring < FRAMES {
            host.sh(&format!("tc qdisc replace dev tap0 root pfifo limit {FRAMES}"));
        }
        if !matches!(self.traffic, Traffic::RxFrames { .. } | Traffic::TxFrames) {
            qemu_guest::address_host(host, TAP);
        }
        if matches!(self.traffic, Traffic::TxTcp) {
            // The bare loop could not read the acknowledgements, so nobody has to.
            host.sh("tc qdisc replace dev tap0 root pfifo limit 0");
        }
    }

    /// Queues a round of frames for the guest.
    pub fn fill(self) {
        let wire = Wire::sender(TAP).with_offloads().unlimited();
        match self.traffic {
            Traffic::RxFrames { head } => {
                let header = [0, 0, head, 0, 0, 0, 0, 0, 0, 0];
                let frames = vec![[&header[..], &frame::build(1, 0, self.len)].concat(); 8];
                (0..self.count() / 8).for_each(|_| _ = wire.send_all(&frames));
            }
            Traffic::RxTcp => {
                let size = self.len - TCP_HEADERS;
                let (segment, payload) = (size.try_into().ok(), vec![7; SEGMENTS * size]);
                let large =
                    Packet { tcp: true, segment, payload, ..Packet::default() }.with_header();
                (0..self.count() / SEGMENTS).for_each(|_| wire.send(&large));
            }
            _ => {
                let (socket, size) =
                    (segmenting_socket(self.len - UDP_HEADERS), self.len - UDP_HEADERS);
                let large = vec![7; SEGMENTS * size];
                (0..self.count() / SEGMENTS).for_each(|_| _ = socket.send(&large).unwrap());
            }
        }
    }

    pub fn flows(self) -> u16 {
        if let Traffic::TxUdp { flows, .. } = self.traffic { flows } else { 1 }
    }

    /// The first `count` headers and frames of those that the guest sends over and over. Each flow
    /// counts its IPv4 ID up, as Linux's connected sockets do.
    pub fn samples(self, count: u16) -> Vec<([u8; 10], Vec<u8>)> {
        let packet = |number: u16, headers| Packet {
            from_guest: true,
            flow: 1 + number % self.flows(),
            id: number / self.flows(),
            payload: vec![7; self.len - headers],
            ..Packet::default()
        };
        let sample = |number| match self.traffic {
            Traffic::TxUdp { checksum, .. } => {
                Packet { checksum, ..packet(number, UDP_HEADERS) }.build()
            }
            Traffic::TxTcp => Packet { tcp: true, ..packet(number, TCP_HEADERS) }.build(),
            _ => ([0; 10], frame::build(1, 0, self.len)),
        };
        (0..count).map(sample).collect()
    }

    /// Where frame `number` of a round differs from its sample, and what it has there.
    pub fn patch(self, number: usize) -> Option<(usize, [u8; 4])> {
        let sequence = || u32::try_from(number * (self.len - TCP_HEADERS)).unwrap().to_be_bytes();
        matches!(self.traffic, Traffic::TxTcp).then(|| (Packet::SEQUENCE_AT, sequence()))
    }

    /// Runs `send`, and counts the guest's frames that have arrived. They are read only afterwards.
    pub fn arrivals(self, host: &Host, send: impl FnOnce()) -> usize {
        let send = || {
            send();
            // A backend may hand buffers back before it has written their frames.
            std::thread::sleep(Duration::from_millis(5));
        };
        let mut buffer = vec![0; 1 << 16];
        match self.traffic {
            Traffic::TxUdp { .. } => {
                let socket = UdpSocket::bind(("0.0.0.0", frame::PORT)).unwrap();
                sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, HUGE_BUFFER);
                socket.set_nonblocking(true).unwrap();
                send();
                std::iter::from_fn(|| socket.recv(&mut buffer).ok()).count()
            }
            Traffic::TxTcp => {
                let mut connection = connection();
                send();
                let reads = std::iter::from_fn(|| connection.read(&mut buffer).ok());
                reads.take_while(|len| *len > 0).sum::<usize>() / (self.len - TCP_HEADERS)
            }
            _ => {
                let written = || usize::try_from(host.link(TAP, "statistics/rx_packets")).unwrap();
                let before = written();
                send();
                written() - before
            }
        }
    }
}

/// A socket whose sends reach the guest as datagrams of `size` bytes. It never blocks.
pub fn segmenting_socket(size: usize) -> UdpSocket {
    let socket = UdpSocket::bind(("0.0.0.0", 0)).unwrap();
    socket.connect((GUEST, frame::PORT)).unwrap();
    sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, HUGE_BUFFER);
    sys::set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, size.try_into().unwrap());
    socket
}

/// The host's end of a connection from the guest, with a window that takes a whole round. It is
/// set up in repair mode, so it needs no handshake.
fn connection() -> TcpStream {
    const QUEUES: [(i32, i32); 2] = [(1, 0), (2, 1)];
    const WINDOW_SCALE: [i32; 2] = [3, 14 << 16];
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let socket = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None).unwrap();
    let set = |name, words: &[i32]| sys::set_option_words(&socket, libc::SOL_TCP, name, words);
    sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, HUGE_BUFFER);
    set(libc::TCP_REPAIR, &[1]);
    for (queue, sequence) in QUEUES {
        set(libc::TCP_REPAIR_QUEUE, &[queue]);
        set(libc::TCP_QUEUE_SEQ, &[sequence]);
    }
    socket::bind(socket.as_raw_fd(), &SockaddrIn::new(192, 0, 2, 1, frame::PORT)).unwrap();
    socket::connect(socket.as_raw_fd(), &SockaddrIn::new(192, 0, 2, 2, 1)).unwrap();
    set(libc::TCP_REPAIR_OPTIONS, &WINDOW_SCALE);
    set(libc::TCP_REPAIR_WINDOW, &[0, 65_535, 65_535, HUGE_BUFFER / 4, 0]);
    set(libc::TCP_REPAIR, &[-1]);
    // Closing it then resets it, which frees its ports at once.
    sys::set_option_words(&socket, libc::SOL_SOCKET, libc::SO_LINGER, &[1, 0]);
    socket.into()
}
