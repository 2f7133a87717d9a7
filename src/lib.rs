//! A vhost-user-net backend that moves frames between a Linux TAP and a guest's virtio-net queues,
//! and turns congestion in the guest into backpressure on the host's qdisc.
//!
//! The product is the `vhost-user-tap` program, and [`run`] is all of it. A frame's path is in
//! `worker/rx` and `worker/tx`, and `docs/architecture.md` is the guide. A module uses only
//! those in the rows below its own, which a test checks:
//!
//! ```text
//! cli
//! daemon       libvirt     qemu
//! vhost        diagnosis   vm_card
//! worker
//! card         offload     ring
//! rx_policy    tap_io
//! take_over    tap
//! admin        netlink
//! aqm          guard       rate_limit
//! logging      packet      stats       sys
//! ```

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("vhost-user-tap needs 64-bit little-endian Linux");

mod admin;
mod aqm;
mod card;
mod cli;
mod daemon;
mod diagnosis;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod guard;
#[cfg(test)]
mod layers;
mod libvirt;
mod logging;
mod netlink;
mod offload;
mod packet;
mod qemu;
mod rate_limit;
mod ring;
mod rx_policy;
mod stats;
mod sys;
mod take_over;
mod tap;
mod tap_io;
#[cfg(test)]
mod testing;
mod vhost;
mod vm_card;
mod worker;

pub use cli::run;
