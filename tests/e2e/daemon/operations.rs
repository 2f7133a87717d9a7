//! An operator's mistakes cost nothing.

use std::io::Read;
use std::process::Command;

use nix::sys::signal::SIGTERM;
use rig::KernelFeature::Backpressure;
use rig::frame::Checker;
use rig::sys::{self, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, Process, TAP, Wire, wait_until};

use crate::cli::start_up::refuses;
use crate::support::common::{plug, run, without_buffers};

once!(
    a_second_backend_on_the_same_tap_changes_nothing,
    a_start_that_fails_changes_nothing,
    a_tap_in_another_namespace_goes_on_working,
    names_that_are_not_utf_8_have_no_effect,
    a_new_tap_never_has_a_carrier_without_a_guest,
    a_full_log_costs_only_lines,
    suppressed_lines_are_counted,
    more_pairs_on_a_persistent_tap_get_the_same_qdisc[Backpressure],
);

/// All that the kernel shows of the TAP's settings.
fn settings(host: &Host) -> String {
    host.sh("ip -d link show tap0; tc qdisc; tc class show dev tap0; cat /sys/class/net/tap0/carrier_changes")
}

fn a_second_backend_on_the_same_tap_changes_nothing(host: &Host) {
    let (_backend, wire, mut guest) = plug(host, "--queue-pairs 2", Driver::default());
    let before = settings(host);
    refuses(host, &mut Backend::command(), "--socket-path s --tap tap0", 1, &["tap0 is in use"]);
    let (queue, mut command) =
        (sys::open_tap(TAP, TAP_FLAGS | libc::IFF_MULTI_QUEUE), Backend::command());
    let args = format!("--socket-path s --tap-fd {}", sys::pass(&mut command, &queue));
    refuses(host, &mut command, &args, 1, &["tap0 is in use"]);
    drop(queue);
    assert_eq!(settings(host), before);
    guest.exchange(&wire, 60);
}

fn a_start_that_fails_changes_nothing(host: &Host) {
    // It has been open before, so its flags and its state are those that a backend leaves.
    host.sh("ip tuntap add tap0 mode tap multi_queue");
    drop(Backend::start(host, ""));
    host.sh("ip link set tap0 down; tc qdisc replace dev tap0 root handle 7: htb; tc class add dev tap0 parent 7: classid 7:1 htb rate 1mbit");
    let settings = || host.sh("ip -d link show tap0; tc qdisc; tc class show dev tap0");
    let before = settings();
    for (args, words) in [
        ("--qdisc fq_codle", "no qdisc fq_codle"),
        ("--qdisc tbf", "set the qdisc"),
        ("--qdisc pfifo --cpus 1023", "CPU 1023"),
    ] {
        let args = format!("--socket-path s --tap tap0 --queue-pairs 2 --txqueuelen 64 {args}");
        refuses(host, &mut Backend::command(), &args, 1, &[words]);
        assert_eq!(settings(), before);
    }
}

fn a_tap_in_another_namespace_goes_on_working(host: &Host) {
    let mut backend = Backend::start(host, "--queue-pairs 2 --stall-timeout 50ms");
    let mut guest = Guest::with(&backend, Driver { pairs: 2, ..without_buffers() });
    let pid = backend.pid();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let elsewhere = Host::new("auto");
            elsewhere
                .sh(&format!("nsenter -t {pid} -n ip link set tap0 netns $$; ip link set tap0 up"));
            let wire = Wire::duplex(TAP);
            guest.enable(1);
            wire.send_flow(1, 0..10, 60);
            let stats = backend.wait_until("it stalls", rig::Stats::is_stalled);
            assert!(stats.0["tap"].get("tx_dropped").is_none());
            guest.rx[0].refill();
            backend.wait_until("it resumes", |stats| !stats.is_stalled());
            guest.exchange(&wire, 60);
            for (format, words) in
                [("", "another network namespace"), ("--prometheus", "frames_total")]
            {
                let args = format!("stats {format} --socket-path {}", backend.socket.display());
                assert!(run(&mut Backend::command(), &args).1.contains(words));
            }
            drop(guest);
            Guest::connect(&backend).exchange(&wire, 60);
            backend.signal(SIGTERM);
            assert_eq!(backend.wait().code(), Some(0));
        });
    });
}

fn names_that_are_not_utf_8_have_no_effect(host: &Host) {
    let (backend, wire, mut guest) = plug(host, "", Driver::default());
    host.sh(r"ip link set tap0 alias $(printf 'caf\351'); ip link property add dev tap0 altname $(printf '\351')");
    guest.exchange(&wire, 60);
    assert_eq!(backend.stats().get("/tap/tx_packets"), 1);
    assert!(run(&mut Backend::command(), "check --tap tap0").1.contains("tap0: backpressure"));
}

fn a_new_tap_never_has_a_carrier_without_a_guest(host: &Host) {
    let _backend = Backend::start(host, "");
    assert_eq!(host.link(TAP, "carrier_up_count"), 0);
}

/// Each runt is worth a line.
fn send_runts(guest: &mut Guest, count: usize) {
    (0..count).for_each(|_| guest.tx[0].send(&[0; 5]));
    guest.tx[0].drain();
}

fn a_full_log_costs_only_lines(host: &Host) {
    let (socket, (mut reader, writer)) = (host.path("s"), std::io::pipe().unwrap());
    nix::fcntl::fcntl(&writer, nix::fcntl::FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
    let mut command = Command::new("sh");
    let script = format!(
        r#"exec "$0" --tap tap0 --socket-path "$1" 2> /proc/self/fd/{}"#,
        sys::pass(&mut command, &writer)
    );
    command
        .args(["-c", &script])
        .arg(Backend::command().get_program())
        .arg(&socket)
        .env("RUST_LOG", "debug");
    let mut backend = Process::spawn(&mut command, host.path("log"));
    let front_end =
        rig::wait_for("it listens", || std::os::unix::net::UnixStream::connect(&socket).ok());
    let mut guest = Guest::over(rig::protocol::FrontEnd::new(front_end), Driver::default());
    (0..1000).for_each(|_| guest.front_end.sync());
    send_runts(&mut guest, 5);
    guest.exchange(&Wire::duplex(TAP), 60);
    let (_, json) =
        run(&mut Backend::command(), &format!("stats --json --socket-path {}", socket.display()));
    assert!(rig::Stats(serde_json::from_str(&json).unwrap()).get("/control/log_lines_lost") > 500);

    let mut log = String::new();
    while !log.contains("log lines were lost") {
        reader.by_ref().take(1).read_to_string(&mut log).unwrap();
    }
    (0..1000).for_each(|_| guest.front_end.sync());
    backend.signal(SIGTERM);
    assert_eq!(backend.wait().code(), Some(0));
}

fn suppressed_lines_are_counted(host: &Host) {
    let (mut backend, _, mut guest) = plug(host, "", Driver::default());
    let accounted = |log: String| -> usize {
        let count = |line: &str| {
            line.strip_suffix(" lines suppressed")?.rsplit(' ').next()?.parse::<usize>().ok()
        };
        log.lines().filter_map(count).sum::<usize>() + log.matches("runt").count()
    };
    send_runts(&mut guest, 25);
    wait_until("all are in the log", || accounted(backend.log()) == 25);
    send_runts(&mut guest, 30);
    drop(guest);
    backend.signal(SIGTERM);
    backend.wait();
    assert_eq!(accounted(backend.log()), 55);
}

fn more_pairs_on_a_persistent_tap_get_the_same_qdisc(host: &Host) {
    host.sh("ip tuntap add tap0 mode tap multi_queue");
    drop(Backend::start(host, "--queue-pairs 2 --txqueuelen 64"));
    for options in ["--queue-pairs 4 --txqueuelen 64", "--queue-pairs 5"] {
        let backend = Backend::start(host, &format!("{options} --stall-timeout off"));
        let mut guest = Guest::with(&backend, Driver { pairs: 4, ..without_buffers() });
        assert!(!host.sh("tc qdisc show dev tap0").contains("pfifo_fast"));
        let (wire, mut checker) = (Wire::sender(TAP).unlimited(), Checker::default());
        (0..4000).for_each(|flow| wire.send_flow(flow, 0..1, 60));
        guest.rx.iter_mut().for_each(rig::Rx::refill);
        wait_until("the burst has arrived", || {
            guest.collect(&mut checker);
            checker.frames + backend.stats().losses() == 4000
        });
        assert_eq!(checker.frames, 4000);
    }
}
