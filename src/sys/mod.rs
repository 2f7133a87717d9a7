//! System calls that the standard library and nix do not offer safely. With `tap::ioctl` and
//! `tap_io`, this is all the `unsafe` code.
//!
//! Invariant: each function is safe to call, and each descriptor that it returns has one owner.

mod calls;
mod inherited;
mod long_path;
mod socket;
mod userfault;

pub use calls::{
    User, end_with_parent, leave_out_of_core_dumps, replace_socket, request_number,
    set_nonblocking, spawn_daemon,
};
pub use inherited::Inherited;
pub use long_path::{bind_any_path, with_short_path};
pub use socket::{Received, peek, receive, try_receive, unread_bytes};
pub use userfault::{Userfault, is_present};
