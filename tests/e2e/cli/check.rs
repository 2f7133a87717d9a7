//! The `check` command, and the same findings in the start-up log.

use std::process::Command;

use rig::KernelFeature::Backpressure;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, TAP, Wire, wait_until};
use serde_json::Value;

use crate::support::common::{as_nobody, plug, run, without_buffers};

once!(
    a_healthy_backend_has_no_findings_and_nothing_is_changed[Backpressure],
    each_setting_is_found_by_both_and_mended_by_its_fix[Backpressure],
    unsuitable_devices_and_hosts_are_found[Backpressure],
    a_queue_that_another_process_never_reads_is_found,
    a_backend_is_known_under_any_name_and_to_any_user[Backpressure],
    a_user_without_root_is_given_the_commands_for_root[Backpressure],
    a_tap_that_leads_nowhere_is_found[Backpressure],
    a_guest_that_takes_nothing_is_found[Backpressure],
    the_health_check_passes_only_a_card_that_works[Backpressure],
);

/// The exit code, and the fix of each finding by its id.
pub fn check(mut command: Command, tap: &str) -> (i32, Vec<(String, String)>) {
    let (code, output) = run(&mut command, &format!("check --json --tap {tap}"));
    let json: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(json["works"], code == 0);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    (
        code,
        json["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| (text(&finding["id"]), text(&finding["fix"])))
            .collect(),
    )
}

#[track_caller]
fn expect(command: Command, tap: &str, code: i32, id: &str) -> String {
    let (actual, findings) = check(command, tap);
    assert_eq!(actual, code, "{findings:?}");
    findings
        .iter()
        .find(|(other, _)| other == id)
        .unwrap_or_else(|| panic!("no {id} in {findings:?}"))
        .1
        .clone()
}

/// The ids of the findings that are about [`TAP`].
fn ids(command: Command) -> Vec<String> {
    check(command, TAP).1.into_iter().map(|(id, _)| id).filter(|id| id != "no_io_uring").collect()
}

fn verdict(tap: &str) -> String {
    run(&mut Backend::command(), &format!("check --tap {tap}")).1.lines().last().unwrap().into()
}

/// Runs the command in a fix.
fn mend(host: &Host, fix: &str) {
    host.sh(&fix[fix.find("sudo ").unwrap()..].split(", or ").next().unwrap().replace("sudo ", ""));
}

fn a_healthy_backend_has_no_findings_and_nothing_is_changed(host: &Host) {
    let (_backend, _, _guest) = plug(host, "--queue-pairs 3", Driver::default());
    host.sh("ip address add 192.0.2.1/24 dev tap0");
    let state = || host.sh("ip -d link; tc qdisc; cat /sys/class/net/tap0/tun_flags");
    let before = state();
    assert_eq!(ids(Backend::command()), [""; 0]);
    assert_eq!(verdict(TAP), "tap0: backpressure works");
    expect(Backend::command(), "tap9", 0, "no_device");
    assert_eq!(state(), before);
}

fn each_setting_is_found_by_both_and_mended_by_its_fix(host: &Host) {
    for (damage, code, id, words) in [
        ("tc qdisc replace dev tap0 root noqueue", 1, "noqueue", "has the qdisc noqueue"),
        ("ip link set tap0 txqueuelen 0", 1, "no_ring", "has txqueuelen 0"),
        (
            "ip link set tap0 txqueuelen 16; tc qdisc replace dev tap0 root pfifo_fast",
            0,
            "short_qdisc",
            "shrank with the ring to 16",
        ),
        (
            "ip link set tap0 txqueuelen 32; tc qdisc replace dev tap0 root pfifo limit 2000",
            0,
            "lossy_ring",
            "with a ring of 32 frames",
        ),
        ("ip link set tap0 txqueuelen 3; tc qdisc replace dev tap0 root pfifo limit 2000", 0, "lossy_ring", "a ring of 3 frames"),
        ("tc qdisc replace dev tap0 root pfifo limit 1", 0, "short_qdisc", "pfifo on tap0 (root) holds only 1 frames"),
        (
            "ip link set tap0 txqueuelen 64; tc qdisc replace dev tap0 root handle 1: htb default a
             for class in a b; do tc class add dev tap0 parent 1: classid 1:$class htb rate 1mbit; done",
            0,
            "short_qdisc",
            "holds only 64 frames, and drops bursts, as do 1 more",
        ),
        ("true", 0, "long_ring", "up to 1000 frames wait"),
    ] {
        host.sh(&format!("ip tuntap add tap0 mode tap; ip link set tap0 up; {damage}"));
        let backend = Backend::start(host, "");
        let fix = expect(Backend::command(), TAP, code, id);
        assert!(
            backend.log().lines().any(|line| line.contains(words) && line.ends_with(&fix)),
            "{fix}"
        );
        mend(host, &fix);
        assert!(!ids(Backend::command()).contains(&id.into()), "{fix}");
        drop(backend);
        host.sh("ip link del tap0");
    }
}

fn unsuitable_devices_and_hosts_are_found(host: &Host) {
    let _macvtap = crate::daemon::attach::macvtap(host);
    expect(Backend::command(), "macvtap0", 1, "macvtap");
    expect(Backend::command(), "lo", 1, "not_a_tap");
    let backend = Backend::start(host, "--backpressure off --txqueuelen 64");
    expect(Backend::command(), TAP, 1, "short_ring");
    let report = run(&mut Backend::command(), "check --json --tap tap0").1;
    assert!(report.contains(&format!("\"backend_pid\": {}", backend.pid())), "{report}");
    expect(Backend::command(), TAP, 1, "device_lacks_flag");

    let mut command = Backend::command();
    sys::forbid(&mut command, libc::SYS_io_uring_setup);
    expect(command, "absent", 0, "no_io_uring");

    host.sh("ip tuntap add theirs mode tap user 1; ip tuntap add ours mode tap user 65534");
    expect(as_nobody(host), "absent", 1, "no_permission");
    expect(as_nobody(host), "theirs", 1, "no_permission");
    expect(as_nobody(host), "ours", 0, "link_down");
    host.sh("chmod 600 /dev/net/tun");
    expect(as_nobody(host), "ours", 1, "no_tun_device");
}

fn a_queue_that_another_process_never_reads_is_found(host: &Host) {
    let _backend = Backend::start(host, "--queue-pairs 2");
    let queue = sys::open_tap(TAP, TAP_FLAGS | libc::IFF_MULTI_QUEUE | IFF_BACKPRESSURE);
    let mut command = Command::new("sleep");
    sys::pass(command.arg("600"), &queue);
    let holder = rig::Process::spawn(&mut command, host.path("holder"));
    drop(queue);

    let words = format!("another process holds 1 queue(s) of tap0 (sleep, pid {})", holder.pid());
    let (code, output) = run(&mut Backend::command(), "check --tap tap0");
    assert!(code == 1 && output.contains(&words), "{output}");
    drop(holder);
    assert!(!run(&mut Backend::command(), "check --tap tap0").1.contains("another process"));
}

fn a_backend_is_known_under_any_name_and_to_any_user(host: &Host) {
    let (program, socket) = (host.path("backend.new"), host.path("s"));
    std::os::unix::fs::symlink(Backend::command().get_program(), &program).unwrap();
    let mut command = Command::new(program);
    let _backend = Backend::spawn(
        host,
        command.args(["--tap", TAP, "--queue-pairs", "2", "--socket-path"]).arg(&socket),
        &socket,
    );
    assert_eq!(ids(Backend::command()), ["not_connected", "no_guest"]);
    expect(as_nobody(host), TAP, 0, "holder_unknown");
}

fn a_user_without_root_is_given_the_commands_for_root(host: &Host) {
    for (root, id) in
        [("true", "long_ring"), ("tc qdisc replace dev tap0 root handle 1: htb", "shared_qdisc")]
    {
        host.sh(&format!(
            "ip tuntap add tap0 mode tap multi_queue user 65534; ip link set tap0 up; {root}"
        ));
        let (socket, mut command) = (host.path("s"), as_nobody(host));
        command.args(["--tap", TAP, "--queue-pairs", "11", "--socket-path"]).arg(&socket);
        let backend = Backend::spawn(host, &mut command, &socket);
        let _guest = Guest::with(&backend, Driver { pairs: 11, ..Driver::default() });
        let fix = expect(as_nobody(host), TAP, 0, id);
        assert!(!fix.contains("--") && backend.log().contains(&fix), "{fix}");
        mend(host, &fix);
        assert!(!ids(as_nobody(host)).iter().any(|other| other == id || other.ends_with("qdisc")));
        assert_eq!(host.sh("tc qdisc show dev tap0").matches("limit 2000p").count(), 11);
        drop((_guest, backend));
        host.sh("ip link del tap0");
    }
}

fn a_tap_that_leads_nowhere_is_found(host: &Host) {
    let (_backend, _, _guest) = plug(host, "", Driver::default());
    assert!(verdict(TAP).ends_with("works, but frames do not reach a guest"));
    for (connect, undo) in [
        ("ip route add 192.0.2.2 dev tap0 table 7", "ip route flush table 7"),
        ("ip address add 192.0.2.1/32 dev tap0", "ip address flush tap0"),
    ] {
        assert_eq!(ids(Backend::command()), ["not_connected"]);
        host.sh(connect);
        assert_eq!(ids(Backend::command()), [""; 0]);
        host.sh(undo);
    }
    for damage in [
        "ip link add br0 type bridge; ip link set tap0 master br0",
        "bridge link set dev tap0 state 0",
        "ip link set br0 down type bridge stp_state 1 forward_delay 3000; ip link set br0 up",
    ] {
        host.sh(damage);
        mend(host, &expect(Backend::command(), TAP, 0, "port_not_forwarding"));
        wait_until("the port forwards", || ids(Backend::command()).is_empty());
    }
}

fn the_health_check_passes_only_a_card_that_works(host: &Host) {
    let codes = || {
        ["", "--strict"]
            .map(|mode| run(&mut Backend::command(), &format!("check --tap tap0 {mode}")).0)
    };
    assert_eq!(codes(), [0, 1]);
    host.sh(
        "ip tuntap add tap0 mode tap; ip link set tap0 up; ip address add 192.0.2.1/24 dev tap0",
    );
    assert_eq!(codes(), [0, 1]);
    let backend = Backend::start(host, "");
    assert_eq!(codes(), [0, 1]);
    let _guest = Guest::connect(&backend);
    assert_eq!((codes(), ids(Backend::command())), ([0, 0], vec!["long_ring".into()]));
    for damage in [
        "ip link set tap0 down",
        "ip link set tap0 up; tc qdisc replace dev tap0 root pfifo limit 5",
    ] {
        host.sh(damage);
        assert_eq!(codes(), [0, 1]);
    }
}

fn a_guest_that_takes_nothing_is_found(host: &Host) {
    let mut backend = Backend::start(host, "--stall-timeout 50ms");
    let mut guest = Guest::with(&backend, without_buffers());
    Wire::sender(TAP).send_flow(1, 0..1, 60);
    backend.wait_until("it stalls", rig::Stats::is_stalled);
    expect(Backend::command(), TAP, 0, "guest_stalled");
    guest.rx[0].refill();
    backend.wait_until("it resumes", |stats| !stats.is_stalled());
    assert_eq!(ids(Backend::command()), ["not_connected"]);
    backend.freeze();
    expect(Backend::command(), TAP, 0, "backend_silent");
    backend.kill();
}
