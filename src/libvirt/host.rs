//! A domain's card on this host: its files, and its backend, which under systemd is a unit.
//!
//! `NAME.env` says whose the card is, and points the unit `vhost-user-tap@NAME` at `NAME.conf`.
//!
//! Invariant: only a card whose `NAME.env` names the domain is ever changed or removed.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::lchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Group, Uid};

use crate::admin::{admin_path, marker_path, record_path, stats_path};
use crate::card::{Contents, Record};
use crate::netlink::{Link, Netlink};
use crate::take_over::SavedLease;
use crate::tap::Holders;
use crate::vm_card::{self, CardName, DIRECTORY};

/// The log is in memory, so it loses the lines beyond this.
const LOG_BYTES: u64 = 4 << 20;

pub struct HostCard(CardName);

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Returns its output, or its complaint.
fn run(program: &str, args: &[&str]) -> Result<String, String> {
    let output = Command::new(program).args(args).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// The line with which a backend has ended.
fn cause_in(log: &str) -> Option<String> {
    log.lines().rev().find_map(|line| line.strip_prefix("vhost-user-tap: ")).map(Into::into)
}

impl HostCard {
    fn marker(&self, owner: &str) -> String {
        let owner = String::from_iter(owner.chars().flat_map(char::escape_default));
        format!("# Of the libvirt domain {owner}.\nCARD={}\n", self.0.file("conf").display())
    }

    fn is_of(&self, owner: &str) -> bool {
        fs::read_to_string(self.0.file("env")).is_ok_and(|text| text == self.marker(owner))
    }

    pub fn all_of(owner: &str) -> Vec<Self> {
        let files = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
        let names =
            files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".env")?.parse().ok());
        names.map(Self).filter(|card| card.is_of(owner)).collect()
    }

    fn link(&self) -> Result<Option<Link>, String> {
        let link = Netlink::open().and_then(|netlink| netlink.link_named(self.0.as_str()));
        link.map_err(|error| format!("cannot look for its TAP: {error}"))
    }

    /// Returns nothing if the card serves its `owner` already.
    pub fn claim(name: CardName, owner: &str) -> Result<Option<Self>, String> {
        CardName::make_directory()?;
        let card = Self(name);
        if card.is_of(owner) {
            let has_vm = card.link()?.is_some_and(|link| link.carrier);
            if has_vm && Holders::of(card.0.as_str()).backend_pid().is_some() {
                return Ok(None);
            }
            card.remove()?;
        }
        let taken = "another domain or device has that name; for a clone, convert with --revert and then again";
        if card.link()?.is_some() || card.0.socket().exists() {
            return Err(taken.into());
        }
        let path = card.0.file("env");
        match File::create_new(&path)
            .and_then(|mut file| file.write_all(card.marker(owner).as_bytes()))
        {
            Ok(()) => Ok(Some(card)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(taken.into()),
            Err(error) => Err(format!("cannot write {}: {error}", path.display())),
        }
    }

    /// Returns once a backend serves with this card's `file`, and knows of the `lease`.
    pub fn start(&self, file: &str, lease: Option<SavedLease>) -> Result<(), String> {
        let path = self.0.file("conf");
        fs::write(&path, file)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        if let Some(lease) = lease
            && let Some((record, _)) = Record::open(&record_path(&self.0.socket()), true)
                .map_err(|error| error.to_string())?
        {
            let contents = Contents { leases: vec![lease], ..Contents::default() };
            record.write(&contents).map_err(|error| format!("cannot note its lease: {error}"))?;
        }
        if has_systemd() { self.start_unit() } else { self.start_process() }
    }

    fn unit(&self, kind: &str) -> String {
        format!("vhost-user-tap@{}.{kind}", self.0)
    }

    fn start_unit(&self) -> Result<(), String> {
        let unit = self.unit("service");
        let Err(complaint) = run("systemctl", &["start", &unit]) else { return Ok(()) };
        let _ = run("journalctl", &["--sync"]);
        let log =
            run("journalctl", &["--unit", &unit, "--since=-1min", "--output=cat", "--no-pager"]);
        Err(cause_in(&log.unwrap_or_default()).unwrap_or(complaint))
    }

    /// The backend must not keep libvirt's pipes, or libvirt would wait for it.
    fn start_process(&self) -> Result<(), String> {
        let (failed, log) =
            (|error| format!("cannot start its backend: {error}"), self.0.file("log"));
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.arg("--socket-path").arg(self.0.socket()).arg("--card").arg(self.0.file("conf"));
        command.args(["--tap", self.0.as_str()]).current_dir("/").process_group(0);
        if let Ok(Some(group)) = Group::from_name("kvm") {
            command.args(["--socket-group", &group.gid.to_string()]);
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log).map_err(failed)?);
        let _ = setrlimit(Resource::RLIMIT_FSIZE, LOG_BYTES, LOG_BYTES);
        if vm_card::await_ready(&self.0, &mut command.spawn().map_err(failed)?) {
            return Ok(());
        }
        Err(cause_in(&fs::read_to_string(log).unwrap_or_default())
            .unwrap_or("its backend has ended".into()))
    }

    pub fn open_to(&self, user: Uid) -> Result<(), String> {
        let socket = self.0.socket();
        lchown(&socket, Some(user.as_raw()), None)
            .map_err(|error| format!("cannot give {} to QEMU: {error}", socket.display()))
    }

    pub fn remove(&self) -> Result<(), String> {
        if has_systemd() {
            let [socket, service] = ["socket", "service"].map(|kind| self.unit(kind));
            // At a shutdown, the socket's stop would wait for that of the guests, which waits for this.
            let _ =
                run("systemctl", &["stop", "--job-mode=ignore-dependencies", &socket, &service]);
            let _ = run("systemctl", &["reset-failed", &socket, &service]);
        }
        vm_card::stop(&self.0);
        if let Some(link) = self.link()? {
            let deleted = Netlink::open().and_then(|netlink| netlink.delete_link(link.index));
            deleted.map_err(|error| format!("cannot delete the TAP {}: {error}", self.0))?;
        }
        let socket = self.0.socket();
        let beside = [stats_path, admin_path, marker_path, record_path].map(|path| path(&socket));
        for path in
            beside.into_iter().chain(["sock", "conf", "log", "env"].map(|kind| self.0.file(kind)))
        {
            // Most have gone with the backend.
            let _ = fs::remove_file(path);
        }
        Ok(())
    }
}
