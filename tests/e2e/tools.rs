//! The programs and images that only some tests need. `tests/run` installs them by these names.

use std::path::Path;

use crate::harness::Need;

#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Tool {
    RealGuest,
    #[strum(to_string = "qemu-10")]
    QemuTen,
    #[strum(to_string = "qemu-11")]
    QemuEleven,
    Uml,
    #[strum(to_string = "linux-6.1")]
    OldKernel,
    Promtool,
    Dpdk,
    Libvirt,
    Systemd,
    Man,
    Perf,
}

/// Where `qemu/setup` puts things.
pub fn fetched(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/rig").join(path)
}

pub const PROMTOOL: &str = "prometheus/usr/bin/promtool";

impl Need for Tool {
    fn is_met(&self) -> bool {
        let installed = |program| which::which(program).is_ok();
        match self {
            // The part of a test that runs in a guest has what its other part gave it.
            _ if std::env::var_os(crate::guest::old_kernel::INSIDE).is_some() => true,
            Self::RealGuest => fetched("base.cpio").exists(),
            Self::QemuTen => fetched("qemu-10").exists(),
            Self::QemuEleven => fetched("qemu-11").exists(),
            Self::Uml => fetched("linux-uml/modules.cpio").exists(),
            Self::OldKernel => fetched("linux-6.1/modules.cpio").exists(),
            Self::Promtool => fetched(PROMTOOL).exists(),
            Self::Dpdk => installed("dpdk-testpmd"),
            Self::Libvirt => ["virsh", "libvirtd", "virt-qemu-run"].into_iter().all(installed),
            Self::Systemd => installed("systemd-analyze"),
            Self::Perf => installed("perf"),
            Self::Man => installed("man"),
        }
    }
}
