//! passt as a peer for TCP. It has no TAP: it ends the guest's connections in sockets of the host.

use std::path::PathBuf;

use qemu_guest::{GUEST, Vm, fetched_program};
use rig::{Host, Process, wait_until};

/// Where the host reaches the guest's iperf3.
pub const ADDRESS: &str = "127.0.0.1";
const GATEWAY: &str = "192.0.2.1";

/// Starts it as a vhost-user backend, and returns it with its socket.
pub fn start(host: &Host) -> (Process, PathBuf) {
    host.sh("ip link set lo up");
    let socket = host.path("passt.sock");
    // It would choose this build by itself, but cannot when a loader starts it.
    let build = if std::is_x86_feature_detected!("avx2") { "passt.avx2" } else { "passt" };
    let mut command = fetched_program("passt", build);
    command.args(["--vhost-user", "--foreground", "--one-off", "--ipv4-only"]);
    command.args(["--address", GUEST, "--netmask", "24", "--gateway", GATEWAY]);
    command.args(["--tcp-ports", &format!("{ADDRESS}/5201"), "--socket"]).arg(&socket);
    let process = Process::spawn(&mut command, host.path("passt.log"));
    wait_until("passt has its socket", || socket.exists());
    (process, socket)
}

/// Does what passt's DHCP would: it sets the MTU that passt counts on, and shows it the guest's MAC
/// address.
pub fn configure(vm: &mut Vm) {
    vm.sh(&format!("ip link set eth0 mtu 65520; arping -c 1 -w 20 -I eth0 {GATEWAY}"));
}
