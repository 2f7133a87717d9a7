//! Boots a guest and saves it, for the benchmarks in an emulated lab.

fn main() {
    qemu_guest::save_guest();
}
