//! Runs the backend and QEMU, and stands in for QEMU towards whoever started `run`.

use std::ffi::{CString, OsString};
use std::os::unix::fs::lchown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Gid, Pid, Uid, User, geteuid, getgrouplist};

use super::card::Version;
use crate::admin::stats_path;
use crate::netlink::Netlink;
use crate::sys;
use crate::tap::Holders;
use crate::vm_card::{self, CardName};

const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// A backend that fails sooner than this after a restart is not started again.
const LEAST_UPTIME: Duration = Duration::from_secs(1);

/// The user for whom sudo has started this program, if it has.
pub struct Caller(Option<(sys::User, Option<User>)>);

impl Caller {
    pub fn find() -> Self {
        let id = |name| std::env::var(name).ok()?.parse().ok();
        let (Some(uid), Some(gid), true) = (id("SUDO_UID"), id("SUDO_GID"), geteuid().is_root())
        else {
            return Self(None);
        };
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        let account = User::from_uid(uid).ok().flatten();
        let name = account.as_ref().and_then(|account| CString::new(&*account.name).ok());
        let groups = name.and_then(|name| getgrouplist(&name, gid).ok()).unwrap_or(vec![gid]);
        Self(Some((sys::User { uid, gid, groups }, account)))
    }

    fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if let Some((_, Some(account))) = &self.0 {
            command
                .env("HOME", &account.dir)
                .envs([("USER", &account.name), ("LOGNAME", &account.name)]);
        }
        sys::end_with_parent(
            &mut command,
            Signal::SIGKILL,
            self.0.as_ref().map(|(user, _)| user.clone()),
        );
        command
    }

    /// Asks the `program`.
    pub fn qemu_version(&self, program: &[OsString]) -> Result<Version, String> {
        let shown = program.join(" ".as_ref()).to_string_lossy().into_owned();
        let output = self.command(program).arg("--version").stdin(Stdio::null()).output();
        let output = output.map_err(|error| format!("cannot run {shown}: {error}"))?;
        Version::parse(&String::from_utf8_lossy(&output.stdout)).ok_or(format!(
            "{shown} --version names no QEMU; after --, give the command that starts your VM"
        ))
    }
}

pub struct Vm {
    pub name: CardName,
    /// The backend's arguments, and QEMU's whole command.
    pub backend: Vec<OsString>,
    pub qemu: Vec<OsString>,
    pub bridge: Option<String>,
    /// The host's addresses on the TAP.
    pub addresses: Vec<IpNet>,
    pub caller: Caller,
}

impl Vm {
    /// Returns QEMU's exit status, or as a shell does 128 and its signal.
    pub fn run(&self) -> Result<ExitCode, String> {
        if Holders::of(self.name.as_str()).backend_pid().is_some() {
            return Err(format!(
                "the card {} is in use, so this VM runs already; give a second copy another -name or --mac",
                self.name
            ));
        }
        self.bridge.as_deref().map(vm_card::check_bridge).transpose()?;
        CardName::make_directory()?;
        let signals = SigSet::from_iter(FORWARDED) | Signal::SIGCHLD;
        let signals = signals
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC));
        let signals = signals.map_err(|error| format!("cannot take signals: {error}"))?;

        let mut backend = self.start_backend()?;
        let status = self.connect().and_then(|()| self.supervise(&mut backend, &signals));
        vm_card::stop(&self.name);
        let _ = backend.kill();
        let _ = backend.wait();
        let status = status?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, Into::into))
    }

    /// In a process group of its own, it gets no signal from the terminal.
    fn start_backend(&self) -> Result<Child, String> {
        let failed = |error| format!("cannot start the backend: {error}");
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.args(&self.backend).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        command.env("RUST_LOG", std::env::var_os("RUST_LOG").unwrap_or("warn".into()));
        command.env_remove("NOTIFY_SOCKET");
        sys::end_with_parent(&mut command, Signal::SIGTERM, None);
        let mut backend = command.spawn().map_err(failed)?;
        if !vm_card::await_ready(&self.name, &mut backend) {
            return Err("the backend has not started, so neither has QEMU".into());
        }
        Ok(backend)
    }

    /// Opens the card to the caller, and gives the TAP its addresses.
    fn connect(&self) -> Result<(), String> {
        if let Some((user, _)) = &self.caller.0 {
            for path in [self.name.socket(), stats_path(&self.name.socket())] {
                let changed = lchown(&path, Some(user.uid.as_raw()), None);
                changed.map_err(|error| format!("cannot hand over {}: {error}", path.display()))?;
            }
        }
        for address in &self.addresses {
            let added = Netlink::open().and_then(|netlink| {
                let tap =
                    netlink.link_named(self.name.as_str())?.ok_or(std::io::ErrorKind::NotFound)?;
                netlink.add_ip_address(tap.index, *address)
            });
            added.map_err(|error| {
                format!("cannot give {} the address {address}: {error}", self.name)
            })?;
        }
        Ok(())
    }

    fn supervise(&self, backend: &mut Child, signals: &SignalFd) -> Result<ExitStatus, String> {
        let mut qemu = self
            .caller
            .command(&self.qemu)
            .spawn()
            .map_err(|error| format!("cannot run QEMU: {error}"))?;
        let (pid, mut restarted_at) = (Pid::from_raw(qemu.id().cast_signed()), None::<Instant>);
        let mut may_restart = true;
        loop {
            // The terminal has sent its signals to QEMU too, but a hang-up only to the session's leader.
            if let Ok(Some(info)) = signals.read_signal()
                && let Ok(signal) = Signal::try_from(info.ssi_signo.cast_signed())
                && signal != Signal::SIGCHLD
                && (info.ssi_code != libc::SI_KERNEL || signal == Signal::SIGHUP)
            {
                let _ = kill(pid, signal);
            }
            if let Some(status) = qemu.try_wait().map_err(|error| error.to_string())? {
                return Ok(status);
            }
            // One that has been upgraded in place ends with 0.
            if may_restart
                && backend.try_wait().ok().flatten().is_some_and(|status| !status.success())
            {
                may_restart = restarted_at
                    .replace(Instant::now())
                    .is_none_or(|at| at.elapsed() > LEAST_UPTIME)
                    && self.restart(backend);
                if !may_restart {
                    log::error!("the backend keeps failing; the VM runs on without its card");
                }
            }
        }
    }

    fn restart(&self, backend: &mut Child) -> bool {
        log::warn!("the backend has failed; starting it again");
        let started = self.start_backend().map(|new| *backend = new).and_then(|()| self.connect());
        started.inspect_err(|error| log::error!("{error}")).is_ok()
    }
}
