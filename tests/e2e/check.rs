//! The `check` command, and the same findings in the start-up log.

use std::process::Command;

use rig::KernelFeature::Backpressure;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Host, TAP};
use serde_json::Value;

use crate::common::{as_nobody, run};

once!(
    a_healthy_backend_has_no_findings_and_nothing_is_changed[Backpressure],
    each_setting_is_found_by_both_and_mended_by_its_fix[Backpressure],
    unsuitable_devices_and_hosts_are_found[Backpressure],
    a_queue_that_another_process_never_reads_is_found,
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

fn a_healthy_backend_has_no_findings_and_nothing_is_changed(host: &Host) {
    let findings = |tap| {
        let (code, mut findings) = check(Backend::command(), tap);
        findings.retain(|(id, _)| id != "no_io_uring");
        (code, findings)
    };
    let _backend = Backend::start(host, "--queue-pairs 3");
    let state = || host.sh("ip -d link; tc qdisc; cat /sys/class/net/tap0/tun_flags");
    let before = state();
    assert_eq!([findings(TAP), findings("absent")], [(0, Vec::new()), (0, Vec::new())]);
    assert_eq!(state(), before);
    assert!(
        run(&mut Backend::command(), "check --tap tap0").1.ends_with("tap0: backpressure works\n")
    );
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
        ("true", 0, "long_ring", "up to 1000 frames wait"),
    ] {
        host.sh(&format!("ip tuntap add tap0 mode tap; ip link set tap0 up; {damage}"));
        let backend = Backend::start(host, "");
        let fix = expect(Backend::command(), TAP, code, id);
        assert!(
            backend.log().lines().any(|line| line.contains(words) && line.ends_with(&fix)),
            "{fix}"
        );
        if let Some(command) = fix.strip_prefix("sudo ") {
            host.sh(command.split(',').next().unwrap());
            assert!(check(Backend::command(), TAP).1.iter().all(|(other, _)| other != id));
        }
        drop(backend);
        host.sh("ip link del tap0");
    }
}

fn unsuitable_devices_and_hosts_are_found(host: &Host) {
    let _macvtap = crate::attach::macvtap(host);
    expect(Backend::command(), "macvtap0", 1, "macvtap");
    expect(Backend::command(), "lo", 1, "not_a_tap");
    let _backend = Backend::start(host, "--backpressure off");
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
