//! Cards by their names, the line for each, and the delay that `stats` shows.

use std::time::Duration;

use rig::KernelFeature::Backpressure;
use rig::frame::Checker;
use rig::{Backend, Driver, Host, TAP, Wire, holds_within, wait_until};

use crate::support::common::{plug, run, without_buffers};

once!(
    each_command_takes_a_name_and_stats_lists_all,
    the_histogram_has_the_time_that_frames_have_waited,
    an_idle_card_shows_no_delay_that_its_frames_never_had,
    a_backlog_in_the_qdisc_gets_an_estimate[Backpressure],
);

fn ask(args: &str) -> (i32, String) {
    run(&mut Backend::command(), args)
}

/// The frames that have waited for over 131 ms, and all.
fn long_waits(backend: &Backend) -> [u64; 2] {
    let stats = backend.stats();
    let bucket = |index| stats.get(&format!("/pairs/0/rx/delay_buckets/{index}"));
    [14, 0].map(|first| (first..21).map(bucket).sum())
}

fn each_command_takes_a_name_and_stats_lists_all(host: &Host) {
    host.sh("mount -t tmpfs none /run");
    assert_eq!(ask("stats").1.lines().count(), 1);
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    let _idle = Backend::start_on(host, "tap1", "");
    guest.exchange(&wire, 60);
    guest.tx[0].send(&[0; 5]);
    guest.tx[0].drain();

    let list = ask("stats").1;
    let rows = Vec::from_iter(list.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!([rows[1][0], rows[1][2], rows[1][7]], [TAP, "running", "1"], "{list}");
    assert_eq!(rows[2][..3], ["tap1", "-", "no-vm"]);
    assert_eq!(ask("stats --json").1.lines().count(), 2);

    assert_eq!(ask("set tap0 --rate-to-guest 7mbit").0, 0);
    assert_eq!(backend.stats().0["modes"]["rate_to_guest"], "7mbit:10ms");
    assert!(ask("stats tap0").1.contains("7mbit") && !ask("stats tap1").1.contains("7mbit"));
    assert_eq!(ask("check tap0"), ask("check --tap tap0"));
    for command in ["stats", "check", "set --rate-to-guest off"] {
        assert_eq!(ask(&format!("{command} tap2")), (1, String::new()));
    }
}

fn the_histogram_has_the_time_that_frames_have_waited(host: &Host) {
    for options in ["", "--aqm fq-codel"] {
        let (backend, wire, mut guest) = plug(host, options, without_buffers());
        wire.send_flow(1, 0..33, 60);
        backend.wait_until("they are read", |stats| stats.sum("rx/held") == 33);
        assert!(!holds_within(Duration::from_millis(200), || long_waits(&backend) != [0, 0]));
        guest.rx[0].refill();
        guest.rx[0].expect(&mut Checker::default(), 33);
        wire.send_flow(1, 33..34, 60);
        wait_until("they are counted", || long_waits(&backend) == [33, 33]);
        let metrics = ask("stats tap0 --prometheus").1;
        assert!(metrics.contains(r#"delay_seconds_bucket{tap="tap0",pair="0",le="0.131072"} 0"#));
        assert!(!ask("stats tap0").1.contains("median -"));
    }
}

fn an_idle_card_shows_no_delay_that_its_frames_never_had(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver { refill_at: 1, ..Driver::default() });
    for _ in 0..4 {
        guest.exchange(&wire, 60);
        backend.expect_asleep();
    }
    let [long, all] = long_waits(&backend);
    assert!(all >= 3 && long < 3, "{long} of {all}");
}

fn a_backlog_in_the_qdisc_gets_an_estimate(host: &Host) {
    let (_backend, _, _guest) =
        plug(host, "--rate-to-guest 20pps --rx-limit off", Driver::default());
    Wire::sender(TAP).unlimited().send_flow(1, 0..1500, 60);
    wait_until("there is an estimate", || {
        let table = ask("stats tap0").1;
        let Some((_, rest)) = table.split_once("after about ") else { return false };
        let seconds =
            rest.split_once("s in the qdisc").and_then(|(number, _)| number.parse::<f64>().ok());
        seconds.is_some_and(|seconds| (40.0..120.0).contains(&seconds))
    });
}
