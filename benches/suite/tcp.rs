//! iperf3 into and out of a real guest.

use qemu_guest::GUEST;
use rig::Host;
use serde_json::Value;

use crate::Run;
use crate::contestant::Mover;

pub const RATE: &str = "Gbit/s";

const MOVERS: [(&str, Mover); 5] = [
    ("backend", Mover::Backend("")),
    ("QEMU tap", Mover::QemuTap(true)),
    ("backend, off", Mover::Backend("--backpressure off")),
    ("pinned", Mover::Backend("--cpus 1")),
    ("pinned, off", Mover::Backend("--cpus 1 --backpressure off")),
];

pub fn measure(run: &mut Run<'_>) {
    let runs: Vec<_> = [("in", ""), ("out", "--reverse")]
        .iter()
        .flat_map(|way| [1, 4, 8].map(|streams| (way, streams)))
        .collect();
    let cases: Vec<_> = runs
        .iter()
        .map(|((way, _), streams)| {
            format!("{way}, {streams} stream{}", if *streams == 1 { "" } else { "s" })
        })
        .collect();
    Host::isolated(|host| {
        let mut contestants = run.boot(host, &cases, RATE, &MOVERS);
        for (case, ((_, flag), streams)) in run.repeats(5).flat_map(|_| cases.iter().zip(&runs)) {
            for contestant in &mut contestants {
                if run.wants(case, contestant.name) {
                    let output = contestant.turn(host, |vm, _| {
                        vm.sh("until netstat -ltn | grep -q :5201 && ! netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done");
                        host.sh(&format!("iperf3 --json --client {GUEST} --time 1 --parallel {streams} {flag}"))
                    });
                    let end = &serde_json::from_str::<Value>(&output).unwrap()["end"];
                    let rate =
                        end["sum_received"]["bits_per_second"].as_f64().expect(&output) / 1e9;
                    let retransmits = end["sum_sent"]["retransmits"].as_f64().unwrap();
                    run.record(
                        case,
                        contestant.name,
                        &[(RATE, rate), ("retransmits", retransmits)],
                    );
                }
            }
        }
    });
}
