//! The time for each frame. The backend has CPU 1, and a guest that polls and reads only headers has
//! CPU 0. For RX the TAP is filled first, while the backend is frozen, and its draining is timed.

use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rig::protocol::FrontEnd;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{
    Backend, Card, Driver, Guest, Host, Process, TAP, VhostUser, Wire, frame, lab, wait_for,
    wait_until,
};

use crate::Run;
use crate::contestant::Mover;
use crate::reference::Reference;

pub const TIME: &str = "ns/frame";
pub const BARE: &str = "bare loop";
const FRAMES: usize = 20_000;
const ROUNDS: u32 = 3;

const TESTPMD: &str = "mount -t tmpfs none /run; \
    exec stdbuf -oL dpdk-testpmd --no-pci --no-huge --no-shconf -m 512 --lcores 0@1,1@1 \
    --vdev net_vhost0,iface={socket} --vdev net_tap0,iface={tap} -- --total-num-mbufs=8192 --no-mlockall --no-flush-rx";

/// A direction and a frame length.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    rx: bool,
    len: usize,
    /// The bytes that the kernel keeps in front of a large frame's pages.
    head: u8,
    /// The length of the TAP's ring. The frames that do not fit wait in the qdisc.
    ring: usize,
}

/// What the IP stack keeps there: the Ethernet, IP and UDP headers.
const STACK_HEAD: u8 = 42;
/// What a packet socket keeps there unless it is told more. The pages then land 26 bytes into the
/// guest's, and Zen 3 copies very slowly at a distance of 1 to 31.
const RAW_HEAD: u8 = 14;

impl Case {
    const fn new(name: &'static str, rx: bool, len: usize) -> Self {
        Self { name, rx, len, head: STACK_HEAD, ring: FRAMES }
    }
}

const CASES: [Case; 6] = [
    Case::new("RX 60", true, 60),
    Case::new("RX 1514", true, 1514),
    Case::new("RX 65000", true, 65_000),
    Case::new("TX 60", false, 60),
    Case::new("TX 1514", false, 1514),
    Case::new("TX 65000", false, 65_000),
];

/// Only for the backend.
const VARIANTS: [Case; 4] = [
    Case { head: RAW_HEAD, ..Case::new("RX 65000 raw", true, 65_000) },
    Case { ring: 16, ..Case::new("RX 60 ring 16", true, 60) },
    Case { ring: 64, ..Case::new("RX 60 ring 64", true, 60) },
    Case { ring: 256, ..Case::new("RX 60 ring 256", true, 60) },
];

/// The frames timed, the time that they took, and the frames lost.
#[derive(Default)]
struct Timing(usize, Duration, usize);

impl Timing {
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

fn count(len: usize) -> usize {
    let frames = lab::scaled(FRAMES.min((128 << 20) / len) as u64);
    usize::try_from(frames).unwrap() / 64 * 64
}

fn prepare(host: &Host, Case { ring, .. }: Case) {
    host.sh(&format!("ip link set tap0 mtu 65521 txqueuelen {ring} up"));
    if ring < FRAMES {
        host.sh(&format!("tc qdisc replace dev tap0 root pfifo limit {FRAMES}"));
    }
}

fn fill(Case { len, head, .. }: Case) {
    let header = [0, 0, head, 0, 0, 0, 0, 0, 0, 0];
    let frames = vec![[&header[..], &frame::build(1, 0, len)].concat(); 8];
    let wire = Wire::sender(TAP).with_offloads().unlimited();
    (0..count(len) / 8).for_each(|_| _ = wire.send_all(&frames));
}

fn bare(moves: &mut impl FnMut(usize), case: Case) -> Timing {
    if case.rx {
        fill(case);
    }
    sys::pin([1]);
    let (frames, start) = (count(case.len), Instant::now());
    moves(frames);
    let time = start.elapsed();
    sys::pin([0]);
    Timing(frames, time, 0)
}

fn receive(card: &mut dyn Card, case: Case) -> Timing {
    card.pause();
    fill(case);
    card.resume();
    let (rx, frames) = (card.rx(), count(case.len));
    let patience = lab::stretched(Duration::from_millis(200));
    if rx.receive_within(patience).is_none() {
        return Timing(0, Duration::ZERO, frames);
    }
    let (start, mut received) = (Instant::now(), 1);
    while received < frames && rx.receive_within(patience).is_some() {
        received += 1;
    }
    let waited = if received < frames { patience } else { Duration::ZERO };
    Timing(received - 1, start.elapsed() - waited, frames - received)
}

fn send(host: &Host, card: &mut dyn Card, len: usize) -> Timing {
    let (tx, frames) = (card.tx(), count(len));
    let written = || usize::try_from(host.link(TAP, "statistics/rx_packets")).unwrap();
    let (before, start) = (written(), Instant::now());
    let mut left = frames;
    while left > 0 {
        let free = usize::try_from(tx.reclaim()).unwrap().min(left);
        if free >= left.min(32) {
            (0..free).for_each(|_| tx.push_again(len));
            tx.queue.publish();
            left -= free;
        }
    }
    tx.drain();
    let time = start.elapsed();
    // A backend may hand buffers back before it has written their frames.
    std::thread::sleep(Duration::from_millis(5));
    let sent = (written() - before).min(frames);
    Timing(sent, time, frames - sent)
}

/// The first round only warms up.
fn rounds(mut round: impl FnMut() -> Timing) -> Timing {
    let first = round();
    if first.0 == 0 {
        first
    } else {
        (0..ROUNDS).map(|_| round()).fold(Timing::default(), Timing::add)
    }
}

fn driver(Case { len, .. }: Case) -> Driver {
    // Linux grows its buffers to a page for large frames.
    let rx_layout = vec![if len > 1514 { 4096 } else { 1536 }];
    Driver { polls: true, copied: 12, rx_layout, tx_len: len, ..Driver::default() }
}

fn through(host: &Host, card: &mut dyn Card, case: Case) -> Timing {
    prepare(host, case);
    if case.rx {
        return rounds(|| receive(card, case));
    }
    let (frame, tx) = (frame::build(1, 0, case.len), card.tx());
    (0..tx.queue.size).for_each(|_| tx.push([0; 10], &frame));
    tx.drain();
    rounds(|| send(host, card, case.len))
}

fn peer(host: &Host, command: &str, case: Case) -> Timing {
    let socket = host.path("peer.sock");
    let script = command.replace("{socket}", socket.to_str().unwrap()).replace("{tap}", TAP);
    sys::pin([1]);
    let process = Process::spawn(
        Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()),
        host.path("peer.log"),
    );
    sys::pin([0]);
    let front_end =
        FrontEnd::new(wait_for("the peer listens", || UnixStream::connect(&socket).ok()));
    wait_until("the peer has its TAP", || std::path::Path::new("/sys/class/net/tap0").exists());
    if command == TESTPMD {
        process.expect_log("Press enter to exit");
    }
    // Without protocol features, so that nothing is asked of it that it may lack.
    let guest = Guest::over(front_end, Driver { protocol: 0, ..driver(case) });
    through(host, &mut VhostUser { guest, backend: process }, case)
}

enum Contestant {
    Loop(Reference),
    Backend(&'static str),
    VhostNet,
    Peer(String),
}

const VHOST_NET: Mover = Mover::VhostNet(true);

impl Contestant {
    fn record(&self, run: &mut Run<'_>, name: &str, case: Case) {
        let wanted = match self {
            Self::VhostNet => run.fields(case.name, name, VHOST_NET, TIME),
            _ => run.wants(case.name, name),
        };
        if wanted {
            let Timing(frames, time, lost) = Host::isolated(|host| self.time(host, case));
            let time = (frames > 0).then(|| (TIME, time.as_secs_f64() * 1e9 / frames as f64));
            let lost = ("% dropped", 100.0 * lost as f64 / (frames + lost) as f64);
            run.record(case.name, name, &Vec::from_iter(time.into_iter().chain([lost])));
        }
    }

    fn time(&self, host: &Host, case: Case) -> Timing {
        sys::pin([0]);
        match self {
            Self::Loop(reference) => {
                let tap = sys::open_tap(TAP, TAP_FLAGS | IFF_BACKPRESSURE);
                sys::set_header_len(&tap, 12);
                prepare(host, case);
                let mut moves = reference.prepare(&tap, case.rx, case.len);
                rounds(|| bare(&mut moves, case))
            }
            Self::Backend(options) => {
                let backend = Backend::start(host, &format!("--cpus 1 {options}"));
                let guest = Guest::over(FrontEnd::connect(&backend.socket), driver(case));
                through(host, &mut VhostUser { guest, backend }, case)
            }
            Self::VhostNet => {
                sys::pin([1]);
                let mut card = VHOST_NET.card(host, driver(case));
                sys::pin([0]);
                through(host, &mut *card, case)
            }
            Self::Peer(command) => peer(host, command, case),
        }
    }
}

pub fn measure(run: &mut Run<'_>) {
    let mut contestants = vec![
        (BARE, Contestant::Loop(Reference::Bare)),
        ("backend", Contestant::Backend("")),
        ("rx-limit off", Contestant::Backend("--rx-limit off")),
        ("aqm", Contestant::Backend("--backpressure off --aqm fq-codel")),
        ("bare, 256 buffers", Contestant::Loop(Reference::ManyBuffers)),
        ("bare io_uring", Contestant::Loop(Reference::Uring)),
        ("io plain", Contestant::Backend("--io plain")),
        ("vhost-net", Contestant::VhostNet),
        ("testpmd", Contestant::Peer(TESTPMD.into())),
    ];
    contestants.extend(
        run.options
            .peer
            .as_ref()
            .map(|command| ("peer", Contestant::Peer(format!("exec {command}")))),
    );
    for repeat in run.repeats(9) {
        for case in CASES {
            for (name, contestant) in &contestants {
                // Those that no target depends on have fewer repeats, and some differ only in RX.
                let minor =
                    !matches!(*name, BARE | "backend" | "rx-limit off" | "vhost-net" | "peer");
                let rx_only = matches!(*name, "rx-limit off" | "aqm");
                if (!minor || repeat < 3) && (!rx_only || case.rx) {
                    contestant.record(run, name, case);
                }
            }
        }
        for case in VARIANTS.into_iter().filter(|_| repeat < 5) {
            Contestant::Backend("").record(run, "backend", case);
        }
    }
}
