//! What the program says when it starts, when it cannot, and when it stops.

use std::fs;
use std::process::Command;

use rig::KernelFeature::Backpressure;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Guest, Host, Process, TAP, Wire};

use crate::support::common::as_nobody;

once!(
    a_bad_option_is_named_in_one_line,
    an_unusable_device_is_named_with_the_cure,
    an_inherited_queue_is_checked,
    only_a_stale_socket_is_replaced,
    sigterm_exits_cleanly_with_a_guest_connected,
    one_line_says_whether_backpressure_is_in_effect[Backpressure],
    rust_log_sets_the_level,
);

/// The program must end with `code` and a last line that has all of `words`, and leave no socket.
#[track_caller]
pub fn refuses(host: &Host, command: &mut Command, args: &str, code: i32, words: &[&str]) {
    command.current_dir(host.path("")).args(args.split_whitespace()).env("RUST_LOG", "error");
    let mut process = Process::spawn(command, host.path("refusal.log"));
    assert_eq!(process.wait().code(), Some(code));
    let log = process.log();
    assert!(log.lines().count() == 1 && words.iter().all(|word| log.contains(word)), "{log}");
    assert!(!host.path("s").exists() && !host.path("s.stats").exists());
}

fn a_bad_option_is_named_in_one_line(host: &Host) {
    for (args, words) in [
        ("", "--tap"),
        ("--tap tap0", "--socket-path"),
        ("--socket-path s --tap tap0 --batch 0", "1 to 64"),
        ("--socket-path s --tap tap0 --batch 65", "1 to 64"),
        ("--socket-path s --tap tap0 --queue-pairs 129", "1..=128"),
        ("--socket-path s --tap tap0 --txqueuelen 0", "--txqueuelen"),
        ("--socket-path s --tap tap0 --rx-limit 0", "auto, off"),
        ("--socket-path s --tap tap0 --stall-timeout 2", "500ms"),
        ("--socket-path s --tap tap0 --rate-to-guest 100mbps", "bytes to tc"),
        ("set --socket-path s", "--rate-to-guest"),
        ("--socket-path s --tap tap0 --busy-poll 2s", "1s"),
        ("--socket-path s --tap tap0 --backpressure maybe", "auto, on, off"),
        ("--socket-path s --tap tap0 --backpresure on", "--backpressure"),
        ("--socket-path s --tap tap0 --socket-group no-such-group", "no such group"),
        ("--socket-path s --tap a-name-of-16-bytes", "15 bytes"),
        ("--socket-path s --tap tap0 --tap-fd 3", "cannot be used with"),
        ("--socket-path s --tap-fd 3 --queue-pairs 2", "one for each"),
        ("--fd 3 --client --tap tap0", "--client"),
    ] {
        refuses(host, &mut Backend::command(), args, 2, &[words, "--help"]);
    }
}

fn an_unusable_device_is_named_with_the_cure(host: &Host) {
    host.sh("ip tuntap add tun0 mode tun; ip tuntap add single mode tap user 1; ip link add bridge0 type bridge");
    let (_busy, _macvtap) =
        (sys::open_tap("busy", TAP_FLAGS), crate::daemon::attach::macvtap(host));
    for (args, words) in [
        ("--tap tun0", ["tun0 is not a TAP", "another --tap"]),
        ("--tap bridge0", ["kind bridge", "another --tap"]),
        ("--tap lo", ["lo is not a TAP", "another --tap"]),
        ("--tap macvtap0", ["is a macvtap", "--tap-fd"]),
        ("--tap busy", ["busy is in use", "stop that one"]),
        ("--tap single --queue-pairs 2", ["single has one queue", "multi_queue"]),
        ("--tap tap0 --qdisc nonsense", ["no qdisc nonsense", "--qdisc"]),
        ("--tap tap0 --cpus 1023", ["CPU 1023", "--cpus"]),
        ("--tap-fd 99", ["--tap-fd 99", "not open"]),
        ("--tap-fd 1", ["--tap-fd 1", "not attached to a TAP"]),
        ("--tap-fd 2", ["--tap-fd 2", "standard error"]),
    ] {
        refuses(host, &mut Backend::command(), &format!("--socket-path s {args}"), 1, &words);
    }
    host.sh("ip tuntap add ours mode tap user 65534");
    for (args, words) in [
        ("--tap tap0", ["tap0 does not exist", "ip tuntap add tap0"]),
        ("--tap single", ["no permission to attach to single", "user $USER"]),
        ("--tap ours --txqueuelen 5000", ["txqueuelen of ours", "CAP_NET_ADMIN"]),
    ] {
        refuses(host, &mut as_nobody(host), &format!("--socket-path s {args}"), 1, &words);
    }
    let mut command = Backend::command();
    sys::forbid(&mut command, libc::SYS_io_uring_setup);
    refuses(
        host,
        &mut command,
        "--socket-path s --tap tap0 --io uring",
        1,
        &["--io uring", "--io auto"],
    );
}

fn an_inherited_queue_is_checked(host: &Host) {
    let mut cases = vec![
        (TAP_FLAGS - libc::IFF_VNET_HDR, "", "lacks IFF_VNET_HDR"),
        (TAP_FLAGS - libc::IFF_NO_PI, "", "lacks IFF_NO_PI"),
        (TAP_FLAGS - libc::IFF_TAP + libc::IFF_TUN, "", "lacks IFF_TAP"),
        (TAP_FLAGS, "--backpressure on", "--backpressure on cannot be met"),
    ];
    if Backpressure.is_present() {
        cases.push((
            TAP_FLAGS | IFF_BACKPRESSURE,
            "--backpressure off",
            "--backpressure off cannot be met",
        ));
    }
    for ((flags, args, words), index) in cases.into_iter().zip(0..) {
        let (queue, mut command) =
            (sys::open_tap(&format!("tap{index}"), flags), Backend::command());
        let number = sys::pass(&mut command, &queue);
        refuses(
            host,
            &mut command,
            &format!("--socket-path s --tap-fd {number} {args}"),
            1,
            &[words],
        );
    }
}

fn only_a_stale_socket_is_replaced(host: &Host) {
    let mut first = Backend::start(host, "");
    let refused = |path, words| {
        refuses(
            host,
            &mut Backend::command(),
            &format!("--socket-path {path} --tap tap1"),
            1,
            words,
        )
    };
    refused("tap0.sock", &["tap0.sock is in use", "another path"]);
    assert_eq!(first.stats().get("/control/connections"), 0);
    fs::write(host.path("file"), "precious").unwrap();
    refused("file", &["is not a socket", "remove it"]);
    assert_eq!(fs::read_to_string(host.path("file")).unwrap(), "precious");
    refused("missing/s", &["cannot listen on missing/s", "directory"]);
    refuses(
        host,
        &mut Backend::command(),
        "--fd 1 --tap tap1",
        1,
        &["--fd 1", "Unix stream socket"],
    );

    first.kill();
    assert!(first.socket.exists());
    let second = Backend::start(host, "");
    Guest::connect(&second).exchange(&Wire::duplex(TAP), 60);
}

fn sigterm_exits_cleanly_with_a_guest_connected(host: &Host) {
    let backend = Backend::start(host, "");
    let guest = Guest::connect(&backend);
    drop(backend);
    guest.front_end.expect_close();
    assert_eq!(host.sh("ls . /sys/class/net | grep tap0"), "tap0.log\n");
}

fn one_line_says_whether_backpressure_is_in_effect(host: &Host) {
    let flag = || {
        i32::from_str_radix(host.sh("cut -c3- /sys/class/net/tap0/tun_flags").trim(), 16).unwrap()
            & IFF_BACKPRESSURE
    };
    for (options, line, expected) in [
        ("", "backpressure is on", IFF_BACKPRESSURE),
        ("--backpressure off", "backpressure is off: --backpressure off", 0),
    ] {
        Backend::start(host, options).expect_log(line);
        let _backend = Backend::start(host, options);
        assert_eq!(flag(), expected);
    }
    let first = sys::open_tap(TAP, TAP_FLAGS | libc::IFF_MULTI_QUEUE);
    sys::set_attached(&first, false);
    Backend::start(host, "").expect_log("backpressure is off: whoever opened the TAP first");
}

fn rust_log_sets_the_level(host: &Host) {
    let (mut command, socket) = (Backend::command(), host.path("s"));
    command.env("RUST_LOG", "debug").args(["--tap", TAP, "--socket-path"]).arg(&socket);
    let backend = Backend::spawn(host, &mut command, &socket);
    drop(Guest::connect(&backend));
    backend.expect_log("debug: front end: SET_MEM_TABLE");
}
