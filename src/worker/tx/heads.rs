//! Private copies of the starts of a batch's frames, for a tenant's filter and for a limit that
//! counts segments.
//!
//! Invariant: the copy is what gets checked and what gets sent, so a guest gains nothing by
//! changing its headers in between.

use std::ops::Range;

use vm_memory::VolatileSlice;

use crate::guard::Frame;
use crate::packet::{HEADER_LEN, Header};
use crate::tap_io::MAX_BATCH;

/// The most of a frame that is copied. A frame of the usual MTU is copied whole, which costs less
/// than a write in two pieces. So are all that the guard reads to their end.
pub const HEAD_LEN: usize = 2048;

/// Each head is the TAP's header, and the first bytes of a frame.
pub struct Heads {
    bytes: Vec<u8>,
    len: usize,
}

/// Where one is.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    start: usize,
    end: usize,
}

impl Head {
    fn range(self) -> Range<usize> {
        self.start..self.end
    }

    /// How many of its frame's bytes it has.
    pub fn frame_bytes(self) -> usize {
        self.end - self.start - HEADER_LEN
    }

    /// `all` is from [`Heads::all`].
    #[inline]
    pub fn within(self, all: VolatileSlice<'_>) -> VolatileSlice<'_> {
        all.subslice(self.start, self.end - self.start).expect("a head of this batch")
    }
}

impl Heads {
    /// Only the pages that are used take memory.
    pub fn new() -> Self {
        Self { bytes: vec![0; usize::from(MAX_BATCH) * (HEADER_LEN + HEAD_LEN)], len: 0 }
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds that of a frame of `frame_len` bytes. `fill` gets room for the header and the start.
    #[inline]
    pub fn push(&mut self, frame_len: usize, fill: impl FnOnce(&mut [u8])) -> Head {
        let head = Head { start: self.len, end: self.len + HEADER_LEN + frame_len.min(HEAD_LEN) };
        fill(&mut self.bytes[head.range()]);
        self.len = head.end;
        head
    }

    pub fn get(&self, head: Head) -> &[u8] {
        &self.bytes[head.range()]
    }

    #[inline]
    pub fn frame(&self, head: Head, len: usize) -> Frame<'_> {
        let (header, head) = self.bytes[head.range()].split_first_chunk().expect("a header");
        Frame { header: Header(*header), head, len }
    }

    /// The heads, which have these `lens` with their headers.
    #[inline]
    pub fn each(
        &mut self,
        lens: impl Iterator<Item = usize> + Clone,
    ) -> impl Iterator<Item = VolatileSlice<'_>> + Clone {
        let (all, mut end) = (self.all(), 0);
        lens.map(move |len| {
            end += len;
            Head { start: end - len, end }.within(all)
        })
    }

    pub fn all(&mut self) -> VolatileSlice<'_> {
        VolatileSlice::from(&mut self.bytes[..])
    }
}
