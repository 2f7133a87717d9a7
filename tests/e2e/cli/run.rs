//! The `run` command. A script stands in for QEMU where no guest is needed.

use std::fs;
use std::process::{Command, Stdio};

use nix::sys::signal::{SIGKILL, SIGTERM, kill};
use nix::unistd::Pid;
use qemu_guest::Qemu;
use rig::protocol::FrontEnd;
use rig::{Backend, Driver, Guest, Host, Process, Wire, wait_for, wait_until};
use serde_json::Value;

use crate::support::common::{NOBODY, run};
use crate::support::tools::Tool::{QemuEleven, QemuTen, RealGuest};

once!(
    it_ends_with_qemus_status_and_leaves_nothing,
    qemu_gets_its_signals_and_runs_as_the_caller,
    nothing_stays_after_sigkill,
    a_backend_that_dies_is_started_again,
    print_and_each_refusal_start_nothing,
    each_version_of_qemu_takes_the_command[RealGuest, QemuTen, QemuEleven],
);

/// `run` with these `options`, on a private `/run` and with a QEMU that runs `script`.
fn command(host: &Host, options: &str, script: &str) -> Command {
    let qemu = host.path("qemu-system-fake");
    if !qemu.exists() {
        host.sh("mount -t tmpfs none /run; ip link add br0 up type bridge");
    }
    let version = "[ $1 != --version ] || exec echo QEMU emulator version 10.0.0";
    host.run([
        "sh",
        "-c",
        r#"printf '#!/bin/sh\n%s\n%s\n' "$1" "$2" > $0; chmod 755 $0"#,
        "qemu-system-fake",
        version,
        script,
    ]);
    let mut command = Backend::command();
    command.current_dir(host.path("")).env_remove("SUDO_UID");
    command
        .arg("run")
        .args(options.split_whitespace())
        .arg("--")
        .arg(qemu)
        .args(["-name", "web", "-smp", "2"]);
    command
}

fn leftovers(host: &Host) -> String {
    host.sh("ls -A /run/vhost-user-tap 2> /dev/null || true; ip -o link show type tun")
}

fn spawn(host: &Host, command: &mut Command) -> Process {
    let process = Process::spawn(command, host.path("run.log"));
    process.expect_log("started");
    process
}

fn it_ends_with_qemus_status_and_leaves_nothing(host: &Host) {
    let script =
        "ip -o address; $BACKEND stats $(basename /run/vhost-user-tap/*.sock .sock); exit 7";
    let mut command = command(host, "--address 192.0.2.1/24 --rate-to-guest 5mbit", script);
    let (code, output) = run(command.env("BACKEND", Backend::command().get_program()), "");
    assert!(
        ["inet 192.0.2.1/24", "5mbit", "rx1"].iter().all(|words| output.contains(words)),
        "{output}"
    );
    assert_eq!((code, &*leftovers(host)), (7, ""));
}

fn qemu_gets_its_signals_and_runs_as_the_caller(host: &Host) {
    let script =
        "trap 'exit 9' TERM; test -w /run/vhost-user-tap/a.sock; echo $? $(id -u) $(id -G) started
        for _ in $(seq 900); do sleep 0.1; done";
    let mut command = command(host, "--bridge br0 --tap a", script);
    let mut vm =
        spawn(host, command.envs(["SUDO_UID", "SUDO_GID"].map(|name| (name, NOBODY.to_string()))));
    assert!(vm.log().contains(&format!("0 {NOBODY} {NOBODY} started")), "{}", vm.log());
    assert!(host.sh("ip link show a").contains("master br0"));
    let mut second = Process::spawn(&mut command, host.path("second.log"));
    assert!(second.wait().code() == Some(1) && second.log().contains("is in use"));
    vm.signal(SIGTERM);
    assert_eq!((vm.wait().code(), &*leftovers(host)), (Some(9), ""));
}

fn nothing_stays_after_sigkill(host: &Host) {
    fs::write(
        host.path("card.conf"),
        "BRIDGE=br0\nMAC=52:54:00:00:00:07\nADDRESSES=dhcp\nOPTIONS=--queue-pairs 3",
    )
    .unwrap();
    let mut vm =
        spawn(host, &mut command(host, "--card card.conf", r#"echo "$@" started; exec sleep 90"#));
    assert!(vm.log().contains("queues=3") && vm.log().contains("mac=52:54:00:00:00:07"));
    let children = vm.threads("children").concat();
    assert_eq!(children.split_whitespace().count(), 2);
    vm.signal(SIGKILL);
    vm.wait();
    wait_until("all has gone", || {
        let runs = |pid| {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        leftovers(host).is_empty() && !children.split_whitespace().any(runs)
    });
}

fn a_backend_that_dies_is_started_again(host: &Host) {
    let _vm = spawn(
        host,
        &mut command(
            host,
            "--address 192.0.2.1/24 --tap a --queue-pairs 1",
            "echo started; exec sleep 90",
        ),
    );
    let pid = || {
        let check = run(&mut Backend::command(), "check --json --tap a").1;
        serde_json::from_str::<Value>(&check).ok()?["backend_pid"].as_i64()
    };
    let first = pid().unwrap();
    kill(Pid::from_raw(first.try_into().unwrap()), SIGKILL).unwrap();
    wait_for("another runs", || pid().filter(|pid| *pid != first));
    wait_until("it has the address", || host.sh("ip -o address").contains("192.0.2.1/24"));
    let mut guest =
        Guest::over(FrontEnd::connect("/run/vhost-user-tap/a.sock".as_ref()), Driver::default());
    wait_until("there is a carrier", || {
        fs::read_to_string("/sys/class/net/a/operstate").unwrap() == "up\n"
    });
    guest.exchange(&Wire::duplex("a"), 60);
}

fn print_and_each_refusal_start_nothing(host: &Host) {
    let (code, printed) =
        run(&mut command(host, "--print --mac 02:00:00:00:00:0A", "touch ran"), "-m 2G");
    assert!(
        code == 0
            && printed.contains("size=2G,share=on")
            && printed.contains("mac=02:00:00:00:00:0a"),
        "{printed}"
    );
    for (options, more, code, words) in [
        ("--bridge br1", "", 1, "there is no bridge br1"),
        ("--bridge br0", "-object memory-backend-ram,id=m -M memory-backend=m", 1, "cannot share"),
        ("--bridge br0", "-daemonize", 1, "-daemonize"),
        ("--cpus 1023", "", 1, "CPU 1023"),
        ("--address 192.0.2.1", "", 2, "length of its prefix"),
        ("--address 192.0.2.1/24 --bridge br0", "", 2, "cannot be used with"),
    ] {
        let output =
            command(host, options, "touch ran").args(more.split_whitespace()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && message.contains(words),
            "{options}: {message}"
        );
    }
    assert!(!host.path("ran").exists() && leftovers(host).is_empty());
}

/// Each warns of a spelling that it is about to drop.
fn each_version_of_qemu_takes_the_command(host: &Host) {
    host.sh("mount -t tmpfs none /run; printf 'info network\\nquit\\n' > monitor");
    for qemu in [Qemu::System, Qemu::Ten, Qemu::Eleven].map(Qemu::command) {
        let mut command = Backend::command();
        command
            .args(["run", "--"])
            .arg(qemu.get_program())
            .args(qemu.get_args())
            .env_remove("SUDO_UID");
        command.envs(qemu.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.args("-S -m 256 -smp 2 -nodefaults -display none -monitor stdio -global virtio-net-pci.romfile=".split(' '));
        let output = command
            .stdin(Stdio::from(fs::File::open(host.path("monitor")).unwrap()))
            .output()
            .unwrap();
        let [said, complained] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(
            output.status.success()
                && said.contains("vhost-user")
                && complained.lines().count() == 1,
            "{said}{complained}"
        );
    }
}
