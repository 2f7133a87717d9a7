//! The cards of this host, and how a name leads to one. A card's name is its TAP's.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use procfs::process::Process;

use super::fleet::Fleet;
use crate::admin::stats_path;
use crate::qemu::CommandLine;
use crate::stats::Report;
use crate::tap::Holders;
use crate::vm_card::{CardName, DIRECTORY};

/// Those in the usual directory, and those others whose backends this user can see.
pub fn all() -> Fleet {
    let mut fleet = Fleet::default();
    // Without a card that has used it, the directory does not exist.
    let _ = fleet.add_directory(Path::new(DIRECTORY));
    for socket in Holders::all_stats_sockets() {
        fleet.add_found(socket);
    }
    fleet
}

/// The `-name` of the card's QEMU, or else its front end's program.
pub fn vm_of(report: &Report) -> Option<String> {
    let process = Process::new(report.front_end.as_ref()?.pid?).ok()?;
    let words = Vec::from_iter(process.cmdline().ok()?.into_iter().map(OsString::from));
    CommandLine::parse(&words).name().or(process.stat().ok().map(|stat| stat.comm))
}

/// A card that runs.
pub struct Found {
    pub tap: String,
    pub stats_socket: PathBuf,
}

/// The card with that name, or else those of the VM with that name.
pub fn named(name: &str) -> Result<Vec<Found>, String> {
    let usual = name.parse::<CardName>().ok().map(|name| stats_path(&name.socket()));
    let usual = usual.filter(|path| path.exists());
    if let Some(stats_socket) = Holders::of(name).stats_socket().or(usual) {
        return Ok(vec![Found { tap: name.into(), stats_socket }]);
    }
    let (fleet, mut found) = (all(), Vec::new());
    for (socket, report) in fleet.reports(true).map_err(|error| error.to_string())? {
        if let Ok(report) = report
            && vm_of(&report).is_some_and(|vm| vm == name)
        {
            found.push(Found { tap: report.tap.name, stats_socket: fleet.stats_socket(&socket) });
        }
    }
    if found.is_empty() {
        return Err(format!(
            "found no card or VM '{name}'; `sudo vhost-user-tap stats` lists them"
        ));
    }
    Ok(found)
}

pub fn only_one(name: &str) -> Result<Found, String> {
    let mut found = named(name)?;
    if found.len() > 1 {
        let taps = Vec::from_iter(found.into_iter().map(|card| card.tap));
        return Err(format!("the VM '{name}' has several cards; name one of {}", taps.join(", ")));
    }
    Ok(found.remove(0))
}

/// Its vhost-user socket.
pub fn socket_of(name: &str) -> Result<PathBuf, String> {
    let stats_socket = only_one(name)?.stats_socket;
    let socket = stats_socket.with_extension("");
    if stats_path(&socket) != stats_socket {
        return Err(format!(
            "the backend of '{name}' has a --stats-socket, so pass its --socket-path"
        ));
    }
    Ok(socket)
}
