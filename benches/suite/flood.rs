//! Frames received and lost under a flood of the shortest frames, from sockets that block.

use std::thread;
use std::time::{Duration, Instant};

use qemu_guest::{Qemu, traffic};
use rig::{Driver, Drops, Host, TAP, lab};

use crate::Run;
use crate::contestant::Mover;

pub const RECEIVED: &str = compare::names::RECEIVED;
pub const LOST: &str = compare::names::LOST_EACH_SECOND;
pub const TAP_DROPS: &str = "TAP dropped/s";
pub const QDISC_DROPS: &str = "qdisc dropped/s";
const DURATION: Duration = Duration::from_millis(700);

const MOVERS: [(&str, Mover); 8] = [
    ("backend", Mover::Backend("")),
    ("backend, off", Mover::Backend("--backpressure off")),
    ("qdisc pfifo", Mover::Backend("--qdisc pfifo")),
    ("rx-limit off", Mover::Backend("--rx-limit off")),
    ("QEMU tap", Mover::QemuTap(true)),
    ("QEMU tap, off", Mover::QemuTap(false)),
    ("vhost-net", Mover::VhostNet(true)),
    ("vhost-net, off", Mover::VhostNet(false)),
];

/// The flag with the kernel's own ring and qdisc, which tells its cost from that of ours.
const FLAG_ALONE: (&str, Mover) =
    ("flag alone", Mover::Backend("--txqueuelen 1000 --qdisc pfifo_fast"));

/// One flood, from its sender's side.
pub struct Flood {
    device: String,
    before: Drops,
    sent: u64,
    time: Duration,
}

impl Flood {
    /// Runs `send`, which returns how many frames it offered to `device`.
    pub fn time(host: &Host, device: &str, send: impl FnOnce() -> u64) -> Self {
        let (before, start) = (host.drops(device), Instant::now());
        Self { device: device.into(), before, sent: send(), time: start.elapsed() }
    }

    /// Call it once the flood has drained.
    pub fn metrics(&self, host: &Host, received: u64) -> [(&'static str, f64); 4] {
        let rate = |frames: u64| frames as f64 / self.time.as_secs_f64();
        let drops = host.drops(&self.device) - self.before;
        [
            (RECEIVED, rate(received) / 1e3),
            (LOST, rate(self.sent.saturating_sub(received))),
            (TAP_DROPS, rate(drops.tap)),
            (QDISC_DROPS, rate(drops.qdisc)),
        ]
    }
}

fn send(host: &Host, device: &str, senders: u16) -> Flood {
    Flood::time(host, device, || traffic::flood(device, senders, lab::stretched(DURATION)))
}

/// The guest sleeps on interrupts and reads only headers, like one that drops with XDP.
fn software(host: &Host, mover: Mover, senders: u16) -> [(&'static str, f64); 4] {
    let mut card = mover.card(host, Driver { copied: 12, ..Driver::default() });
    let flood = thread::scope(|scope| {
        let sender = scope.spawn(|| send(host, TAP, senders));
        let quiet = lab::stretched(Duration::from_millis(100));
        while card.rx().receive_within(quiet).is_some() || !sender.is_finished() {}
        sender.join().unwrap()
    });
    flood.metrics(host, card.rx().frames)
}

fn case(guest: &str, senders: u16) -> String {
    format!("{guest} guest, {senders} sender{}", if senders == 1 { "" } else { "s" })
}

pub fn measure(run: &mut Run<'_>) {
    // With one sender the differences are small beside the noise, so it has more repeats.
    for senders in run.repeats(15).flat_map(|repeat| if repeat < 5 { 1..=2 } else { 1..=1 }) {
        let case = case("software", senders);
        for (name, mover) in MOVERS.into_iter().chain([FLAG_ALONE]) {
            if !matches!(mover, Mover::QemuTap(_)) && run.fields(&case, name, mover, RECEIVED) {
                run.record(&case, name, &Host::isolated(|host| software(host, mover, senders)));
            }
        }
    }
    Host::isolated(|host| {
        let cases = [1, 2].map(|senders| case("real", senders));
        let mut contestants = run.boot(host, &Qemu::Ten.into(), &cases, RECEIVED, &MOVERS);
        for (case, senders) in run.repeats(7).flat_map(|_| cases.iter().zip(1..)) {
            for contestant in &mut contestants {
                if run.wants(case, contestant.name) {
                    let (flood, received) = contestant.turn(host, |vm, device| {
                        traffic::count(vm, || send(host, device, senders))
                    });
                    run.record(case, contestant.name, &flood.metrics(host, received));
                }
            }
        }
    });
}
