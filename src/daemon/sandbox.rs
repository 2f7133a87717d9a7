//! What the process gives up once it is set up: its capabilities, and all but a few system calls.
//!
//! `setup` calls it. A new system call anywhere in the backend must be listed here, or it kills the
//! process. The restrictions on io_uring are in `tap_io`.

use std::collections::BTreeMap;

use caps::{CapSet, Capability, CapsHashSet};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::sys::{Userfault, request_number};
use crate::tap::RUNTIME_REQUESTS;
use crate::tap_io::UNREGISTER_FILES;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

/// Allowed with any arguments. Nothing here opens a file, or starts a thread or a program.
const ALLOWED: &[libc::c_long] = &[
    // Frames and notifications.
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_io_uring_enter,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_timerfd_settime,
    // Front ends, statistics and netlink.
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_setsockopt,
    libc::SYS_getsockopt,
    libc::SYS_ppoll,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_fstatfs,
    // The marker of a post-copy migration.
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    // Removing the sockets at the end.
    libc::SYS_unlinkat,
    // The allocator, the standard library, and the way out.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_rt_sigaction,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    libc::SYS_exit,
    libc::SYS_exit_group,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(all(target_arch = "x86_64", target_env = "musl"))]
    libc::SYS_lstat,
    #[cfg(all(target_arch = "x86_64", target_env = "musl"))]
    libc::SYS_stat,
];

/// These fail with EACCES. The allocator and a panic's backtrace try them, and can do without.
const DENIED: &[libc::c_long] = &[
    libc::SYS_openat,
    libc::SYS_getcwd,
    libc::SYS_readlinkat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
    #[cfg(all(target_arch = "x86_64", target_env = "musl"))]
    libc::SYS_open,
];

/// Affects the calling thread and those that it starts. A backend that `connects` keeps
/// `CAP_DAC_OVERRIDE` if it has it, to reach the socket of a QEMU that runs as another user.
pub fn drop_capabilities(connects: bool) -> Result<()> {
    let mut kept: CapsHashSet = caps::read(None, CapSet::Effective)?;
    if kept.contains(&Capability::CAP_SETPCAP) {
        caps::clear(None, CapSet::Bounding)?;
    }
    kept.retain(|capability| connects && *capability == Capability::CAP_DAC_OVERRIDE);
    caps::clear(None, CapSet::Ambient)?;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}

/// Sets `no_new_privs` and the allow-list on every thread. Any other call kills the process.
pub fn restrict_system_calls(connects: bool) -> Result<()> {
    let when = |argument, operator, value| -> Result<SeccompRule> {
        Ok(SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            operator,
            value,
        )?])?)
    };
    let one_of = |argument, values: &[u64]| -> Result<Vec<SeccompRule>> {
        values.iter().map(|value| when(argument, SeccompCmpOp::Eq, *value)).collect()
    };
    let int = |value: libc::c_int| u64::from(value.cast_unsigned());

    let unconditional = |calls: &[libc::c_long]| -> Rules {
        calls.iter().map(|call| (*call, Vec::new())).collect()
    };

    let denial = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    install(unconditional(DENIED), denial, SeccompAction::Allow)?;
    // The stricter of two filters wins.
    let mut rules = unconditional(&[ALLOWED, DENIED].concat());
    rules.insert(libc::SYS_tgkill, one_of(0, &[std::process::id().into()])?);
    let requests = RUNTIME_REQUESTS.into_iter().chain([libc::FIONREAD, libc::FIONBIO]);
    let requests = requests.map(request_number).chain(Userfault::REQUESTS.map(u64::from));
    rules.insert(libc::SYS_ioctl, one_of(1, &Vec::from_iter(requests))?);
    // With these flags it cannot hold up the kernel, which is what exploits use it for.
    rules.insert(libc::SYS_userfaultfd, one_of(0, &[Userfault::FLAGS.bits().into()])?);
    let commands = [libc::F_GETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD_CLOEXEC];
    // musl follows the last with this.
    let commands = commands.into_iter().chain(cfg!(target_env = "musl").then_some(libc::F_SETFD));
    rules.insert(libc::SYS_fcntl, one_of(1, &Vec::from_iter(commands.map(int)))?);
    rules.insert(libc::SYS_io_uring_register, one_of(1, &[UNREGISTER_FILES.into()])?);
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        rules.insert(call, vec![when(2, SeccompCmpOp::MaskedEq(int(libc::PROT_EXEC)), 0)?]);
    }
    if connects {
        rules.insert(libc::SYS_socket, one_of(0, &[int(libc::AF_UNIX)])?);
        rules.insert(libc::SYS_connect, Vec::new());
    }
    install(rules, SeccompAction::Allow, SeccompAction::KillProcess)
}

fn install(rules: Rules, listed: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    let filter = SeccompFilter::new(rules, otherwise, listed, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::sync::mpsc;

    const ROLE: &str = "VHOST_USER_TAP_SANDBOX_CHILD";

    /// Runs again as a child, with a thread from before the filter. Being refused a file or having
    /// a panic, backtrace and all, must not kill that; making a socket must.
    #[test]
    fn a_forbidden_call_on_any_thread_kills_the_process() {
        if std::env::var_os(ROLE).is_some() {
            let (go, wait) = mpsc::channel();
            let (ready, started) = mpsc::channel();
            let thread = std::thread::spawn(move || {
                ready.send(()).unwrap();
                wait.recv().unwrap();
                assert!(
                    std::panic::catch_unwind(|| std::fs::File::open("/dev/null").unwrap()).is_err()
                );
                println!("survived");
                drop(std::os::unix::net::UnixDatagram::unbound());
                println!("escaped");
            });
            started.recv().unwrap();
            super::restrict_system_calls(false).unwrap();
            go.send(()).unwrap();
            return thread.join().unwrap();
        }
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["a_forbidden_call_on_any_thread_kills_the_process", "--nocapture"])
            .envs([(ROLE, "1"), ("RUST_BACKTRACE", "1")])
            .output()
            .unwrap();
        let output = String::from_utf8_lossy(&child.stdout);
        assert!(output.contains("survived") && !output.contains("escaped"), "{child:?}");
        assert_eq!(child.status.signal(), Some(libc::SIGSYS));
    }
}
