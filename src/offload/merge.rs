//! Merges the frames of a flow in one batch into large ones, by the rules of Linux's GRO.
//!
//! A frame joins a run only if the kernel's segmentation gives it back byte for byte. With `on`, a
//! meaningless IPv4 ID may differ. Everything is decided on private copies, and those are what is sent.
//!
//! A run goes out in the place of its first frame. Its others so overtake frames of other flows,
//! but none of their own, and none whose flow is unknown.

use std::ops::Range;

use super::coalescing::Coalescing;
use super::trigger::Trigger;
use crate::packet::{
    HEADER_LEN, Header, Layout, MAX_HEADERS, SegmentFields, Segmentation, Sum, TcpFlags, Transport,
};
use crate::tap_io::MAX_BATCH;

/// Room for the guest's header, and for all those of a frame.
const HEAD: usize = HEADER_LEN + MAX_HEADERS;
/// The longest run, with its headers: within what any kernel and any length field takes.
const MAX_RUN: usize = 65_535;
/// Linux raises a shorter TCP segment size to this.
const MIN_TCP_SEGMENT: usize = 8;
/// The places in the hash table of flows. It is never over half full, so a search ends soon.
const TABLE: usize = 2 * MAX_BATCH as usize;

/// A batch of frames in the guest's memory, each behind the guest's header.
pub trait Frames {
    /// The length of each, without that header; or `None` for one that is not to be sent.
    fn lens(&self) -> impl Iterator<Item = Option<usize>>;
    /// Fills `to` from a frame, starting `offset` bytes into that header.
    fn copy(&self, frame: usize, offset: usize, to: &mut [u8]);
}

/// Which frames may be merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    Batch,
    /// For a device that may take only the first writes of a batch.
    Neighbours,
}

/// How a frame is sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Alone,
    /// In its place go these of the merged bytes, which start with the TAP's header.
    Leads(Range<usize>),
    /// It went with this earlier frame.
    Follows(usize),
}

/// What is known of one frame.
#[derive(Clone)]
struct Entry {
    /// A copy of its first bytes, with the Ethernet header at `HEADER_LEN`.
    head: [u8; HEAD],
    /// Without the guest's header.
    len: usize,
    flow: u64,
    /// The next frame of its flow.
    next: Option<usize>,
}

impl Entry {
    fn headers(&self) -> &[u8] {
        &self.head[HEADER_LEN..HEAD.min(HEADER_LEN + self.len)]
    }
}

/// A run while it grows.
struct Run<'e> {
    layout: Layout,
    template: &'e [u8],
    pseudo_header: Sum,
    /// The payload of each frame but the last, and that of all so far.
    size: usize,
    payload: usize,
    /// What the next frame must have.
    fields: SegmentFields,
    takes_any_id: bool,
    /// Its last frame was short or pushed, so it takes no more.
    closing_flags: Option<TcpFlags>,
}

impl<'e> Run<'e> {
    /// An empty run, for frames like `first`.
    fn like(first: &'e Entry, coalescing: Coalescing) -> Option<Self> {
        let template = first.headers();
        let layout = Layout::of(template).filter(Layout::is_plain)?;
        let (size, fields) = (first.len - layout.len, layout.fields(template));
        let suitable = match layout.transport {
            Transport::Tcp => {
                fields.flags - TcpFlags::ECE == TcpFlags::ACK && size >= MIN_TCP_SEGMENT
            }
            Transport::Udp => size > 0 && layout.checksum(template) != [0; 2],
        };
        (suitable && coalescing.merges(layout.offload())).then(|| Self {
            layout,
            template,
            pseudo_header: layout.pseudo_header(template),
            size,
            payload: 0,
            fields,
            takes_any_id: !layout.has_id() || (coalescing.is_eager && layout.has_free_id(template)),
            closing_flags: None,
        })
    }

    /// The payload's length and the fields of `entry`, if its headers are those of the next segment.
    fn admits(&self, entry: &Entry) -> Option<(usize, SegmentFields)> {
        let (layout, headers) = (self.layout, entry.headers().get(..self.layout.len)?);
        let (payload, own) = (entry.len - layout.len, layout.fields(headers));
        if self.closing_flags.is_some()
            || !(1..=self.size).contains(&payload)
            || layout.len + self.payload + payload > MAX_RUN
        {
            return None;
        }
        let id = if self.takes_any_id { own.id } else { self.fields.id };
        let fields = SegmentFields {
            id,
            flags: self.fields.flags | own.flags & TcpFlags::LAST,
            ..self.fields
        };
        let mut expected = [0; HEAD];
        layout.write_headers(self.template, &mut expected, fields, payload);
        layout.set_checksum(&mut expected, layout.checksum(headers));
        (*headers == expected[..layout.len]).then_some((payload, fields))
    }

    /// Whether the checksum that the kernel will make is the one that the frame would have had.
    fn has_right_checksum(&self, header: Header, headers: &[u8], payload: &[u8]) -> bool {
        let (layout, field) = (self.layout, self.layout.checksum(headers));
        let pseudo_header = self.pseudo_header + layout.pseudo_length(payload.len());
        if header.asks_only_for(Some(layout.partial_checksum())) {
            return field == pseudo_header.fold();
        }
        // Zero has two forms, and to UDP one of them means that there is no checksum.
        header.asks_only_for(None)
            && !matches!(field, [0, 0] | [0xff, 0xff])
            && (pseudo_header
                + Sum::of(layout.transport_header(headers))
                + Sum::of_payload(payload))
            .is_right()
    }

    fn add(&mut self, payload: usize, fields: SegmentFields) {
        self.payload += payload;
        self.fields = fields.after(payload);
        if payload < self.size || fields.flags.intersects(TcpFlags::LAST) {
            self.closing_flags = Some(fields.flags);
        }
    }

    /// Writes the TAP's header and those of the large frame.
    fn finish(self, to: &mut [u8]) {
        let Self { layout, template, size, payload, .. } = self;
        let (header, headers) = to.split_at_mut(HEADER_LEN);
        let first = layout.fields(template);
        let fields = SegmentFields { flags: self.closing_flags.unwrap_or(first.flags), ..first };
        layout.write_headers(template, headers, fields, payload);
        layout.set_checksum(headers, (self.pseudo_header + layout.pseudo_length(payload)).fold());
        let segmentation = Segmentation { offload: layout.offload(), size };
        let asked = Header::for_checksum(layout.partial_checksum());
        header.copy_from_slice(&asked.with_segmentation(segmentation, layout.len).0);
    }
}

pub struct Merger {
    coalescing: Coalescing,
    span: Span,
    trigger: Trigger,
    /// The present batch is to be merged.
    is_active: bool,
    /// The length of the guest's header.
    header_len: usize,
    entries: Vec<Entry>,
    roles: Vec<Role>,
    /// It grows to the bytes of the largest batch that could be merged.
    merged: Vec<u8>,
}

impl Merger {
    pub fn new(coalescing: Coalescing, span: Span, header_len: usize) -> Self {
        let blank = Entry { head: [0; HEAD], len: 0, flow: 0, next: None };
        let entries = vec![blank; if coalescing.is_on() { MAX_BATCH.into() } else { 0 }];
        let roles = Vec::with_capacity(MAX_BATCH.into());
        Self {
            coalescing,
            span,
            trigger: Trigger::default(),
            is_active: coalescing.is_eager,
            header_len,
            entries,
            roles,
            merged: Vec::new(),
        }
    }

    /// Returns whether it will try to merge the next batch of a ring that has so many `frames`.
    pub fn begin_batch(&mut self, frames: usize) -> bool {
        let Coalescing { is_eager, .. } = self.coalescing;
        self.is_active = self.coalescing.is_on() && (is_eager || self.trigger.fires(frames));
        self.is_active
    }

    /// Returns the role of each of up to `MAX_BATCH` frames, and the merged bytes.
    pub fn merge(&mut self, frames: &impl Frames) -> (&[Role], &mut [u8]) {
        self.roles.clear();
        self.roles.extend(frames.lens().map(|_| Role::Alone));
        if self.is_active && self.roles.len() > 1 {
            self.link_flows(frames);
            let mut end = 0;
            for first in 0..self.roles.len() {
                if self.roles[first] == Role::Alone && self.entries[first].next.is_some() {
                    end = self.gather(frames, first, end).unwrap_or(end);
                }
            }
            let spared = self.roles.iter().filter(|role| matches!(role, Role::Follows(_))).count();
            self.trigger.on_tried(self.roles.len(), spared);
        }
        (&self.roles, &mut self.merged)
    }

    /// Copies the headers, and links each frame to the next that might follow it.
    fn link_flows(&mut self, frames: &impl Frames) {
        // The last frame of each flow, by open addressing.
        let mut last = [None::<u8>; TABLE];
        for (number, len) in (0..MAX_BATCH).zip(frames.lens()) {
            let (index, start) = (usize::from(number), HEADER_LEN - self.header_len);
            let entry = &mut self.entries[index];
            (entry.len, entry.next) = (len.unwrap_or(0), None);
            if len.is_some() {
                frames.copy(index, 0, &mut entry.head[start..HEAD.min(HEADER_LEN + entry.len)]);
            }
            let Some(flow) = Layout::of(entry.headers()).map(|layout| layout.flow(entry.headers()))
            else {
                last.fill(None);
                continue;
            };
            entry.flow = flow;
            let mut place = usize::from(flow.to_be_bytes()[0]) % TABLE;
            while last[place].is_some_and(|other| self.entries[usize::from(other)].flow != flow) {
                place = (place + 1) % TABLE;
            }
            if let Some(previous) = last[place].replace(number).map(usize::from)
                && (self.span == Span::Batch || previous + 1 == index)
            {
                self.entries[previous].next = Some(index);
            }
        }
    }

    /// Builds the run that starts with frame `first` at `start` in the merged bytes, and returns
    /// its end. Returns `None` if no other frame joins it.
    fn gather(&mut self, frames: &impl Frames, first: usize, start: usize) -> Option<usize> {
        let mut run = Run::like(&self.entries[first], self.coalescing)?;
        let payload_at = start + HEADER_LEN + run.layout.len;
        let mut next = Some(first);
        while let Some(index) = next {
            let entry = &self.entries[index];
            let Some((len, fields)) = run.admits(entry) else { break };
            let place = payload_at + run.payload..payload_at + run.payload + len;
            if self.merged.len() < place.end {
                self.merged.resize(place.end, 0);
            }
            let payload = &mut self.merged[place];
            frames.copy(index, self.header_len + run.layout.len, payload);
            let header = Header::of(&entry.head[HEADER_LEN - self.header_len..]);
            if !run.has_right_checksum(header, entry.headers(), payload) {
                break;
            }
            run.add(len, fields);
            self.roles[index] = Role::Follows(first);
            next = entry.next;
        }
        let bytes = start..payload_at + run.payload;
        if run.payload <= run.size {
            self.roles[first] = Role::Alone;
            return None;
        }
        run.finish(&mut self.merged[bytes.clone()]);
        self.roles[first] = Role::Leads(bytes.clone());
        Some(bytes.end)
    }
}
