//! QEMU's conventions, systemd and libvirt.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::process::Command;

use qemu_guest::{Config, GUEST, Qemu};
use rig::{Backend, Guest, Host, Process, TAP, TIMEOUT, Wire, sys};
use serde_json::Value;

use crate::support::common::run;
use crate::support::tools::Tool;

once!(
    the_capabilities_agree_with_the_descriptor_and_override_other_options,
    systemd_accepts_the_units [Tool::Systemd],
    an_activated_backend_reports_readiness,
    the_libvirt_example_runs_a_guest [Tool::RealGuest, Tool::Libvirt],
);

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

fn the_capabilities_agree_with_the_descriptor_and_override_other_options(_: &Host) {
    let (code, output) = run(&mut Backend::command(), "--no-such-option --print-capabilities");
    let capabilities: Value = serde_json::from_str(&output).unwrap();
    let descriptor: Value =
        serde_json::from_str(include_str!("../../../qemu/50-vhost-user-tap.json")).unwrap();
    assert_eq!(
        (code, capabilities["type"].as_str(), descriptor["type"].as_str()),
        (0, Some("net"), Some("net"))
    );
}

fn systemd_accepts_the_units(host: &Host) {
    let program = Backend::command().get_program().display().to_string();
    let complaints = host.sh(&format!(
        "cp {PROJECT}/packaging/vhost-user-tap[@-]* .; sed -i 's|/usr/bin/vhost-user-tap|{program}|' *.service
         systemd-analyze verify --man=no ./*.service ./*.socket ./*.timer 2>&1"
    ));
    assert!(!complaints.contains("vhost-user-tap"), "{complaints}");
}

fn an_activated_backend_reports_readiness(host: &Host) {
    let path = host.path("notify").display().to_string();
    activate(host, "tap0.sock", &path, UnixDatagram::bind(&path).unwrap());
    let address = SocketAddr::from_abstract_name("notify").unwrap();
    activate(host, "other.sock", "@notify", UnixDatagram::bind_addr(&address).unwrap());
}

fn activate(host: &Host, socket: &str, notify: &str, manager: UnixDatagram) {
    let socket = host.path(socket);
    let listener = UnixListener::bind(&socket).unwrap();
    // With no more capabilities than the unit grants.
    let mut command = Command::new("setpriv");
    command.args([
        "--bounding-set=-all,+net_admin,+setpcap",
        "sh",
        "-c",
        r#"LISTEN_PID=$$ exec "$@""#,
        "sh",
    ]);
    command
        .arg(Backend::command().get_program())
        .args(["--tap", TAP])
        .env("LISTEN_FDS", "1")
        .env("NOTIFY_SOCKET", notify);
    sys::inherit(&mut command, &listener, 3);
    let mut backend = Backend::spawn(host, &mut command, &socket);

    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let notification = || {
        let mut message = [0; 100];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).into_owned()
    };
    assert_eq!(notification(), "READY=1\n");
    for _ in 0..2 {
        backend.upgrade(host, "");
        assert_eq!(notification(), format!("MAINPID={}\n", backend.pid()));
    }
    Guest::connect(&backend).exchange(&Wire::duplex(TAP), 60);
}

fn the_libvirt_example_runs_a_guest(host: &Host) {
    // libvirt's session daemon, as an ordinary user, keeps all its files under its own home.
    let backend = Backend::start(host, "--socket-group 65534");
    qemu_guest::address_host(host, TAP);
    let config = Config::from(Qemu::System);
    config.write_initramfs(&host.path("initrd"));
    fs::copy(config.kernel_path(), host.path("kernel")).unwrap();
    let directory = host.path("").display().to_string();
    // Emulated, and so without MSI-X, on which QEMU 7.2 would crash.
    let boot = format!(
        "<kernel>{directory}kernel</kernel><initrd>{directory}initrd</initrd><cmdline>rdinit=/opt/init no_timer_check pci=nomsi</cmdline></os>"
    );
    let domain = include_str!("../../../qemu/libvirt-domain.xml")
        .replace("type='kvm'", "type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'")
        .replace("/run/vhost-user-tap/", &directory)
        .replace("</os>", &boot)
        .replace("<model type='virtio'/>", "<model type='virtio'/><rom enabled='no'/>")
        .replace("</devices>", "<serial type='null'/><serial type='null'/></devices><qemu:commandline><qemu:arg value='-global'/><qemu:arg value='virtio-net-pci.vectors=0'/></qemu:commandline>");
    fs::write(host.path("domain.xml"), domain).unwrap();

    // All that libvirt starts ends with the first process of its PID namespace.
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]);
    command.arg("setpriv --reuid=65534 --regid=65534 --clear-groups virsh -c qemu:///session create domain.xml; echo exit $?; sleep 10m");
    command
        .current_dir(&directory)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", &directory);
    let libvirt = Process::spawn(&mut command, host.path("libvirt.log"));
    libvirt.expect_log("exit");
    assert!(libvirt.log().contains("exit 0"));
    backend.wait_until("the guest's driver is up", |stats| stats.active_pairs() == 1);
    host.sh(&format!("ping -c 3 -i 0.2 -w 80 {GUEST}"));
}
