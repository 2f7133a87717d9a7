//! The path of a frame, and the rings.

mod bad_rings;
pub mod datapath;
mod sndbuf;
