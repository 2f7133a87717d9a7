//! The `stats` command.

use std::io::Write;
use std::process::{Command, Stdio};

use rig::KernelFeature::{Backpressure, FqCodel};
use rig::frame::{self, Checker};
use rig::{Backend, Driver, Guest, Host, Process, Stats, TAP, Wire};

use crate::support::common::{plug, run};
use crate::support::tools::{PROMTOOL, Tool, fetched};

once!(
    the_table_shows_the_whole_path,
    json_has_the_kernels_drops_and_backlog[Backpressure],
    prometheus_accepts_the_metrics_of_an_oddly_named_tap[Tool::Promtool],
    watch_shows_rates,
    watch_prints_one_object_a_line,
    the_marks_of_all_queues_are_summed_up[Backpressure, FqCodel],
    older_drops_are_told_apart,
    without_a_backend_it_says_so,
);

pub fn stats(backend: &Backend, options: &str) -> String {
    let (code, output) =
        run(Backend::command().args(["stats", "--socket-path"]).arg(&backend.socket), options);
    assert_eq!(code, 0);
    output
}

/// 100 frames of 200 bytes received, 7 sent, and one runt dropped.
fn traffic(wire: &Wire, guest: &mut Guest) {
    wire.send_flow(1, 0..100, 200);
    guest.rx[0].expect(&mut Checker::default(), 100);
    (0..7).for_each(|number| guest.tx[0].send(&frame::build(1, number, 60)));
    guest.tx[0].send(&[0; 5]);
    guest.tx[0].drain();
}

fn the_table_shows_the_whole_path(host: &Host) {
    let (backend, wire, mut guest) =
        plug(host, "--txqueuelen 500 --qdisc pfifo --io plain", Driver::default());
    traffic(&wire, &mut guest);
    host.sh("ip link add br0 type bridge; ip link set tap0 mtu 1400 master br0");
    let table = stats(&backend, "");
    let row = |name| {
        table
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|row| row.first() == Some(&name))
    };
    assert_eq!(row("rx0").unwrap()[1..6], ["100", "100", "20000", "0", "0"]);
    assert_eq!(row("tx0").unwrap()[1..5], ["7", "7", "420", "1"]);
    for text in [
        "io plain",
        "up, carrier, mtu 1400, on br0 (disabled)",
        "VERSION_1",
        "pfifo: backlog 0 frames",
        "tap0: ring of 500",
        "tx0 dropped 1: runt",
    ] {
        assert!(table.contains(text), "{table}");
    }
}

fn json_has_the_kernels_drops_and_backlog(host: &Host) {
    let (backend, wire, _guest) = plug(host, "", crate::support::common::without_buffers());
    host.sh("tc qdisc replace dev tap0 root pfifo limit 10");
    wire.send_flow(1, 0..1000, 100);
    backend.expect_asleep();
    let json = Stats(serde_json::from_str(&stats(&backend, "--json")).unwrap());
    let tc: serde_json::Value =
        serde_json::from_str(&host.sh("tc -s -j qdisc show dev tap0")).unwrap();
    for (ours, theirs) in [
        ("drops", "drops"),
        ("requeues", "requeues"),
        ("backlog_frames", "qlen"),
        ("backlog_bytes", "backlog"),
    ] {
        assert_eq!(tc[0][theirs], json.get(&format!("/tap/qdisc/{ours}")));
    }
    assert!(json.get("/tap/qdisc/drops") > 800 && json.sum("rx/held") == 64);
}

fn prometheus_accepts_the_metrics_of_an_oddly_named_tap(host: &Host) {
    let name = r#"a"b\c"#;
    let backend = Backend::start_on(host, name, "--txqueuelen 500 --queue-pairs 2");
    let mut guest = Guest::connect(&backend);
    traffic(&Wire::duplex(name), &mut guest);
    let metrics = stats(&backend, "--prometheus");
    for line in [
        r#"vhost_user_tap_frames_total{tap="a\"b\\c",pair="0",direction="rx"} 100"#,
        r#"vhost_user_tap_dropped_frames_total{tap="a\"b\\c",pair="0",direction="tx",reason="runt"} 1"#,
        r#"vhost_user_tap_batch_frames_sum{tap="a\"b\\c",pair="0",direction="tx"} 8"#,
    ] {
        assert!(metrics.lines().any(|other| other == line), "{metrics}");
    }
    assert_valid(&metrics);
}

pub fn assert_valid(metrics: &str) {
    let mut promtool = Command::new(fetched(PROMTOOL))
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());
}

fn watch_shows_rates(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let mut command = Backend::command();
    let watch = Process::spawn(
        command.args(["stats", "--watch", "--socket-path"]).arg(&backend.socket),
        host.path("watch"),
    );
    let last_rate = || {
        let log = watch.log();
        let row = log.lines().rfind(|line| line.trim_start().starts_with("rx0"))?;
        row.split_whitespace().nth(1)?.strip_suffix("/s")?.parse::<u64>().ok()
    };
    rig::wait_until("the rate rises", || {
        guest.exchange(&wire, 60);
        last_rate() > Some(0)
    });
    rig::wait_until("the rate falls", || last_rate() == Some(0));
}

fn without_a_backend_it_says_so(host: &Host) {
    crate::cli::start_up::refuses(
        host,
        &mut Backend::command(),
        "stats --socket-path s",
        1,
        &["no backend answers on s.stats"],
    );
}

fn watch_prints_one_object_a_line(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let mut command = Backend::command();
    command.args(["stats", "--watch", "--json", "--socket-path"]).arg(&backend.socket);
    let watch = Process::spawn(&mut command, host.path("watch"));
    watch.expect_log("}\n");
    traffic(&wire, &mut guest);
    rig::wait_until("a line has the frames", || {
        let log = watch.log();
        let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.any(|line| Stats(serde_json::from_str(line).unwrap()).sum("rx/frames") == 100)
    });
}

fn the_marks_of_all_queues_are_summed_up(host: &Host) {
    let (backend, _, mut guest) = plug(
        host,
        "--queue-pairs 2 --qdisc fq_codel",
        Driver { pairs: 2, ..crate::support::common::without_buffers() },
    );
    host.sh("for queue in 1 2; do tc qdisc replace dev tap0 parent 1:$queue fq_codel limit 400 ce_threshold 1us; done");
    let wire = Wire::sender(TAP).unlimited();
    for flow in 0..2000 {
        let mut frame = frame::build(flow % 40, 0, 60);
        // ECT(0). Nothing here reads the checksum.
        frame[15] = 2;
        wire.send_all(&[frame]);
    }
    guest.rx.iter_mut().for_each(rig::Rx::refill);
    let json = backend.wait_until("the qdiscs are empty", |stats| {
        guest.rx.iter_mut().for_each(|rx| while rx.try_receive().is_some() {});
        stats.sum("rx/frames") + stats.losses() == 2000
    });
    let tc: Vec<serde_json::Value> =
        serde_json::from_str(&host.sh("tc -s -j qdisc show dev tap0")).unwrap();
    let sum = |field: &str| tc.iter().filter_map(|qdisc| qdisc[field].as_u64()).sum::<u64>();
    let expected = [sum("ecn_mark") + sum("ce_mark"), sum("drop_overlimit")];
    assert_eq!([json.get("/tap/qdisc/marks"), json.get("/tap/qdisc/overflows")], expected);
    assert!(
        !expected.contains(&0) && stats(&backend, "").contains(&format!("marked {}", expected[0]))
    );
}

fn older_drops_are_told_apart(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap");
    for (before, words) in
        [(0, "dropped 7 towards the guest (7 shed)"), (7, "earlier    dropped 7 towards a guest")]
    {
        let mut backend = Backend::start(host, "--stall-timeout 50ms");
        let (_guest, wire) =
            (Guest::with(&backend, crate::support::common::without_buffers()), Wire::sender(TAP));
        wire.send_flow(1, 0..1, 60);
        backend.wait_until("it stalls", Stats::is_stalled);
        wire.send_flow(1, 0..7, 60);
        backend.upgrade(host, "");
        let table = stats(&backend, "");
        assert!(table.contains(words) && table.contains("dropped 7 towards the guest"), "{table}");
        assert_eq!(backend.stats().get("/tap/tx_dropped_earlier"), before);
    }
}
