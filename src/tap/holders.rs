//! Finds the processes that have a TAP open, as far as `/proc` shows them to this user.

use std::fs;
use std::path::Path;

#[derive(Default)]
pub struct Holders {
    /// The queues of the one backend that serves the device, if there is one.
    pub backend_queues: usize,
    others: Vec<String>,
}

impl Holders {
    pub fn of(device: &str) -> Self {
        let mut holders = Self::default();
        let namespace = |process: &Path| fs::read_link(process.join("ns/net")).ok();
        let ours = namespace(Path::new("/proc/self"));
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok())
            else {
                continue;
            };
            let process = entry.path();
            if pid == std::process::id() || namespace(&process) != ours {
                continue;
            }
            let queues = queues(&process, device);
            let command = fs::read_to_string(process.join("comm")).unwrap_or_default();
            if queues > 0 && command.trim() == env!("CARGO_PKG_NAME") && holders.backend_queues == 0
            {
                holders.backend_queues = queues;
            } else if queues > 0 {
                holders.others.push(format!("{}, pid {pid}", command.trim()));
            }
        }
        holders
    }

    pub fn is_empty(&self) -> bool {
        self.backend_queues == 0 && self.others.is_empty()
    }

    /// The other processes in parentheses, or nothing if none is known.
    pub fn others(&self) -> String {
        if self.others.is_empty() {
            String::new()
        } else {
            format!(" ({})", self.others.join("; "))
        }
    }
}

fn queues(process: &Path, device: &str) -> usize {
    let line = format!("iff:\t{device}");
    let descriptors = fs::read_dir(process.join("fdinfo")).into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| fs::read_to_string(entry.path()).ok())
        .filter(|info| info.lines().any(|candidate| candidate == line))
        .count()
}
