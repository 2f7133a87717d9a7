//! The vhost-user protocol, with each kind of front end.

mod bad_messages;
mod front_ends;
pub mod lifecycle;
pub mod multiqueue;
mod ring_states;
