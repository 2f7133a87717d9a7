//! What the built-in queue costs a real guest under a flood, and whose CPU time that is.

use std::thread;
use std::time::{Duration, Instant};

use qemu_guest::{Qemu, traffic};
use rig::{Host, Wire, frame, lab, sys};

use crate::Run;
use crate::contestant::Contestant;
use crate::delay::{RATE, WITHOUT_FLAG};

const DURATION: Duration = Duration::from_secs(2);
/// Frames a second: more than an emulated guest takes, and far less than the sender can.
const PACE: u32 = 250_000;

pub struct Case {
    pub name: &'static str,
    /// Without it the sender takes all the CPU time that it can get.
    pace: Option<u32>,
    /// QEMU has CPU 0 to itself, and the worker and the sender share CPU 1.
    pinned: bool,
}

pub const CASES: [Case; 3] = [
    Case { name: "shared CPUs", pace: None, pinned: false },
    Case { name: "shared CPUs, paced", pace: Some(PACE), pinned: false },
    Case { name: "guest's own CPU, paced", pace: Some(PACE), pinned: true },
];

fn flood(host: &Host, contestant: &mut Contestant, case: &Case) -> Vec<(&'static str, f64)> {
    let backend = contestant.backend.take().expect("a backend");
    let [guest_cpus, host_cpus] = if case.pinned { [0..1, 1..2] } else { [0..2, 0..2] };
    backend.pin(host_cpus.clone());
    let metrics = contestant.turn(host, |vm, device| {
        vm.process.pin(guest_cpus);
        let sender = || {
            sys::pin(host_cpus);
            let start = Instant::now();
            let pace = case.pace.map(|pace| lab::scaled(pace.into()).try_into().unwrap());
            let sent = Wire::sender(device).flood(1, &[frame::MIN], pace, DURATION);
            (sent as f64, start.elapsed().as_secs_f64(), sys::thread_cpu_time())
        };
        vm.sh("pidof agent || agent deaf");
        let before = [backend.cpu_time(), vm.process.cpu_time()];
        let ((sent, seconds, sender), received) =
            traffic::count(vm, || thread::scope(|scope| scope.spawn(sender).join().unwrap()));
        let [worker, guest] = [backend.cpu_time() - before[0], vm.process.cpu_time() - before[1]];
        let each = |time: Duration, frames: f64| time.as_secs_f64() * 1e6 / frames;
        vec![
            (RATE, received as f64 / seconds / 1e3),
            ("k sent/s", sent / seconds / 1e3),
            ("backend us/frame", each(worker, received as f64)),
            ("QEMU us/frame", each(guest, received as f64)),
            ("sender us/frame", each(sender, received as f64)),
        ]
    });
    contestant.backend = Some(backend);
    metrics
}

pub fn measure(run: &mut Run<'_>) {
    Host::isolated(|host| {
        let names = CASES.map(|case| case.name);
        let mut contestants = run.boot(host, &Qemu::Ten.into(), &names, RATE, &WITHOUT_FLAG);
        for case in run.repeats(5).flat_map(|_| &CASES) {
            for contestant in &mut contestants {
                if run.wants(case.name, contestant.name) {
                    let metrics = flood(host, contestant, case);
                    run.record(case.name, contestant.name, &metrics);
                }
            }
        }
    });
}
