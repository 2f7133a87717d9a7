//! Finds the processes that have a TAP open, as far as `/proc` shows them to this user.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use procfs::process::{FDTarget, Process, all_processes};

use crate::admin::{admin_path, stats_path};

/// The first worker's thread, by which a backend is known whatever its file is called.
const WORKER: &str = "vut-pair-0";

#[derive(Default)]
pub struct Holders {
    /// The one backend that serves the device, if there is one, and its queues.
    backend: Option<Process>,
    pub backend_queues: usize,
    /// A backend runs whose descriptors this user may not see.
    pub hidden_backend: bool,
    others: Vec<String>,
}

impl Holders {
    pub fn of(device: &str) -> Self {
        let mut holders = Self::default();
        let ours = namespace("/proc/self");
        for process in all_processes().into_iter().flatten().flatten() {
            let (pid, directory) = (process.pid, format!("/proc/{}", process.pid));
            let theirs = namespace(&directory);
            holders.hidden_backend |= theirs.is_none() && is_backend(&process);
            if pid.cast_unsigned() == std::process::id() || theirs != ours {
                continue;
            }
            match queues(&directory, device) {
                0 => {}
                queues if holders.backend.is_none() && is_backend(&process) => {
                    (holders.backend, holders.backend_queues) = (Some(process), queues);
                }
                _ => {
                    let command = process.stat().map(|stat| stat.comm).unwrap_or_default();
                    holders.others.push(format!("{command}, pid {pid}"));
                }
            }
        }
        holders
    }

    /// The statistics socket of each backend in this network namespace.
    pub fn all_stats_sockets() -> Vec<PathBuf> {
        let ours = namespace("/proc/self");
        let processes = all_processes().into_iter().flatten().flatten();
        let neighbours =
            processes.filter(|process| namespace(&format!("/proc/{}", process.pid)) == ours);
        let backends = neighbours.filter(is_backend);
        backends
            .filter_map(|backend| Self { backend: Some(backend), ..Self::default() }.stats_socket())
            .collect()
    }

    pub fn backend_pid(&self) -> Option<i32> {
        self.backend.as_ref().map(|backend| backend.pid)
    }

    pub fn is_empty(&self) -> bool {
        self.backend.is_none() && self.others.is_empty()
    }

    /// The other processes in parentheses, or nothing if none is known.
    pub fn others(&self) -> String {
        if self.others.is_empty() {
            String::new()
        } else {
            format!(" ({})", self.others.join("; "))
        }
    }

    /// Where the backend serves its statistics.
    pub fn stats_socket(&self) -> Option<PathBuf> {
        let backend = self.backend.as_ref()?;
        let sockets = backend.fd().ok()?.flatten().filter_map(|fd| match fd.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        });
        let sockets: HashSet<u64> = sockets.collect();
        let words = backend.cmdline().unwrap_or_default();
        let option = |name: &str| {
            let mut words = words.iter().flat_map(|word| word.splitn(2, '='));
            words.find(|word| *word == name).and_then(|_| words.next()).map(PathBuf::from)
        };
        let own = backend.unix().ok()?.into_iter().filter(|socket| sockets.contains(&socket.inode));
        let own = Vec::from_iter(own.filter_map(|socket| socket.path));
        let is_stats = |path: &&PathBuf| path.extension().is_some_and(|kind| kind == "stats");
        // The kernel does not know a path that is too long for an address, so that is derived.
        let served = option("--socket-path").into_iter().chain(own.iter().cloned());
        let named =
            option("--stats-socket").into_iter().chain(own.iter().filter(is_stats).cloned());
        let directory = backend.cwd().ok()?;
        // A card's file may name it too. It is then the one beside which there is no other.
        let is_alone = |path: &&PathBuf| {
            own.iter().all(|other| admin_path(path) != *other && admin_path(other) != **path)
        };
        let alone = own.iter().filter(is_alone).filter(|_| option("--card").is_some()).cloned();
        let paths = named.chain(served.map(|path| stats_path(&path))).chain(alone);
        paths.map(|path| directory.join(path)).find(|path| path.try_exists().unwrap_or(true))
    }
}

fn namespace(process: &str) -> Option<PathBuf> {
    fs::read_link(format!("{process}/ns/net")).ok()
}

fn is_backend(process: &Process) -> bool {
    let mut threads = process.tasks().into_iter().flatten().flatten();
    threads.any(|thread| thread.stat().is_ok_and(|stat| stat.comm == WORKER))
}

fn queues(process: &str, device: &str) -> usize {
    let line = format!("iff:\t{device}");
    let descriptors = fs::read_dir(format!("{process}/fdinfo")).into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| fs::read_to_string(entry.path()).ok())
        .filter(|info| info.lines().any(|candidate| candidate == line))
        .count()
}
