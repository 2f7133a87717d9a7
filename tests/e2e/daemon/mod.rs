//! Getting the TAP and the sockets, and what goes wrong on the host.

pub mod attach;
mod faults;
mod host;
mod operations;
