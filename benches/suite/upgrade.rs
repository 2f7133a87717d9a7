//! The pause of a take-over: the longest delay of any frame in a steady stream to the guest.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rig::{Backend, Driver, Guest, Host, TAP, Wire, frame};

use crate::Run;

pub const PAUSE: &str = "pause ms";
pub const CASES: [(&str, usize); 2] = [("1 pair", 1), ("8 pairs", 8)];

const INTERVAL: Duration = Duration::from_millis(20);

/// Each take-over's, and that of as long a time without one.
fn pauses(host: &Host, pairs: usize, count: usize) -> Vec<[f64; 2]> {
    let options = format!("--queue-pairs {pairs}");
    let mut backend = Backend::start(host, &options);
    let mut guest = Guest::with(&backend, Driver { pairs, ..Driver::default() });
    guest.enable(1);
    let (done, longest) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            let wire = Wire::sender(TAP);
            for number in (0..10_000_000).take_while(|_| !done.load(Relaxed)) {
                wire.send_flow(1, number..number + 1, frame::MIN);
                thread::sleep(Duration::from_micros(50));
            }
        });
        scope.spawn(|| {
            while let Some(received) = guest.rx[0].receive_within(50 * INTERVAL) {
                longest.fetch_max(
                    frame::age(received.frame()).as_micros().try_into().unwrap(),
                    Relaxed,
                );
            }
        });
        let after_a_spell = || {
            thread::sleep(INTERVAL);
            longest.swap(0, Relaxed) as f64 / 1e3
        };
        let turn = |_| {
            let quiet = after_a_spell();
            backend.upgrade(host, &options);
            [after_a_spell(), quiet]
        };
        let pauses = (0..count).map(turn).collect();
        done.store(true, Relaxed);
        pauses
    })
}

pub fn measure(run: &mut Run<'_>) {
    for (case, pairs) in CASES {
        let count = if run.wants(case, "take-over") { run.repeats(100).len() } else { continue };
        for [pause, quiet] in Host::isolated(|host| pauses(host, pairs, count)) {
            run.record(case, "take-over", &[(PAUSE, pause)]);
            run.record(case, "none", &[(PAUSE, quiet)]);
        }
    }
}
