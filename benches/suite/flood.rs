//! The kernel authors' table: frames received and lost under a flood of the shortest frames.

use std::thread;
use std::time::{Duration, Instant};

use rig::{Backend, Driver, Guest, Host, TAP};
use vm::traffic;

use crate::contestant::Mover;
use crate::{Run, isolated, pktgen};

pub const RECEIVED: &str = "k received/s";
pub const LOST: &str = "lost/s";
const DURATION: Duration = Duration::from_millis(700);

const MOVERS: [(&str, Mover); 7] = [
    ("backend", Mover::Backend("")),
    ("backend, off", Mover::Backend("--backpressure off")),
    ("rx-limit off", Mover::Backend("--rx-limit off")),
    ("QEMU tap", Mover::QemuTap(true)),
    ("QEMU tap, off", Mover::QemuTap(false)),
    ("vhost-net", Mover::VhostNet(true)),
    ("vhost-net, off", Mover::VhostNet(false)),
];

/// The flag with the kernel's own ring and qdisc, which tells its cost from that of ours.
const FLAG_ALONE: (&str, Mover) =
    ("flag alone", Mover::Backend("--txqueuelen 1000 --qdisc pfifo_fast"));

/// Returns the frames sent, and the time taken.
fn send(device: &str, senders: u16) -> (u64, Duration) {
    let flood = if pktgen::is_available() { pktgen::flood } else { traffic::flood };
    let start = Instant::now();
    (flood(device, senders, DURATION), start.elapsed())
}

fn metrics((sent, time): (u64, Duration), received: u64) -> [(&'static str, f64); 2] {
    let rate = |frames: u64| frames as f64 / time.as_secs_f64();
    [(RECEIVED, rate(received) / 1e3), (LOST, rate(sent.saturating_sub(received)))]
}

/// The guest sleeps on interrupts and reads only headers, like one that drops with XDP.
fn software(host: &Host, options: &str, senders: u16) -> [(&'static str, f64); 2] {
    let backend = Backend::start(host, options);
    let mut guest = Guest::with(&backend, Driver { copied: 12, ..Driver::default() });
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| send(TAP, senders));
        while guest.rx[0].receive_within(Duration::from_millis(100)).is_some()
            || !sender.is_finished()
        {}
        sender.join().unwrap()
    });
    metrics(sent, guest.rx[0].frames)
}

fn case(guest: &str, senders: u16) -> String {
    format!("{guest} guest, {senders} sender{}", if senders == 1 { "" } else { "s" })
}

pub fn measure(run: &mut Run<'_>) {
    // With one sender the differences are small beside the noise, so it has more repeats.
    for senders in run.repeats(15).flat_map(|repeat| if repeat < 5 { 1..=2 } else { 1..=1 }) {
        let case = case("software", senders);
        for (name, mover) in MOVERS.into_iter().chain([FLAG_ALONE]) {
            if let (Mover::Backend(options), true) = (mover, run.wants(&case, name)) {
                run.record(&case, name, &isolated(|host| software(host, options, senders)));
            }
        }
    }
    isolated(|host| {
        let cases = [1, 2].map(|senders| case("real", senders));
        let mut contestants = run.boot(host, &cases, RECEIVED, &MOVERS);
        for (case, senders) in run.repeats(5).flat_map(|_| cases.iter().zip(1..)) {
            for contestant in &mut contestants {
                if run.wants(case, contestant.name) {
                    let (sent, received) = contestant
                        .turn(host, |vm, device| traffic::count(vm, || send(device, senders)));
                    run.record(case, contestant.name, &metrics(sent, received));
                }
            }
        }
    });
}
