//! A queue's send buffer: how much of the guest's traffic may wait in the host.
//!
//! `tun_alloc_skb` charges each frame's memory to the queue's socket until the frame is freed. A
//! write fails with `EAGAIN` once the charge has reached the buffer's size, and the queue polls
//! writable while the charge is below half of that (`sock_writeable`).

use std::fs::File;

use vm_memory::{Bytes, VolatileSlice};

use super::ioctl;
use crate::packet::GSO_TYPE;

/// More than the kernel charges for a frame beyond twice its length: an `sk_buff`, and headroom and
/// `skb_shared_info` rounded up to a power of two.
const OVERHEAD: usize = 1536;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SendBuffer {
    #[default]
    Unlimited,
    Bytes(usize),
}

impl SendBuffer {
    /// A macvtap does not tell its size, and so is given no credit.
    pub(super) fn of(queue: &File) -> Self {
        match ioctl::send_buffer(queue) {
            Ok(libc::c_int::MAX) => Self::Unlimited,
            size => Self::Bytes(size.map_or(0, |size| size.try_into().unwrap_or(0))),
        }
    }

    /// The most that the kernel charges for `len` bytes, whose first ones are `start`. There is no
    /// bound for a GSO frame, since `__udp_gso_segment` charges each of its segments.
    pub fn charge(start: Option<VolatileSlice<'_>>, len: usize) -> usize {
        let gso_type = start.and_then(|start| start.read_obj::<u8>(GSO_TYPE).ok());
        if gso_type == Some(0) { 2 * len + OVERHEAD } else { usize::MAX }
    }

    /// How many of the frames with these `charges` surely fit, while the queue is writable.
    pub fn frames_that_fit(self, charges: &[usize]) -> usize {
        let Self::Bytes(size) = self else { return charges.len() };
        let left =
            |room: &mut usize, charge: &usize| room.checked_sub(*charge).map(|left| *room = left);
        charges.iter().scan(size / 2, left).count()
    }
}
