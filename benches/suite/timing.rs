//! Times a load. The backend has CPU 1, and a guest that polls and reads only headers has CPU 0.
//! For RX the TAP is filled first, while the backend is frozen, and its draining is timed.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use itertools::Itertools;
use rig::protocol::FrontEnd;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Card, Driver, Guest, Host, Process, TAP, VhostUser, lab, wait_for, wait_until};

use crate::Run;
use crate::contestant::Mover;
use crate::load::Load;
use crate::reference::Reference;

pub const TIME: &str = "ns/frame";
pub const BARE: &str = "bare loop";
const ROUNDS: usize = 3;

pub const TESTPMD: &str = "export RUNTIME_DIRECTORY=$(dirname {socket}); \
    exec stdbuf -oL dpdk-testpmd --no-pci --no-huge --no-shconf -m 512 --lcores 0@1,1@1 \
    --vdev net_vhost0,iface={socket} --vdev net_tap0,iface={tap} -- --total-num-mbufs=8192 --no-mlockall --no-flush-rx";

/// The lab that counts instructions has only one.
pub fn worker_cpu() -> usize {
    usize::from(!lab::counts_instructions())
}

/// For how many nanoseconds the `threads` have run.
pub fn run_time(threads: &[u32]) -> f64 {
    let of = |thread| {
        let fields = std::fs::read_to_string(format!("/proc/{thread}/schedstat")).unwrap();
        fields.split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    threads.iter().map(of).sum()
}

/// The frames timed, the time that they took, and the frames lost.
#[derive(Default)]
pub struct Timing(pub usize, pub Duration, pub usize);

/// A contestant that has been set up for a load.
pub struct Rounds<'a> {
    /// Those that move the frames. A loop has none: it runs on the caller's.
    pub threads: Vec<u32>,
    round: &'a mut dyn FnMut() -> Timing,
}

impl Rounds<'_> {
    pub fn run(&mut self, count: usize) -> Timing {
        (0..count).map(|_| (self.round)()).fold(Timing::default(), Timing::add)
    }
}

impl Timing {
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

fn bare(host: &Host, moves: &mut impl FnMut(), load: Load) -> Timing {
    let (frames, mut time) = (load.count(), Duration::ZERO);
    let mut timed = || {
        sys::pin([worker_cpu()]);
        let start = Instant::now();
        moves();
        time = start.elapsed();
        sys::pin([0]);
    };
    let moved = if load.is_rx() {
        load.fill();
        timed();
        frames
    } else {
        load.arrivals(host, timed).min(frames)
    };
    Timing(moved, time, frames - moved)
}

fn receive(card: &mut dyn Card, load: Load) -> Timing {
    card.pause();
    load.fill();
    card.resume();
    let (rx, frames) = (card.rx(), load.count());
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

fn send(host: &Host, card: &mut dyn Card, load: Load) -> Timing {
    let (tx, frames, mut time) = (card.tx(), load.count(), Duration::ZERO);
    let arrived = load.arrivals(host, || {
        let (start, mut sent) = (Instant::now(), 0);
        while sent < frames {
            let free = usize::try_from(tx.reclaim()).unwrap().min(frames - sent);
            if free >= (frames - sent).min(32) {
                for number in sent..sent + free {
                    load.patch(number).iter().for_each(|(at, bytes)| tx.patch(*at, bytes));
                    tx.push_again(load.len);
                }
                tx.queue.publish();
                sent += free;
            }
        }
        tx.drain();
        time = start.elapsed();
    });
    Timing(arrived.min(frames), time, frames.saturating_sub(arrived))
}

/// The first round only warms up.
fn time(mut rounds: Rounds<'_>) -> Timing {
    let first = rounds.run(1);
    if first.0 == 0 { first } else { rounds.run(ROUNDS) }
}

fn driver(Load { len, .. }: Load) -> Driver {
    // Linux grows its buffers to a page for large frames.
    let rx_layout = vec![if len > 1514 { 4096 } else { 1536 }];
    Driver { polls: true, copied: 12, rx_layout, tx_len: len, ..Driver::default() }
}

fn through<T>(
    host: &Host,
    card: &mut dyn Card,
    load: Load,
    measure: impl FnOnce(Rounds<'_>) -> T,
) -> T {
    load.prepare(host);
    let threads = card.threads();
    if load.is_rx() {
        return measure(Rounds { threads, round: &mut || receive(card, load) });
    }
    let tx = card.tx();
    for (header, frame) in load.samples(tx.queue.size) {
        tx.push(header, &frame);
    }
    tx.drain();
    measure(Rounds { threads, round: &mut || send(host, card, load) })
}

/// Starts another backend on `tap`, and returns it with its socket.
pub fn start_peer(host: &Host, command: &str, tap: &str) -> (Process, std::path::PathBuf) {
    let socket = host.path("peer.sock");
    let script = command.replace("{socket}", socket.to_str().unwrap()).replace("{tap}", tap);
    let process = Process::spawn(
        Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()),
        host.path("peer.log"),
    );
    let device = std::path::Path::new("/sys/class/net").join(tap);
    wait_until("the peer has its socket and its TAP", || socket.exists() && device.exists());
    (process, socket)
}

/// Another backend on the worker's CPU. The caller is left on CPU 0.
pub fn peer_card(host: &Host, command: &str, driver: Driver) -> VhostUser<Process> {
    sys::pin([worker_cpu()]);
    let (process, socket) = start_peer(host, command, TAP);
    sys::pin([0]);
    let front_end =
        FrontEnd::new(wait_for("the peer listens", || UnixStream::connect(&socket).ok()));
    if command == TESTPMD {
        process.expect_log("Press enter to exit");
    }
    // Without protocol features, so that nothing is asked of it that it may lack.
    let guest = Guest::over(front_end, Driver { protocol: 0, ..driver });
    VhostUser { guest, backend: process }
}

fn own_card(host: &Host, options: &str, load: Load) -> VhostUser<Backend> {
    let backend = Backend::start(host, &format!("--cpus {} {options}", worker_cpu()));
    let guest = Guest::over(FrontEnd::connect(&backend.socket), driver(load));
    VhostUser { guest, backend }
}

pub enum Contestant {
    Loop(Reference),
    Backend(&'static str),
    /// The backend with a filter that allows so many addresses, beside those of DHCP.
    Tenant(u32),
    VhostNet,
    Peer(String),
}

const VHOST_NET: Mover = Mover::VhostNet(true);

impl Contestant {
    /// The one of `--peer`, if that was given.
    pub fn peer(run: &Run<'_>) -> Option<(&'static str, Self)> {
        Some(("peer", Self::Peer(format!("exec {}", run.options.peer.as_ref()?))))
    }

    pub fn record(&self, run: &mut Run<'_>, name: &str, load: Load) {
        let wanted = match self {
            Self::VhostNet => run.fields(load.name, name, VHOST_NET, TIME),
            _ => run.wants(load.name, name),
        };
        if wanted {
            let Timing(frames, time, lost) = Host::isolated(|host| self.with(host, load, time));
            let time = (frames > 0).then(|| (TIME, time.as_secs_f64() * 1e9 / frames as f64));
            let lost = ("% dropped", 100.0 * lost as f64 / (frames + lost) as f64);
            run.record(load.name, name, &Vec::from_iter(time.into_iter().chain([lost])));
        }
    }

    pub fn with<T>(&self, host: &Host, load: Load, measure: impl FnOnce(Rounds<'_>) -> T) -> T {
        sys::pin([0]);
        match self {
            Self::Loop(reference) => {
                let tap = sys::open_tap(TAP, TAP_FLAGS | IFF_BACKPRESSURE);
                sys::set_header_len(&tap, 12);
                load.prepare(host);
                let mut moves = reference.prepare(&tap, load);
                measure(Rounds { threads: Vec::new(), round: &mut || bare(host, &mut moves, load) })
            }
            Self::Backend(options) => {
                through(host, &mut own_card(host, options, load), load, measure)
            }
            Self::Tenant(addresses) => {
                // The frames come from 192.0.2.1. No two of these are neighbours.
                let source = Ipv4Addr::new(192, 0, 2, 1).to_bits();
                let list = (0..*addresses).map(|n| Ipv4Addr::from_bits(source + 2 * n)).join(" ");
                let (path, mac) = (host.path("card.conf"), "52:54:00:00:00:01");
                std::fs::write(&path, format!("MAC={mac}\nADDRESSES=dhcp {list}")).unwrap();
                let options = format!("--card {}", path.display());
                through(host, &mut own_card(host, &options, load), load, measure)
            }
            Self::VhostNet => {
                sys::pin([worker_cpu()]);
                let mut card = VHOST_NET.card(host, driver(load));
                sys::pin([0]);
                through(host, &mut *card, load, measure)
            }
            Self::Peer(command) => {
                through(host, &mut peer_card(host, command, driver(load)), load, measure)
            }
        }
    }
}
