//! Boots the usual guest with each QEMU that is there, and saves it for an emulated lab.

use qemu_guest::{Qemu, Vm};

fn main() {
    [Qemu::System, Qemu::Ten, Qemu::Eleven]
        .into_iter()
        .filter(|qemu| qemu.is_installed())
        .for_each(Vm::save);
}
