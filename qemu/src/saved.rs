//! A guest that was booted on the host, for the benchmarks in an emulated lab.
//!
//! They emulate it a second time, since figures from the lab's KVM would measure its exits. A boot
//! would then take five minutes, so it starts from a saved state, and gets its cards afterwards.

use std::path::PathBuf;

use rig::{Alarm, Host};

use crate::config::project;
use crate::machine::Files;
use crate::{Config, Nic, Qemu, Vm};

fn state() -> PathBuf {
    project("target/rig").join("saved-guest")
}

/// Whether `config` is the saved guest, apart from its cards.
pub(crate) fn fits(config: &Config) -> bool {
    *config == Config { pairs: config.pairs, device: config.device.clone(), ..Qemu::Ten.into() }
}

/// Boots the guest without a card, and saves it.
pub fn save_guest() {
    let (directory, config) = (tempfile::tempdir().unwrap(), Qemu::Ten.into());
    let files = Files::new(directory.path(), &config);
    let mut vm = Vm::launch(Alarm::default(), config.command(&files.initramfs(), &[], 0), &files);
    vm.finish();
    vm.save_to(&state());
}

pub(crate) fn restore(host: &Host, config: &Config, nics: &[Nic<'_>]) -> Vm {
    assert!(state().exists(), "{} is missing; run qemu/setup saved-guests", state().display());
    let (files, waiting) =
        (Files::new(&host.path(""), config), Config { incoming: true, ..config.clone() });
    let mut vm =
        Vm::launch(host.alarm.clone(), waiting.command(&files.initramfs(), nics, 0), &files);
    vm.load_from(&state());
    for index in 0..nics.len() {
        assert_eq!(vm.monitor(&format!("device_add {}", config.card(index))), "");
        vm.sh(&format!("await-card eth{index} 180"));
    }
    if !nics.is_empty() {
        vm.sh("nic-up");
    }
    vm
}
