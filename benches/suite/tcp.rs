//! iperf3 into and out of a real guest.

use qemu_guest::{Config, Iommu, Qemu, traffic};
use rig::Host;
use serde_json::Value;

use crate::contestant::Mover;
use crate::polling::beside_busy_threads;
use crate::{Run, coalesce};

pub const RATE: &str = "Gbit/s";
/// Four threads spin on the host's two CPUs meanwhile.
pub const LOADED: &str = ", loaded host";

const MOVERS: [(&str, Mover); 8] = [
    ("backend", Mover::Backend("")),
    ("QEMU tap", Mover::QemuTap(true)),
    (coalesce::OFF.0, Mover::Backend(coalesce::OFF.1)),
    ("busy-poll off", Mover::Backend("--busy-poll off")),
    ("passt", Mover::Passt),
    ("backend, off", Mover::Backend("--backpressure off")),
    ("pinned", Mover::Backend("--cpus 1")),
    ("pinned, off", Mover::Backend("--cpus 1 --backpressure off")),
];

const WITHOUT_OFFLOADS: [(&str, Mover); 5] = [
    MOVERS[0],
    (coalesce::ON, Mover::Backend(coalesce::OPTION)),
    MOVERS[2],
    MOVERS[1],
    ("vhost-net", Mover::VhostNet(true)),
];

pub fn measure(run: &mut Run<'_>) {
    contest(run, &Qemu::Ten.into(), "", &[1, 8], &MOVERS);
    contest(run, &Qemu::Ten.into(), LOADED, &[1], &MOVERS[..5]);
    contest(run, &Config::without_offloads(Qemu::Ten), ", no offloads", &[1], &WITHOUT_OFFLOADS);
}

/// The same behind an IOMMU, beside a card without one.
pub fn measure_iommu(run: &mut Run<'_>) {
    for (iommu, label) in
        [(Iommu::None, ", no IOMMU"), (Iommu::Static, ", static"), (Iommu::Strict, ", strict")]
    {
        contest(run, &Config { iommu, ..Qemu::Ten.into() }, label, &[1], &MOVERS[..2]);
    }
}

fn contest(
    run: &mut Run<'_>,
    config: &Config,
    label: &str,
    streams: &[u8],
    movers: &[(&'static str, Mover)],
) {
    let runs = Vec::from_iter(itertools::iproduct!([("in", ""), ("out", "--reverse")], streams));
    let cases: Vec<_> = runs
        .iter()
        .map(|((way, _), streams)| {
            format!("{way}, {streams} stream{}{label}", if **streams == 1 { "" } else { "s" })
        })
        .collect();
    Host::isolated(|host| {
        let mut contestants = run.boot(host, config, &cases, RATE, movers);
        for (case, ((_, flag), streams)) in run.repeats(12).flat_map(|_| cases.iter().zip(&runs)) {
            for contestant in &mut contestants {
                if run.wants(case, contestant.name) {
                    let address = contestant.address;
                    let output = contestant.turn(host, |vm, _| {
                        traffic::await_iperf(vm);
                        let iperf = format!(
                            "iperf3 --json --client {address} --time 1 --parallel {streams} {flag}"
                        );
                        beside_busy_threads(if label == LOADED { 4 } else { 0 }, || host.sh(&iperf))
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
