//! A card that comes and goes with its VM: what `libvirt` and `qemu` share.
//!
//! They start the backend as a user would, with its options and a card's file. It knows nothing
//! of them.

mod name;
mod start;

pub use name::{CardName, DIRECTORY, stable_hash};
pub use start::{await_ready, check_bridge, stop};

/// What QEMU may share without `--memory-regions`, and with it.
const USUAL_REGIONS: usize = 8;
const MOST_REGIONS: u16 = 512;

/// The `--memory-regions` for a VM with so many NUMA `nodes` and memory `modules`, if it needs
/// that. Holes cut its main memory in two.
pub fn memory_regions(nodes: usize, modules: usize) -> Option<u16> {
    (2 + nodes + modules > USUAL_REGIONS).then_some(MOST_REGIONS)
}
