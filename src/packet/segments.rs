//! How many frames a GSO frame is on a wire, as `qdisc_pkt_len_init` counts them.

use super::layout::Layout;
use super::virtio_header::{Header, Segmentation};

/// Ethernet with two tags, IPv6, and TCP with all options.
pub const MAX_HEADERS: usize = 22 + 40 + 60;

impl Header {
    /// For a frame of `len` bytes, whose first ones are `start`.
    #[inline]
    pub fn segments(&self, start: &[u8], len: usize) -> usize {
        let Some(Segmentation { size, .. }) = self.segmentation() else { return 1 };
        // `hdr_len` is only a hint. Headers that cannot be parsed count as payload.
        let headers = Layout::of(start).map_or(0, |layout| layout.len);
        len.saturating_sub(headers).div_ceil(size).max(1)
    }
}
