//! From one guest to another across a bridge: what is lost, and how long a dead one holds a sender.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use qemu_guest::{Config, Nic, Qemu, Vm, traffic::Sink};
use rig::sys::{self, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, TAP, bridge, frame, lab, wait_until};

use crate::Run;

pub const UDP: &str = "UDP to a slow guest";
pub const LOST: &str = "% lost";
pub const SNDBUF: &str = "sndbuf 256kb";
pub const HELD: &str = "longest wait, s";
/// With the time that the receiver needs for each frame.
pub const RECEIVERS: [(&str, Duration); 3] = [
    ("dead receiver", Duration::MAX),
    ("a frame in 1.9 s", Duration::from_millis(1900)),
    ("100 frames a second", Duration::from_millis(10)),
];

const CONTESTANTS: [(&str, Option<&str>); 3] =
    [(SNDBUF, Some("--sndbuf 256kb --qdisc pfifo")), ("backend", Some("")), ("QEMU tap", None)];
/// The guest's socket holds them all, so only the host can lose any.
const DATAGRAMS: u64 = 60_000;

fn boot(host: &Host, device: &str, options: Option<&str>) -> (Vm, Option<Backend>) {
    let (config, backend) =
        (Config::from(Qemu::Ten), options.map(|options| Backend::start_on(host, device, options)));
    let vm = match &backend {
        Some(backend) => Vm::boot(host, &config, &[Nic::Connect(&backend.socket)]),
        None => Vm::boot(host, &config, &[Nic::Tap(&sys::open_tap(device, TAP_FLAGS))]),
    };
    (vm, backend)
}

/// The receiver's QEMU runs for 2 ms in every 20.
fn real_guests(host: &Host, run: &mut Run<'_>, name: &'static str, options: Option<&str>) {
    let [(mut sender, _ours), (mut receiver, _theirs)] =
        [TAP, "tap1"].map(|tap| boot(host, tap, options));
    sender.sh("ip link set eth0 down address 52:54:00:00:00:03; ip address flush eth0; ip address add 192.0.2.3/24 dev eth0; ip link set eth0 up");
    bridge(host, &[TAP, "tap1"]);
    qemu_guest::address_host(host, "br0");
    receiver.sh("agent sink");
    for _ in run.repeats(7) {
        sender.sh("ping -c 1 -W 60 192.0.2.2");
        let (count, start, process) = (lab::scaled(DATAGRAMS), Instant::now(), &receiver.process);
        thread::scope(|scope| {
            let sending = scope.spawn(|| sender.sh(&format!("agent send {count}")));
            while !sending.is_finished() {
                for (signal, millis) in [(Signal::SIGSTOP, 18), (Signal::SIGCONT, 2)] {
                    process.signal(signal);
                    thread::sleep(Duration::from_millis(millis));
                }
            }
        });
        let (time, ((), _)) = (start.elapsed().as_secs_f64(), receiver.count_on(0, || ()));
        let received = Sink::take().flows.len() as f64;
        let lost = 100.0 * (1.0 - received / count as f64);
        run.record(UDP, name, &[(LOST, lost), ("k received/s", received / time / 1e3)]);
    }
}

/// The longest time for which a sender's frame to the host waits behind its flood to the receiver.
fn held(host: &Host, per_frame: Duration) -> Duration {
    let backends = [(TAP, "--sndbuf 256kb"), ("tap1", "")]
        .map(|(tap, options)| Backend::start_on(host, tap, options));
    bridge(host, &[TAP, "tap1"]);
    let [mut sender, mut receiver] = backends
        .each_ref()
        .map(|backend| Guest::with(backend, Driver { refill_at: 1, ..Driver::default() }));
    wait_until("both forward", || host.sh("bridge link").matches("state forwarding").count() == 2);
    backends[1].distrust_guests();
    thread::scope(|scope| {
        let sending = scope.spawn(|| {
            let (start, frame, mut longest) =
                (Instant::now(), frame::build(1, 0, 60), Duration::ZERO);
            while start.elapsed() < Duration::from_secs(6) {
                let queued = Instant::now();
                (0..200).for_each(|_| sender.tx[0].push([0; 10], &frame));
                sender.tx[0].drain();
                longest = longest.max(queued.elapsed());
            }
            longest
        });
        let mut woke = Instant::now();
        while !sending.is_finished() {
            if woke.elapsed() >= per_frame {
                (woke, _) = (woke + per_frame, receiver.rx[0].try_receive());
            }
            thread::sleep(Duration::from_millis(1));
        }
        sending.join().unwrap()
    })
}

pub fn measure(run: &mut Run<'_>) {
    for (name, options) in CONTESTANTS {
        if run.wants(UDP, name) {
            Host::isolated(|host| real_guests(host, run, name, options));
        }
    }
    for (case, per_frame) in run.repeats(1).flat_map(|_| RECEIVERS) {
        if run.wants(case, SNDBUF) {
            let longest = Host::isolated(|host| held(host, per_frame));
            run.record(case, SNDBUF, &[(HELD, longest.as_secs_f64())]);
        }
    }
}
