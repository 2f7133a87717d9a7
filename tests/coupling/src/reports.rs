//! The faults that the kernel reports of itself: in its log, and in its taint flags.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};

use rig::sys;

/// Each line starts a report. `qemu/lab` looks for the same ones on the console.
const STARTS: &str = include_str!("../../../qemu/kernel-reports");
/// A bad page, an oops, a WARN and a soft lockup: `Documentation/admin-guide/tainted-kernels.rst`.
const FAULTS: u64 = 1 << 5 | 1 << 7 | 1 << 9 | 1 << 14;
const MAX_LINES: usize = 150;
/// No record of `/dev/kmsg` is longer.
const MAX_RECORD: usize = 8192;

/// Sees what the kernel reports from its start on.
pub struct Watch {
    log: File,
    taint: u64,
}

impl Watch {
    pub fn start() -> Self {
        let mut log = sys::open_device("/dev/kmsg");
        log.seek(SeekFrom::End(0)).unwrap();
        Self { log, taint: taint() }
    }

    /// The first report since the start, if there was one.
    pub fn finish(mut self) -> Option<String> {
        let new_taint = taint() & !self.taint & FAULTS;
        if let Some(report) = first_report(&self.messages()) {
            return Some(report);
        }
        (new_taint != 0).then(|| format!("the kernel set the taint flags {new_taint}"))
    }

    /// `Documentation/ABI/testing/dev-kmsg`: each read gives one record, as `header;message`.
    fn messages(&mut self) -> Vec<String> {
        let mut messages = Vec::new();
        let mut record = [0; MAX_RECORD];
        loop {
            match self.log.read(&mut record) {
                Ok(len) => {
                    let record = String::from_utf8_lossy(&record[..len]);
                    let (_, message) = record.split_once(';').expect("a header");
                    messages.extend(message.lines().next().map(String::from));
                }
                // Some records were overwritten, and the next read gives the oldest that is left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return messages,
                Err(error) => panic!("cannot read the kernel's log: {error}"),
            }
        }
    }
}

fn taint() -> u64 {
    fs::read_to_string("/proc/sys/kernel/tainted").unwrap().trim().parse().unwrap()
}

fn first_report(messages: &[String]) -> Option<String> {
    let starts = |message: &String| STARTS.lines().any(|start| message.contains(start));
    let report = &messages[messages.iter().position(starts)?..];
    let end = report.iter().position(|message| message.contains("---[ end trace"));
    let lines = end.map_or(report.len(), |end| end + 1).min(MAX_LINES);
    Some(report[..lines].join("\n"))
}

#[cfg(test)]
mod tests {
    use super::first_report;

    fn report_in(log: &[&str]) -> Option<String> {
        first_report(&Vec::from_iter(log.iter().map(|line| line.to_string())))
    }

    #[test]
    fn each_kind_of_report_is_found() {
        for start in [
            "WARNING: CPU: 1 PID: 77 at drivers/net/tun.c:2266 tun_do_read+0x4f/0x70",
            "WARNING: possible circular locking dependency detected",
            "WARNING: suspicious RCU usage",
            "BUG: KASAN: slab-use-after-free in tun_net_xmit+0x1c/0x90",
            "BUG: sleeping function called from invalid context at mm/slub.c:4",
            "rcu: INFO: rcu_preempt self-detected stall on CPU",
            "rcu: INFO: rcu_sched detected stalls on CPUs/tasks:",
            "watchdog: BUG: soft lockup - CPU#0 stuck for 22s! [vhost-91:93]",
            "INFO: task ip:412 blocked for more than 120 seconds.",
            "unregister_netdevice: waiting for tap0 to become free. Usage count = 2",
        ] {
            let log = ["tap0: entered promiscuous mode", start, "Call Trace:"];
            assert_eq!(report_in(&log), Some(format!("{start}\nCall Trace:")));
        }
    }

    #[test]
    fn a_report_ends_with_its_trace() {
        let log = ["WARNING: at tun.c", "---[ end trace 0 ]---", "tap0: left promiscuous mode"];
        assert_eq!(report_in(&log), Some(log[..2].join("\n")));
    }

    #[test]
    fn other_messages_are_no_report() {
        let log = ["tun: Universal TUN/TAP device driver, 1.6", "hrtimer: interrupt took 9 ns"];
        assert_eq!(report_in(&log), None);
    }
}
