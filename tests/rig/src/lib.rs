//! The rig that the tests, the benchmarks and the demo share.
//!
//! A [`Host`] is a private network namespace. In it, a [`Backend`] runs as a process, a [`Wire`]
//! sends and receives on its TAP, and a [`Guest`] plays front end and virtio driver. The rig shares
//! no code with the backend, and reports every failure by panicking.

mod alarm;
mod backend;
mod card;
mod control;
mod driver;
pub mod features;
pub mod figures;
pub mod frame;
mod guest;
mod host;
mod iommu;
mod kernel;
pub mod lab;
mod memory;
mod neighbours;
mod nic;
pub mod packet;
mod postcopy;
mod process;
pub mod protocol;
mod queue;
mod relay;
mod shift;
mod stats;
pub mod sys;
mod vmm;
mod wait;
mod wire;

pub use alarm::Alarm;
pub use backend::Backend;
pub use card::{Card, VhostNet, VhostUser};
pub use control::Control;
pub use driver::{Driver, Kicks};
pub use guest::Guest;
pub use host::{Drops, Host, QdiscCounts, TAP, artefact, bridge};
pub use iommu::Iommu;
pub use kernel::{KernelFeature, kernel_release};
pub use memory::Memory;
pub use neighbours::{Behaviour, Neighbours};
pub use nic::{Received, Rx, Tx};
pub use postcopy::Postcopy;
pub use process::Process;
pub use queue::{Descriptor, Queue};
pub use shift::Shift;
pub use stats::Stats;
pub use vmm::{Halt, Vmm};
pub use wait::{TIMEOUT, holds_within, wait_for, wait_until};
pub use wire::Wire;
