//! The time for each frame. The backend has CPU 1, and a guest that polls and reads only headers has
//! CPU 0. For RX the TAP is filled first, while the backend is frozen, and its draining is timed.

use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::SIGCONT;
use rig::protocol::FrontEnd;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, Process, TAP, Wire, frame, wait_for, wait_until};

use crate::reference::Reference;
use crate::{Run, isolated};

pub const TIME: &str = "ns/frame";
pub const BARE: &str = "bare loop";
pub const LENS: [usize; 3] = [60, 1514, 65_000];
const RING: usize = 20_000;
const ROUNDS: u32 = 3;

const TESTPMD: &str = "mount -t tmpfs none /run; \
    exec stdbuf -oL dpdk-testpmd --no-pci --no-huge --no-shconf -m 512 --lcores 0@1,1@1 \
    --vdev net_vhost0,iface={socket} --vdev net_tap0,iface={tap} -- --total-num-mbufs=8192 --no-mlockall --no-flush-rx";

/// The frames timed, the time that they took, and the frames lost.
#[derive(Default)]
struct Timing(usize, Duration, usize);

impl Timing {
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

fn count(len: usize) -> usize {
    RING.min((128 << 20) / len) / 64 * 64
}

fn prepare(host: &Host) {
    host.sh(&format!("ip link set tap0 mtu 65521 txqueuelen {RING} up"));
}

fn fill(len: usize) {
    let (wire, frames) = (Wire::sender(TAP), vec![frame::build(1, 0, len); 8]);
    (0..count(len) / 8).for_each(|_| _ = wire.send_all(&frames));
}

fn bare(moves: &mut impl FnMut(usize), rx: bool, len: usize) -> Timing {
    if rx {
        fill(len);
    }
    sys::pin([1]);
    let start = Instant::now();
    moves(count(len));
    let time = start.elapsed();
    sys::pin([0]);
    Timing(count(len), time, 0)
}

fn receive(process: &Process, guest: &mut Guest, len: usize) -> Timing {
    process.freeze();
    fill(len);
    process.signal(SIGCONT);
    let (rx, frames) = (&mut guest.rx[0], count(len));
    let patience = Duration::from_millis(200);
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

fn send(host: &Host, guest: &mut Guest, len: usize) -> Timing {
    let (tx, frames) = (&mut guest.tx[0], count(len));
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

fn through(
    host: &Host,
    process: &Process,
    front_end: FrontEnd,
    protocol: u64,
    rx: bool,
    len: usize,
) -> Timing {
    // Linux grows its buffers to a page for large frames.
    let rx_layout = vec![if len > 1514 { 4096 } else { 1536 }];
    let driver =
        Driver { polls: true, copied: 12, rx_layout, tx_len: len, protocol, ..Driver::default() };
    let mut guest = Guest::over(front_end, driver);
    prepare(host);
    if rx {
        return rounds(|| receive(process, &mut guest, len));
    }
    let frame = frame::build(1, 0, len);
    (0..guest.driver.ring_size).for_each(|_| guest.tx[0].push([0; 10], &frame));
    guest.tx[0].drain();
    rounds(|| send(host, &mut guest, len))
}

fn peer(host: &Host, command: &str, rx: bool, len: usize) -> Timing {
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
    through(host, &process, front_end, 0, rx, len)
}

enum Contestant {
    Loop(Reference),
    Backend(&'static str),
    Peer(String),
}

impl Contestant {
    fn time(&self, host: &Host, rx: bool, len: usize) -> Timing {
        sys::pin([0]);
        match self {
            Self::Loop(reference) => {
                let tap = sys::open_tap(TAP, TAP_FLAGS | IFF_BACKPRESSURE);
                sys::set_header_len(&tap, 12);
                prepare(host);
                let mut moves = reference.prepare(&tap, rx, len);
                rounds(|| bare(&mut moves, rx, len))
            }
            Self::Backend(options) => {
                let backend = Backend::start(host, &format!("--cpus 1 {options}"));
                through(host, &backend, FrontEnd::connect(&backend.socket), u64::MAX, rx, len)
            }
            Self::Peer(command) => peer(host, command, rx, len),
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
        ("testpmd", Contestant::Peer(TESTPMD.into())),
    ];
    contestants.extend(
        run.options
            .peer
            .as_ref()
            .map(|command| ("peer", Contestant::Peer(format!("exec {command}")))),
    );
    for repeat in run.repeats(9) {
        for (rx, len) in [true, false].into_iter().flat_map(|rx| LENS.map(|len| (rx, len))) {
            let case = format!("{} {len}", if rx { "RX" } else { "TX" });
            for (name, contestant) in &contestants {
                // Those that no target depends on have fewer repeats, and some differ only in RX.
                let minor = !matches!(*name, BARE | "backend" | "rx-limit off" | "peer");
                let pointless =
                    !rx && matches!(*name, "rx-limit off" | "aqm") || minor && repeat >= 3;
                if run.wants(&case, name) && !pointless {
                    let Timing(frames, time, lost) =
                        isolated(|host| contestant.time(host, rx, len));
                    let time =
                        (frames > 0).then(|| (TIME, time.as_secs_f64() * 1e9 / frames as f64));
                    let lost = ("% dropped", 100.0 * lost as f64 / (frames + lost) as f64);
                    run.record(&case, name, &Vec::from_iter(time.into_iter().chain([lost])));
                }
            }
        }
    }
}
