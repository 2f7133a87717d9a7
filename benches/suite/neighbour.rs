//! What a dead or slow guest costs a healthy one, when one UDP socket serves both.

use std::time::Duration;

use rig::{Behaviour, Host, Neighbours};

use crate::Run;

pub const THROUGH: &str = "% to the healthy guest";
pub const BEHAVIOURS: [(&str, Behaviour); 3] = [
    ("dead", Behaviour::Dead),
    ("a frame each 1.9 s", Behaviour::Crawls(Duration::from_millis(1900))),
    ("10 ms each second", Behaviour::Bursts(Duration::from_secs(1))),
];

/// Datagrams, one each millisecond: for twice the default `--stall-timeout`, and then those that
/// count.
const LEAD: u32 = 4000;
const COUNTED: u32 = 4000;

fn through(host: &Host, options: &str, behaviour: Behaviour) -> f64 {
    let mut pair = Neighbours::start(host, options);
    pair.run(behaviour, LEAD);
    100.0 * f64::from(pair.run(behaviour, COUNTED)) / f64::from(COUNTED)
}

pub fn measure(run: &mut Run<'_>) {
    for (case, behaviour) in run.repeats(1).flat_map(|_| BEHAVIOURS) {
        for (name, options) in [("backend", ""), ("stall-timeout off", "--stall-timeout off")] {
            if run.wants(case, name) {
                let share = Host::isolated(|host| through(host, options, behaviour));
                run.record(case, name, &[(THROUGH, share)]);
            }
        }
    }
}
