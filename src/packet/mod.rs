//! All that knows the format of a frame: the virtio-net header in front of it, and its own headers.
//!
//! `network` finds the IP header with etherparse, for `layout`, which `offload` uses, and for
//! `ecn`. `flow` alone walks the headers itself, since it must record each word that it looks at,
//! for the kernel's filter.
//!
//! Invariant: frames come from the guest or the network, so no content makes a function here panic
//! or read beyond the frame.

mod checksum;
mod ecn;
mod flow;
mod layout;
mod network;
mod segments;
mod virtio_header;

pub use checksum::Sum;
pub use ecn::mark_congestion;
#[cfg(test)]
pub use ecn::tests::udp;
pub use flow::{Check, Classifier, Sampling, Signature};
pub use layout::{Layout, SegmentFields, TcpFlags, Transport};
pub use segments::MAX_HEADERS;
pub use virtio_header::{
    GSO_TYPE, HEADER_LEN, Header, MAX_FRAME, MIN_FRAME, Offloads, PartialChecksum, Segmentation,
};
