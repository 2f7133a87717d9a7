//! x

mod calls;
mod inherited;
mod socket;

pub use calls::{redirect, request_number, set_nonblocking, spawn_daemon};
pub use inherited::Inherited;
pub use socket::{Received, peek, receive, try_receive, unread_bytes};
