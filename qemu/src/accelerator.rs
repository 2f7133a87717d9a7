//! Whether guests run under KVM or are emulated.

use std::process::{Command, Stdio};
use std::sync::OnceLock;

use crate::config::project;
use crate::{Config, Qemu};

/// What runs a guest's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Accelerator {
    /// The processor.
    Kvm,
    /// QEMU's emulator.
    Tcg,
}

impl Accelerator {
    /// KVM if `qemu/accel` finds that it works.
    pub fn best() -> Self {
        static BEST: OnceLock<Accelerator> = OnceLock::new();
        *BEST.get_or_init(|| {
            let mut probe = Command::new(project("qemu/accel"));
            probe.arg(Config::from(Qemu::System).kernel_path()).stderr(Stdio::inherit());
            let answer = String::from_utf8(probe.output().unwrap().stdout).unwrap();
            answer.trim().parse().expect("an answer from qemu/accel")
        })
    }

    /// Whether guests are emulated, inside a lab that is.
    pub(crate) fn is_emulated_twice() -> bool {
        rig::lab::is_emulated() && Self::best() == Self::Tcg
    }

    pub(crate) fn arguments(self, cpus: u32) -> &'static [&'static str] {
        match self {
            Self::Kvm => &["-accel", "kvm", "-cpu", "host"],
            // With a thread for each, one CPU can run its old translation of code that another has
            // patched, and the guest's kernel dies of an `int3` that is no longer there.
            Self::Tcg if cpus > 1 => &["-accel", "tcg,thread=single"],
            Self::Tcg => &["-accel", "tcg"],
        }
    }
}
