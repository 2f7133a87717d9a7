//! Does for a guest what the TAP's header asks for and the guest cannot. It segments a large frame
//! as Linux's `tcp_gso_segment` and `__udp_gso_segment` do, and completes checksums.
//!
//! A frame is segmented where it lies, one segment at a time. The headers of each are written over
//! the end of the one before, which has been delivered by then.

use crate::packet::{
    HEADER_LEN, Header, Layout, MAX_FRAME, Offloads, SegmentFields, Sum, TcpFlags,
};

/// It bounds the work that one frame can cause. Linux's least MSS gives some 1,800 segments.
const MAX_SEGMENTS: usize = 2048;

/// How far a frame has been segmented.
#[derive(Clone, Copy, Debug)]
struct Progress {
    layout: Layout,
    pseudo_header: Sum,
    shared_sum: Sum,
    /// The payload of each segment but the last.
    size: usize,
    /// Where the present segment starts, its marks, and how many follow it.
    start: usize,
    fields: SegmentFields,
    following: usize,
}

impl Progress {
    /// Returns `None` unless the frame is what its header says, and has few enough segments.
    fn begin(header: Header, ethernet: &[u8]) -> Option<Self> {
        let (segmentation, layout) = (header.segmentation()?, Layout::of(ethernet)?);
        if segmentation.offload != layout.offload() || ethernet.len() > MAX_FRAME {
            return None;
        }
        let payload = ethernet.len() - layout.len;
        let pseudo_header = match header.partial_checksum() {
            // The sender knows the final destination of a packet with a source route.
            Some(partial) if partial == layout.partial_checksum() => {
                Sum::of(&layout.checksum(ethernet)) - layout.pseudo_length(payload)
            }
            Some(_) => return None,
            None => layout.pseudo_header(ethernet),
        };
        let (size, fields) = (segmentation.size, layout.fields(ethernet));
        let following = payload.saturating_sub(1) / size;
        let shared_sum = layout.shared_sum(ethernet);
        let progress =
            Self { layout, pseudo_header, shared_sum, size, start: 0, fields, following };
        (following < MAX_SEGMENTS).then_some(progress)
    }

    /// The present segment. Its checksum is complete, or `partial`.
    #[inline(never)]
    fn segment<'f>(&self, template: &[u8], frame: &'f mut [u8], partial: bool) -> &'f mut [u8] {
        let Self { layout, mut fields, .. } = *self;
        let end = frame.len().min(self.start + HEADER_LEN + layout.len + self.size);
        let segment = &mut frame[self.start..end];
        let (header, ethernet) = segment.split_at_mut(HEADER_LEN);
        let (headers, payload) = ethernet.split_at_mut(layout.len);
        if self.following > 0 {
            fields.flags -= TcpFlags::LAST;
        }
        layout.write_headers(template, headers, fields, payload.len());
        let pseudo_header = self.pseudo_header + layout.pseudo_length(payload.len());
        if partial {
            layout.set_checksum(headers, pseudo_header.fold());
            header.copy_from_slice(&Header::for_checksum(layout.partial_checksum()).0);
        } else {
            let sum = Sum::of_payload(payload)
                + self.shared_sum
                + layout.varying_sum(fields, payload.len());
            layout.set_checksum(headers, never_zero(pseudo_header + sum));
            header.fill(0);
        }
        segment
    }
}

/// To UDP, a checksum of zero means none. Linux sends its other form, whatever the protocol.
fn never_zero(sum: Sum) -> [u8; 2] {
    if sum.is_right() { [0xff; 2] } else { sum.checksum() }
}

/// Completes the checksum of a frame that is not segmented, if its header says where.
fn complete_checksum(header: Header, frame: &mut [u8]) -> Option<()> {
    let partial = header.partial_checksum().filter(|_| !header.is_segmented())?;
    let (tap_header, ethernet) = frame.split_at_mut_checked(HEADER_LEN)?;
    let covered = ethernet.get_mut(partial.start..)?;
    let checksum = never_zero(Sum::of_payload(covered));
    *covered.get_mut(partial.offset..)?.first_chunk_mut()? = checksum;
    tap_header.fill(0);
    Some(())
}

/// Works on the first frame of a queue. Frames have the TAP's header in front.
#[derive(Debug, Default)]
pub struct Segmenter {
    progress: Option<Progress>,
    /// The headers of the frame that is being segmented.
    template: Vec<u8>,
    added: usize,
}

impl Segmenter {
    /// The next part of `frame` for a guest with `offloads`. Until `advance` says that the frame is
    /// used up, each call must pass the same one. A frame that cannot be helped comes back as it
    /// is.
    #[inline]
    pub fn part<'f>(&mut self, frame: &'f mut [u8], offloads: Offloads) -> &'f mut [u8] {
        if self.progress.is_none() && !Header::of(frame).suits(offloads) {
            self.begin(frame);
        }
        match &self.progress {
            Some(progress) => {
                progress.segment(&self.template, frame, offloads.contains(Offloads::CSUM))
            }
            None => frame,
        }
    }

    #[inline(never)]
    fn begin(&mut self, frame: &mut [u8]) {
        let header = Header::of(frame);
        if complete_checksum(header, frame).is_some() {
            return;
        }
        let ethernet = frame.get(HEADER_LEN..).unwrap_or_default();
        self.progress = Progress::begin(header, ethernet);
        if let Some(progress) = &self.progress {
            ethernet[..progress.layout.len].clone_into(&mut self.template);
            self.added += progress.following;
        }
    }

    /// The present part has gone. Returns true if it was the last of its frame.
    #[inline]
    pub fn advance(&mut self) -> bool {
        if let Some(progress) = self.progress.as_mut().filter(|progress| progress.following > 0) {
            (progress.start, progress.fields) =
                (progress.start + progress.size, progress.fields.after(progress.size));
            progress.following -= 1;
            return false;
        }
        self.progress = None;
        true
    }

    /// Adds to `parts` what is left of `frame`, in a form that suits any guest if it is being
    /// segmented.
    pub fn finish(&mut self, frame: &mut [u8], parts: &mut Vec<Vec<u8>>) {
        loop {
            parts.push(match &self.progress {
                Some(progress) => progress.segment(&self.template, frame, false).into(),
                None => frame.into(),
            });
            if self.advance() {
                return;
            }
        }
    }

    /// Forgets the frame that is being segmented.
    pub fn abandon(&mut self) {
        self.progress = None;
    }

    pub fn is_idle(&self) -> bool {
        self.progress.is_none()
    }

    /// The segments that are still to come after the present part.
    pub fn following(&self) -> usize {
        self.progress.as_ref().map_or(0, |progress| progress.following)
    }

    /// By how many frames segmenting has added to the count since the last call.
    pub fn take_added(&mut self) -> usize {
        std::mem::take(&mut self.added)
    }
}
