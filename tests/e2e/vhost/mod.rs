//! The vhost-user protocol, with each kind of front end.

mod bad_messages;
mod front_ends;
mod iommu;
pub mod lifecycle;
pub mod multiqueue;
pub mod postcopy;
mod ring_states;
