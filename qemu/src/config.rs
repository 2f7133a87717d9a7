//! The machine to start, as QEMU's command line.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rig::sys;

use crate::Accelerator;

pub(crate) fn project(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    assert!(path.exists(), "{} is missing; run qemu/setup --all", path.display());
    path
}

const LIBRARIES: &str = "lib/x86_64-linux-gnu";

/// A program of the `part` that `qemu/setup` has unpacked.
pub fn fetched_program(part: &str, name: &str) -> Command {
    let root = project(&format!("target/rig/{part}/usr"));
    let (program, libraries) = (root.join("bin").join(name), root.join(LIBRARIES));
    // One that comes with its own C library needs the loader of that.
    let loader = libraries.join("ld-linux-x86-64.so.2");
    if !loader.exists() {
        return Command::new(program);
    }
    let mut command = Command::new(loader);
    command.arg("--library-path").arg(&libraries).arg(program);
    command
}

/// Which QEMU to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qemu {
    /// The installed one: 7.2 on Debian 12.
    System,
    /// 10.0, from Debian's backports.
    Ten,
    /// 11, from the backports for Debian 13.
    Eleven,
}

impl Qemu {
    fn directory(self) -> Option<&'static str> {
        match self {
            Self::System => None,
            Self::Ten => Some("qemu-10"),
            Self::Eleven => Some("qemu-11"),
        }
    }

    /// The program, with what it needs to find its files.
    pub fn command(self) -> Command {
        let Some(directory) = self.directory() else { return Command::new("qemu-system-x86_64") };
        let root = project(&format!("target/rig/{directory}/usr"));
        let libraries = root.join(LIBRARIES);
        let mut command = fetched_program(directory, "qemu-system-x86_64");
        command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        command.arg("-L").arg(root.join("share/qemu")).arg("-L").arg(root.join("share/seabios"));
        command
    }
}

/// What is behind one of the guest's network cards.
pub enum Nic<'a> {
    /// A vhost-user backend that listens here. QEMU reconnects to it.
    Connect(&'a Path),
    /// A vhost-user backend that connects to here.
    Listen(&'a Path),
    /// QEMU's own tap backend.
    Tap(&'a File),
    /// The kernel's vhost-net.
    VhostNet(&'a File),
}

/// What is between the guest's cards and its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Iommu {
    /// Nothing.
    #[default]
    None,
    /// Nothing, but the cards have `iommu_platform=on`.
    Absent,
    /// Intel's, and the guest maps each buffer for one use.
    Strict,
    /// Intel's, and the guest maps all its memory once.
    Static,
}

impl Iommu {
    fn exists(self) -> bool {
        matches!(self, Self::Strict | Self::Static)
    }

    fn kernel_options(self) -> &'static str {
        match self {
            Self::None | Self::Absent => "",
            Self::Strict => "intel_iommu=on iommu.strict=1",
            Self::Static => "intel_iommu=on iommu=pt",
        }
    }

    fn card_options(self, index: usize) -> String {
        let platform = ",iommu_platform=on,disable-legacy=on";
        match self {
            Self::None => String::new(),
            Self::Absent => platform.into(),
            Self::Strict | Self::Static => format!("{platform},ats=on,bus=port{index}"),
        }
    }
}

/// The machine to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Which QEMU.
    pub qemu: Qemu,
    /// The kernel's version.
    pub kernel: &'static str,
    /// More of its options.
    pub kernel_options: &'static str,
    /// The guest's CPUs.
    pub cpus: u32,
    /// The card's queue pairs.
    pub pairs: u32,
    /// More options of the card, each after a comma.
    pub device: String,
    /// The guest's memory in KiB.
    pub memory_kib: u32,
    /// The options of the memory backend.
    pub memory: &'static str,
    /// Whether it has a DIMM of 128 MiB besides.
    pub dimm: bool,
    /// Its IOMMU.
    pub iommu: Iommu,
    /// More programs for the guest's `/opt`.
    pub programs: Vec<PathBuf>,
    /// Whether it waits for a migration rather than boots.
    pub incoming: bool,
}

impl From<Qemu> for Config {
    fn from(qemu: Qemu) -> Self {
        Self {
            qemu,
            kernel: "6.12",
            kernel_options: "",
            cpus: 1,
            pairs: 1,
            device: String::new(),
            memory_kib: Self::MEMORY_MIB << 10,
            memory: "share=on",
            dimm: false,
            iommu: Iommu::None,
            programs: Vec::new(),
            incoming: false,
        }
    }
}

impl Config {
    /// The guest's usual memory in MiB.
    pub const MEMORY_MIB: u32 = 384;

    /// A guest whose card has no offloads.
    pub fn without_offloads(qemu: Qemu) -> Self {
        let mut kinds =
            vec!["csum", "guest_csum", "guest_tso4", "guest_tso6", "guest_ecn", "guest_ufo"];
        kinds.extend(["host_tso4", "host_tso6", "host_ecn", "host_ufo"]);
        if qemu != Qemu::System {
            kinds.extend(["guest_uso4", "guest_uso6", "host_uso"]);
        }
        Self { device: kinds.iter().map(|kind| format!(",{kind}=off")).collect(), ..qemu.into() }
    }

    /// The card `nic<index>`, as `-device` and `device_add` take it.
    pub fn card(&self, index: usize) -> String {
        // QEMU 7.2 crashes if an emulated guest uses MSI-X on a vhost-user card.
        let crashes = self.qemu == Qemu::System && Accelerator::best() == Accelerator::Tcg;
        let vectors = if crashes { 0 } else { 2 * self.pairs + 2 };
        // In an emulated lab, KVM ends a guest whose first kick follows a page fault (docs/lab.md).
        // With this feature, the first kick is that of a command within the driver's probe.
        let kicks_early = rig::lab::is_emulated() && Accelerator::best() == Accelerator::Kvm;
        let multiqueue = if self.pairs > 1 || kicks_early { "on" } else { "off" };
        format!(
            "virtio-net-pci,id=nic{index},netdev=net{index},mac=52:54:00:00:00:02,romfile=,vectors={vectors},mq={multiqueue}{}{}",
            self.iommu.card_options(index),
            self.device
        )
    }

    /// The kernel's image.
    pub fn kernel_path(&self) -> PathBuf {
        project(&format!("target/rig/linux-{}/vmlinuz", self.kernel))
    }

    /// Writes the guest's initramfs to `path`.
    pub fn write_initramfs(&self, path: &Path) {
        let mut parts = vec![
            project("target/rig/base.cpio"),
            project(&format!("target/rig/linux-{}/modules.cpio", self.kernel)),
        ];
        if !self.programs.is_empty() {
            assert!(
                Command::new(project("qemu/pack"))
                    .arg(path)
                    .args(&self.programs)
                    .status()
                    .unwrap()
                    .success()
            );
            parts.push(path.into());
        }
        fs::write(
            path,
            parts.iter().map(|part| fs::read(part).unwrap()).collect::<Vec<_>>().concat(),
        )
        .unwrap();
    }

    /// The kernel's options. `qemu/init` takes `shell` and `cards`.
    pub(crate) fn kernel_options(&self, shell: &str, cards: usize) -> String {
        format!(
            "console=ttyS0 quiet oops=panic rdinit=/opt/init no_timer_check mitigations=off \
             init_on_alloc=0 norandmaps memhp_default_state=online shell={shell} cards={cards} {} {}",
            self.iommu.kernel_options(),
            self.kernel_options
        )
    }

    /// QEMU with this machine, and with what is behind its cards, of which it has `plugged` at
    /// first.
    pub(crate) fn command(&self, initramfs: &Path, nics: &[Nic<'_>], plugged: usize) -> Command {
        let (size, mut command) = (self.memory_kib, self.qemu.command());
        let machine = if self.iommu.exists() { "q35" } else { "pc" };
        command
            .args(["-nodefaults", "-display", "none", "-S", "-smp", &self.cpus.to_string()])
            .args(Accelerator::best().arguments(self.cpus))
            .args(["-machine", &format!("{machine},memory-backend=memory")])
            .args(["-m", &format!("{size}K,slots=12,maxmem=2G"), "-object"])
            .arg(format!("memory-backend-memfd,id=memory,size={size}K,{}", self.memory))
            .arg("-kernel")
            .arg(self.kernel_path())
            .arg("-initrd")
            .arg(initramfs)
            .args(["-append", &self.kernel_options("ttyS1", plugged)]);
        if self.incoming {
            command.args(["-incoming", "defer"]);
        }
        if self.dimm {
            command.args(["-object", "memory-backend-memfd,id=dimm,size=128M,share=on"]);
            command.args(["-device", "pc-dimm,memdev=dimm"]);
        }
        if self.iommu.exists() {
            command.args(["-device", "intel-iommu,device-iotlb=on,intremap=off"]);
            let port = |index| format!("pcie-root-port,id=port{index},chassis={}", index + 1);
            command.args((0..nics.len()).flat_map(|index| ["-device".into(), port(index)]));
        }
        nics.iter().enumerate().for_each(|(index, nic)| self.attach(&mut command, index, nic));
        command.args((0..plugged).flat_map(|index| ["-device".into(), self.card(index)]));
        command
    }

    fn attach(&self, command: &mut Command, index: usize, nic: &Nic<'_>) {
        let retry = if self.qemu != Qemu::System { "reconnect-ms=100" } else { "reconnect=1" };
        let netdev = match nic {
            Nic::Connect(path) | Nic::Listen(path) => {
                let role = if matches!(nic, Nic::Listen(_)) { "server=on,wait=off" } else { retry };
                command.args([
                    "-chardev",
                    &format!("socket,id=vhost{index},path={},{role}", path.display()),
                ]);
                format!("vhost-user,chardev=vhost{index},queues={}", self.pairs)
            }
            Nic::Tap(queue) => format!("tap,fd={}", sys::pass(command, queue)),
            Nic::VhostNet(queue) => {
                format!("tap,fd={},vhost=on,vhostforce=on", sys::pass(command, queue))
            }
        };
        command.args(["-netdev", &format!("{netdev},id=net{index}")]);
    }
}
