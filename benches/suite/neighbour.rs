//! What a guest that ails costs a healthy one, when one UDP socket serves both.

use std::time::Duration;

use rig::{Ailment, Host, Neighbours};

use crate::Run;

pub const THROUGH: &str = "% to the healthy guest";
pub const AILMENTS: [(&str, Ailment); 3] = [
    ("dead", Ailment::Dead),
    ("a frame each 1.9 s", Ailment::Crawls(Duration::from_millis(1900))),
    ("10 ms each second", Ailment::Fits(Duration::from_secs(1))),
];

/// Datagrams, one each millisecond: for twice the default `--stall-timeout`, and then those that count.
const LEAD: u32 = 4000;
const COUNTED: u32 = 4000;

fn through(host: &Host, options: &str, ailment: Ailment) -> f64 {
    let mut pair = Neighbours::start(host, options);
    pair.run(ailment, LEAD);
    100.0 * f64::from(pair.run(ailment, COUNTED)) / f64::from(COUNTED)
}

pub fn measure(run: &mut Run<'_>) {
    for (case, ailment) in run.repeats(1).flat_map(|_| AILMENTS) {
        for (name, options) in [("backend", ""), ("stall-timeout off", "--stall-timeout off")] {
            if run.wants(case, name) {
                let share = Host::isolated(|host| through(host, options, ailment));
                run.record(case, name, &[(THROUGH, share)]);
            }
        }
    }
}
