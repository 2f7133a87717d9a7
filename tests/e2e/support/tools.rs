//! The programs and images that only some tests need. `tests/run` installs them by these names.

use std::fmt;
use std::path::Path;

use qemu_guest::{Accelerator, OwnBuild};

use crate::support::harness::Need;

#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Tool {
    RealGuest,
    #[strum(to_string = "qemu-10")]
    QemuTen,
    #[strum(to_string = "qemu-11")]
    QemuEleven,
    Uml,
    Alioth,
    /// The backend as it was in the first release that could hand over.
    #[strum(to_string = "release-d1ea2f0")]
    FirstRelease,
    /// The last release, whose filter was in nftables, with its source and its package.
    #[strum(to_string = "release-fc798cc")]
    LastRelease,
    #[strum(to_string = "linux-6.1")]
    OldKernel,
    Promtool,
    Dpdk,
    Libvirt,
    Systemd,
    Man,
    Perf,
    Sudo,
    Nft,
    Dnsmasq,
    Ifupdown,
    /// The Debian package of this checkout.
    Package,
}

/// Where `qemu/setup` puts things.
pub fn fetched(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/rig").join(path)
}

pub const PROMTOOL: &str = "prometheus/usr/bin/promtool";
pub const PACKAGE: &str = "package.deb";
pub const FIRST_RELEASE: &str = "release-d1ea2f0/bin/vhost-user-tap";
pub const LAST_RELEASE: &str = "release-fc798cc/bin/vhost-user-tap";
pub const LAST_RULES: &str = "release-fc798cc/source/packaging/tenant.nft";
pub const LAST_PACKAGE: &str = "release-fc798cc/package.deb";

impl Need for Tool {
    fn is_met(&self) -> bool {
        let installed = |program| which::which(program).is_ok();
        match self {
            // The part of a test that runs in a guest has what its other part gave it.
            _ if std::env::var_os(crate::vms::qemu::old_kernel::INSIDE).is_some() => true,
            Self::RealGuest => fetched("base.cpio").exists(),
            Self::QemuTen => fetched("qemu-10").exists(),
            Self::QemuEleven => fetched("qemu-11").exists(),
            Self::Uml => fetched("linux-uml/modules.cpio").exists(),
            Self::Alioth => fetched("alioth/bin/alioth").exists(),
            Self::FirstRelease => fetched(FIRST_RELEASE).exists(),
            Self::LastRelease => fetched(LAST_PACKAGE).exists(),
            Self::OldKernel => fetched("linux-6.1/modules.cpio").exists(),
            Self::Promtool => fetched(PROMTOOL).exists(),
            Self::Dpdk => installed("dpdk-testpmd"),
            Self::Libvirt => {
                ["virsh", "libvirtd", "virt-qemu-run", "xmllint"].into_iter().all(installed)
            }
            Self::Systemd => installed("systemd-analyze"),
            Self::Perf => installed("perf"),
            Self::Man => installed("man"),
            Self::Sudo => installed("sudo"),
            Self::Nft => installed("nft"),
            Self::Ifupdown => installed("ifup"),
            Self::Dnsmasq => installed("dnsmasq"),
            Self::Package => fetched(PACKAGE).exists(),
        }
    }
}

/// A `/dev/kvm` under which the real guest boots.
#[derive(Clone, Copy, Debug)]
pub struct Kvm;

impl fmt::Display for Kvm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("kvm")
    }
}

impl Need for Kvm {
    fn is_met(&self) -> bool {
        Tool::RealGuest.is_met() && Accelerator::best() == Accelerator::Kvm
    }
}

/// A machine that the test may change as a whole.
#[derive(Clone, Copy, Debug)]
pub struct Lab;

impl fmt::Display for Lab {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("lab")
    }
}

impl Need for Lab {
    fn is_met(&self) -> bool {
        rig::lab::is_inside()
    }
}

impl Need for OwnBuild {
    fn is_met(&self) -> bool {
        self.directory().is_some()
    }

    fn excuse(&self) -> Option<String> {
        (!self.is_met()).then(|| format!("set {} to its directory", self.variable()))
    }
}
