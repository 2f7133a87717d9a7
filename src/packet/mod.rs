//! x

mod checksum;
mod ecn;
mod flow;
mod layout;
mod network;
mod virtio_header;

pub use checksum::Sum;
pub use ecn::mark_congestion;
#[cfg(test)]
pub use ecn::tests::udp;
pub use flow::{Check, Classifier, Sampling, Signature};
pub use layout::{Layout, Marks, TcpFlags, Transport};
pub use virtio_header::{HEADER_LEN, Header, MAX_FRAME, MIN_FRAME, Offloads, Segmentation};
