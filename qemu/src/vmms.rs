//! The front ends other than QEMU. Each has one card, on a backend's socket.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use rig::{Host, sys};

use crate::config::project;
use crate::machine::Files;
use crate::{Config, Machine, Qemu};

/// A VMM that is in no registry. A variable names the directory with its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum OwnBuild {
    CloudHypervisor,
    Crosvm,
}

impl OwnBuild {
    /// The name of that variable.
    pub fn variable(self) -> &'static str {
        match self {
            Self::CloudHypervisor => "VHOST_USER_TAP_CLOUD_HYPERVISOR",
            Self::Crosvm => "VHOST_USER_TAP_CROSVM",
        }
    }

    /// Its value, if it has one.
    pub fn directory(self) -> Option<PathBuf> {
        std::env::var_os(self.variable()).filter(|value| !value.is_empty()).map(Into::into)
    }

    fn program(self, name: &str) -> PathBuf {
        let program = self.directory().unwrap_or_default().join(name);
        assert!(program.is_file(), "there is no {}; see {}", program.display(), self.variable());
        program
    }
}

/// The program with which a VMM is paused and resumed.
pub struct Remote {
    vmm: OwnBuild,
    socket: PathBuf,
}

impl Remote {
    /// Stops the guest's CPUs and its devices, or has them go on.
    pub fn set_paused(&self, host: &Host, paused: bool) {
        let socket = self.socket.to_str().unwrap();
        let verb = |pause| if paused { pause } else { "resume" };
        let (program, words) = match self.vmm {
            OwnBuild::CloudHypervisor => ("ch-remote", ["--api-socket", socket, verb("pause")]),
            OwnBuild::Crosvm => ("crosvm", [verb("suspend"), "--full", socket]),
        };
        host.run([self.vmm.program(program).to_str().unwrap()].into_iter().chain(words));
    }
}

fn guest() -> Config {
    Qemu::System.into()
}

impl Machine {
    fn boot(host: &Host, vmm: Command, files: &Files, port: Option<UnixStream>) -> Self {
        let mut machine = Self::launch(host.alarm.clone(), vmm, files, port);
        machine.finish();
        machine
    }

    /// User-mode Linux: a kernel that runs as a process, and is its own front end.
    pub fn uml(host: &Host, socket: &Path) -> Self {
        let files = Files::new(&host.path(""), &Config { kernel: "uml", ..guest() });
        let (ours, theirs) = UnixStream::pair().unwrap();
        // The guest's processes are the host's too, and end with the first of their namespace.
        let mut uml = Command::new("unshare");
        // With AMX, the CPU's XSAVE area is larger than Linux 6.1's buffer for it, and its first
        // process dies. If it cannot read that area at all, it uses the older one of FXSAVE.
        if std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" amx_tile") {
            sys::forbid_ptrace(&mut uml, libc::PTRACE_GETREGSET);
        }
        let line = sys::pass(&mut uml, &theirs);
        uml.args(["--pid", "--fork", "--mount-proc", "--kill-child"])
            .arg(project("target/rig/linux-uml/usr/bin/linux.uml"))
            .args(["mem=256M", "rdinit=/opt/init", "con=null", "con0=null,fd:1", "ssl=null"])
            // So its programs keep to the registers that FXSAVE has.
            .arg("GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX,-AVX2,-AVX512F,-AVX512VL,-AVX_Fast_Unaligned_Load")
            .args(["cards=1", &format!("ssl1=fd:{line},fd:{line}")])
            .arg(format!("initrd={}", files.initramfs().display()))
            .arg(format!("uml_dir={}", host.path("").display()))
            .arg(format!("virtio_uml.device={}:1", socket.display()));
        let mut machine = Self::launch(host.alarm.clone(), uml, &files, Some(ours));
        drop(theirs);
        machine.finish();
        machine
    }

    /// Alioth, under KVM.
    pub fn alioth(host: &Host, socket: &Path) -> Self {
        let (guest, files) = (guest(), Files::new(&host.path(""), &guest()));
        let mut alioth = Command::new(project("target/rig/alioth/bin/alioth"));
        (alioth.arg("boot").arg("--kernel").arg(guest.kernel_path()))
            .arg("--initramfs")
            .arg(files.initramfs())
            .args(["--cmdline", &guest.kernel_options("ttyS0", 1), "--cpu", "count=1"])
            .args(["--memory", &format!("size={}M,backend=memfd,shared=true", Config::MEMORY_MIB)])
            .args(["--net", &format!("vu,socket={}", socket.display())]);
        Self::boot(host, alioth, &files, None)
    }

    /// Cloud Hypervisor, under KVM. The guest starts with one CPU, however many `pairs` it has.
    pub fn cloud_hypervisor(host: &Host, socket: &Path, pairs: usize) -> (Self, Remote) {
        let guest = Config { kernel_options: "maxcpus=1", ..guest() };
        let (vmm, files) = (OwnBuild::CloudHypervisor, Files::new(&host.path(""), &guest));
        let remote = Remote { vmm, socket: files.get("api") };
        let card = format!("socket={},num_queues={}", socket.display(), 2 * pairs);
        let mut command = Command::new(vmm.program("cloud-hypervisor"));
        (command.arg("--api-socket").arg(&remote.socket))
            .arg("--kernel")
            .arg(guest.kernel_path())
            .arg("--initramfs")
            .arg(files.initramfs())
            .args(["--cmdline", &guest.kernel_options("ttyS0", 1)])
            // It refuses more pairs than the VM has CPUs.
            .args(["--cpus", &format!("boot={pairs}"), "--serial", "tty", "--console", "off"])
            .args(["--memory", &format!("size={}M,shared=on", Config::MEMORY_MIB)])
            .args(["--net", &format!("vhost_user=true,mac=52:54:00:00:00:02,{card}")]);
        (Self::boot(host, command, &files, None), remote)
    }

    /// crosvm, under KVM.
    pub fn crosvm(host: &Host, socket: &Path) -> (Self, Remote) {
        let (guest, files) = (guest(), Files::new(&host.path(""), &guest()));
        let remote = Remote { vmm: OwnBuild::Crosvm, socket: files.get("api") };
        let mut crosvm = Command::new(remote.vmm.program("crosvm"));
        (crosvm.args(["run", "--disable-sandbox", "--socket"]).arg(&remote.socket))
            .arg("--initrd")
            .arg(files.initramfs())
            .args(["--params", &guest.kernel_options("ttyS0", 1)])
            .args(["--mem", &Config::MEMORY_MIB.to_string()])
            .args(["--vhost-user", &format!("net,socket={},max-queue-size=256", socket.display())])
            .arg(guest.kernel_path());
        (Self::boot(host, crosvm, &files, None), remote)
    }
}
