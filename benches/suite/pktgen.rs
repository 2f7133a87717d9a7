//! The kernel's packet generator, which its authors measured backpressure with.

use std::fs;
use std::time::Duration;

/// The calling thread's namespace, where `/proc/net` would be the main thread's.
const DIRECTORY: &str = "/proc/thread-self/net/pktgen";

/// How pktgen hands its frames to the device.
#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    /// Its default: it passes the qdisc by, and waits while the queue is stopped.
    StartXmit,
    /// Through the qdisc, and it never waits.
    QueueXmit,
}

fn write(file: &str, command: &str) {
    fs::write(format!("{DIRECTORY}/{file}"), format!("{command}\n")).unwrap();
}

/// Floods `device` with the rig's shortest frames, and returns how many were offered.
pub fn flood(device: &str, senders: u16, mode: Mode, duration: Duration) -> u64 {
    let names: Vec<_> = (0..senders).map(|cpu| format!("{device}@{cpu}")).collect();
    for (cpu, name) in names.iter().enumerate() {
        write(&format!("kpktgend_{cpu}"), &format!("add_device {name}"));
        let port = rig::frame::PORT;
        let settings = format!(
            "xmit_mode {mode};count 1000000000;pkt_size 60;dst 192.0.2.2;src_min 192.0.2.1;dst_mac 52:54:00:00:00:02;udp_dst_min {port};udp_dst_max {port}"
        );
        settings.split(';').for_each(|setting| write(name, setting));
    }
    std::thread::scope(|scope| {
        scope.spawn(|| write("pgctrl", "start"));
        std::thread::sleep(duration);
        write("pgctrl", "stop");
    });
    let offered = |name| {
        let report = fs::read_to_string(format!("{DIRECTORY}/{name}")).unwrap();
        let words: Vec<_> =
            report.split_once("pkts-sofar:").unwrap().1.split_whitespace().collect();
        // It counts a frame that the device dropped as an error, and not as sent.
        words[0].parse::<u64>().unwrap() + words[2].parse::<u64>().unwrap()
    };
    let sent = names.iter().map(offered).sum();
    write("pgctrl", "reset");
    sent
}
