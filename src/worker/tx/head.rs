//! A private copy of the start of a frame from the guest, for a limit that counts segments, and
//! for the check of its checksum's place on a tenant's card.
//!
//! Invariant: the copy is what gets checked and what gets sent, so a guest gains nothing by
//! changing its headers in between.

use vm_memory::VolatileSlice;

use crate::packet::{HEADER_LEN, Header, MAX_HEADERS};

#[derive(Clone)]
pub struct Head {
    /// The TAP's header, and the first `len` bytes of the frame.
    bytes: [u8; HEADER_LEN + MAX_HEADERS],
    len: usize,
}

impl Head {
    /// `copy` fills a buffer from an offset into the chain, which holds the guest's header of
    /// `header_len` bytes and a frame of `frame_len`.
    pub fn new(header_len: usize, frame_len: usize, copy: impl Fn(usize, &mut [u8])) -> Self {
        let (mut bytes, len) = ([0; _], frame_len.min(MAX_HEADERS));
        copy(0, &mut bytes[..header_len]);
        copy(header_len, &mut bytes[HEADER_LEN..][..len]);
        Self { bytes, len }
    }

    pub fn segments(&self, frame_len: usize) -> usize {
        Header::of(&self.bytes).segments(&self.bytes[HEADER_LEN..][..self.len], frame_len)
    }

    pub fn has_checksum_in_place(&self) -> bool {
        Header::of(&self.bytes).has_checksum_in_place(&self.bytes[HEADER_LEN..][..self.len])
    }

    /// The whole frame: this copy, and then the rest of the chain's `parts`.
    pub fn followed_by<'m>(
        &'m mut self,
        parts: impl Iterator<Item = VolatileSlice<'m>>,
        header_len: usize,
    ) -> impl Iterator<Item = VolatileSlice<'m>> {
        let mut skip = header_len + self.len;
        let rest = parts.filter_map(move |part| {
            let rest = part.offset(skip).ok();
            skip = skip.saturating_sub(part.len());
            rest
        });
        std::iter::once(VolatileSlice::from(&mut self.bytes[..HEADER_LEN + self.len])).chain(rest)
    }
}
