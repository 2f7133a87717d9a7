//! Many backends in one scrape, and the rules that watch them.

use std::collections::BTreeSet;

use nix::sys::signal::SIGCONT;
use rig::{Backend, Driver, Guest, Host};
use serde_json::Value;

use crate::cli::stats::assert_valid;
use crate::support::common::{plug, run};
use crate::support::tools::{PROMTOOL, Tool, fetched};

once!(
    a_dead_or_hung_backend_costs_only_its_own_series[Tool::Promtool],
    backends_with_taps_of_one_name_are_told_apart[Tool::Promtool],
    the_alerts_fire_and_use_real_metrics[Tool::Promtool],
);

fn scrape(host: &Host, args: &str) -> String {
    let (code, output) =
        run(Backend::command().current_dir(host.path("")), &format!("stats {args}"));
    assert_eq!(code, 0);
    output
}

/// A busy machine may miss a backend in one scrape.
fn scrape_with(host: &Host, args: &str, up: usize) -> String {
    rig::wait_for("all answer", || {
        Some(scrape(host, args)).filter(|metrics| metrics.matches("tap_info{").count() == up)
    })
}

fn a_dead_or_hung_backend_costs_only_its_own_series(host: &Host) {
    let [well, other, mut dead, hung] =
        ["well", "other", "dead", "hung"].map(|tap| Backend::start_on(host, tap, ""));
    let _guest = Guest::connect(&well);
    dead.kill();
    hung.freeze();
    let metrics = scrape_with(host, "--prometheus --socket-path .", 2);
    assert_valid(&metrics);
    for (name, up) in [("well", 1), ("other", 1), ("dead", 0), ("hung", 0)] {
        assert!(
            metrics.contains(&format!("\nvhost_user_tap_up{{socket=\"./{name}.sock\"}} {up}\n")),
            "{metrics}"
        );
        assert_eq!(metrics.contains(&format!("tap=\"{name}\"")), up == 1);
    }
    assert!(metrics.contains(concat!("version=\"", env!("CARGO_PKG_VERSION"), "\"")));

    let lines = scrape(host, "--json --socket-path absent --socket-path hung.sock");
    let up = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["up"].clone());
    assert_eq!(Vec::from_iter(up), [false, false]);
    assert!(scrape(host, "--socket-path .").contains("./dead.sock: down"));
    hung.signal(SIGCONT);
    assert_eq!(other.stats().get("/control/connections"), 0);
    assert_eq!(host.sh("ss --no-header --listening --tcp --udp"), "");
}

fn backends_with_taps_of_one_name_are_told_apart(host: &Host) {
    let here = Backend::start(host, "");
    Host::isolated(|elsewhere| {
        let there = Backend::start(elsewhere, "");
        let args = format!(
            "--prometheus --socket-path {} {}",
            here.socket.display(),
            there.socket.display()
        );
        let metrics = scrape_with(elsewhere, &args, 2);
        assert_valid(&metrics);
        let samples =
            Vec::from_iter(metrics.lines().filter_map(|line| Some(line.split_once("} ")?.0)));
        assert_eq!(BTreeSet::from_iter(&samples).len(), samples.len());
    });
}

fn the_alerts_fire_and_use_real_metrics(host: &Host) {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/alerts.yml");
    host.run([fetched(PROMTOOL).to_str().unwrap(), "test", "rules", tests]);
    let (_backend, _, _guest) = plug(host, "", Driver::default());
    host.sh("ip link add br0 type bridge; ip link set tap0 master br0");
    let metrics = scrape_with(host, "--prometheus --socket-path .", 1);
    let words = include_str!("../../../packaging/alerts.yml")
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let used = Vec::from_iter(words.filter(|word| word.starts_with("vhost_user_tap_")));
    assert!(
        used.len() > 5 && used.iter().all(|name| metrics.contains(&format!("\n{name}{{"))),
        "{used:?}"
    );
}
