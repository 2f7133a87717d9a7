//! How well a limit on the rate is kept under a flood, and what a limited card costs.

use std::thread;
use std::time::{Duration, Instant};

use rig::{Backend, Driver, Guest, Host, TAP, Wire, frame};

use crate::Run;

pub const ERROR: &str = "% off the limit";
pub const DIRECTIONS: [&str; 2] = ["to-guest", "from-guest"];
/// With the bits a second that each comes to.
pub const LIMITS: [(&str, f64); 7] = [
    ("1mbit", 1e6),
    ("10mbit", 1e7),
    ("100mbit", 1e8),
    ("1gbit", 1e9),
    ("4mbit,1kpps", 4e6),
    ("40mbit,1kpps", 8e3 * LEN as f64),
    ("1gbit,50kpps,20kseg", 16e4 * LEN as f64),
];

const LEN: usize = 1514;
const WARM_UP: Duration = Duration::from_millis(200);
const DURATION: Duration = Duration::from_millis(1500);

/// The rate in bits a second of the frames that `next` waits for, and the backend's share of a CPU.
fn watch(backend: &Backend, mut next: impl FnMut()) -> (f64, f64) {
    let mut count = |duration| {
        let start = Instant::now();
        let frames =
            std::iter::repeat_with(&mut next).take_while(|()| start.elapsed() < duration).count()
                + 1;
        (frames, start.elapsed().as_secs_f64())
    };
    count(WARM_UP);
    let cpu = backend.cpu_time();
    let (frames, time) = count(DURATION);
    ((8 * LEN * frames) as f64 / time, (backend.cpu_time() - cpu).as_secs_f64() / time)
}

fn limited(host: &Host, direction: &str, limit: &str) -> (f64, f64) {
    let backend = Backend::start(host, &format!("--rate-{direction} {limit}"));
    let mut guest = Guest::with(&backend, Driver { copied: 12, ..Driver::default() });
    if direction == "from-guest" {
        let (frame, tx) = (frame::build(1, 0, LEN), &mut guest.tx[0]);
        (0..tx.queue.size).for_each(|_| tx.send(&frame));
        return watch(&backend, || tx.send(&frame));
    }
    thread::scope(|scope| {
        let flood =
            scope.spawn(|| Wire::sender(TAP).flood(1, &[LEN], None, 2 * WARM_UP + DURATION));
        let figures = watch(&backend, || _ = guest.rx[0].receive());
        backend.set("--rate-to-guest off");
        while guest.rx[0].receive_within(WARM_UP).is_some() || !flood.is_finished() {}
        figures
    })
}

pub fn measure(run: &mut Run<'_>) {
    for (_, direction, (limit, bits)) in itertools::iproduct!(run.repeats(3), DIRECTIONS, LIMITS) {
        if run.wants(direction, limit) {
            let (rate, cpu) = Host::isolated(|host| limited(host, direction, limit));
            let error = 100.0 * (rate / bits - 1.0).abs();
            run.record(
                direction,
                limit,
                &[("Mbit/s", rate / 1e6), (ERROR, error), ("% of a CPU", 100.0 * cpu)],
            );
        }
    }
}
