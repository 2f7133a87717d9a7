//! A device's link, qdiscs and routes, over rtnetlink (rtnetlink(7)). `tap` changes them, and
//! `diagnosis` reads them.
//!
//! Invariant: a reply is read to its end, and a part of it that cannot be parsed costs only that
//! part.

mod bridge_port;
mod link;
mod qdisc;
mod socket;

pub use link::{Kind, Link};
pub use qdisc::Qdisc;
pub use socket::Netlink;
