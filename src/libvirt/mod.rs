//! The commands `libvirt convert` and `libvirt hook`.
//!
//! libvirt drops or ignores much of an interface once that is a vhost-user one. So `convert` moves
//! those elements into the domain's `<metadata>`, as they are, and `revert` moves them back. At each
//! start, `hook` has `settings` turn them into a card's file, and has `host` start a backend with it.
//!
//! Invariant: an element that has no equivalent here is refused, by `convert` and again by `hook`,
//! and is never ignored.

mod convert;
mod domain;
mod hook;
mod host;
mod memory;
mod network;
mod overrides;
mod revert;
mod settings;
#[cfg(test)]
mod tests;
mod xml;

pub use convert::convert;
pub use hook::hook;
pub use network::Network;
pub use revert::revert;
