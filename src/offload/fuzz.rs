//! The fuzz target for the header parser, merging and splitting.

use arbitrary::Unstructured;
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice, VlanId};

use super::{Coalescing, Frames, Merger, Role, Segmenter, Span};
use crate::fuzzing::next;
use crate::packet::{HEADER_LEN, Header, Layout, Offloads};
use crate::tap_io::MAX_BATCH;

impl Frames for Vec<Vec<u8>> {
    fn lens(&self) -> impl Iterator<Item = Option<usize>> {
        self.iter().map(|frame| frame.len().checked_sub(HEADER_LEN))
    }

    fn copy(&self, frame: usize, offset: usize, to: &mut [u8]) {
        to.copy_from_slice(&self[frame][offset..][..to.len()]);
    }
}

/// Segment `number` of a flow, behind a blank header. The bits of `flow` choose its protocols.
fn segment(flow: u8, number: u8, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let (v4, v6) = ([10, 0, 0, 1], [0x20; 16]);
    let ip = match flow & 3 {
        0 => link.ipv4(v4, v4, 64),
        1 => link.ipv6(v6, v6, 64),
        2 => link.single_vlan(VlanId::ZERO).ipv4(v4, v4, 64),
        _ => link.single_vlan(VlanId::ZERO).ipv6(v6, v6, 64),
    };
    let mut frame = vec![0; HEADER_LEN];
    match flow & 4 {
        0 => ip.udp(flow.into(), 1).write(&mut frame, payload),
        _ => ip.tcp(flow.into(), 1, 9 * u32::from(number), 1).ack(1).write(&mut frame, payload),
    }
    .unwrap();
    frame
}

/// The parts of `frame` for a guest without offloads, without their headers.
fn split(mut frame: Vec<u8>) -> Vec<Vec<u8>> {
    let (mut segmenter, mut parts) = (Segmenter::default(), Vec::new());
    loop {
        let part = segmenter.part(&mut frame, Offloads::empty());
        parts.push(part.get(HEADER_LEN..).unwrap_or_default().to_vec());
        if segmenter.advance() {
            assert_eq!(segmenter.take_added(), parts.len() - 1);
            return parts;
        }
    }
}

/// Where both parsers find a payload, it must be the same.
fn parse(ethernet: &[u8]) {
    let theirs = SlicedPacket::from_ethernet(ethernet).ok().and_then(|packet| packet.transport);
    let payload = match &theirs {
        Some(TransportSlice::Tcp(tcp)) => Some(tcp.payload()),
        Some(TransportSlice::Udp(udp)) => Some(udp.payload()),
        _ => None,
    };
    if let (Some(layout), Some(payload)) = (Layout::of(ethernet), payload) {
        assert_eq!(ethernet[layout.len..].as_ptr(), payload.as_ptr());
    }
}

/// Builds a batch of frames and damages some. Each must be safe to segment, and segmenting a merged
/// run must give back its frames.
pub fn offloads(input: &[u8]) {
    let (mut input, mut numbers, mut frames) = (Unstructured::new(input), [0; 8], Vec::new());
    while !input.is_empty() && frames.len() < MAX_BATCH.into() {
        let (choice, fill) = (next::<u8>(&mut input), next::<u8>(&mut input));
        let number = &mut numbers[usize::from(choice % 8)];
        let mut frame = segment(choice % 8, *number, &[fill; 9][..9 - usize::from(fill % 16 == 0)]);
        *number += 1;
        if choice >= 224 {
            let changes: Vec<(u8, u8)> = next(&mut input);
            for (at, value) in changes {
                frame.get_mut(usize::from(at % 128)).into_iter().for_each(|byte| *byte = value);
            }
            frame.truncate(usize::from(fill) * 2);
        }
        parse(frame.get(HEADER_LEN..).unwrap_or_default());
        split(frame.clone());
        frames.push(frame);
    }

    let mut merger = Merger::new(Coalescing::on(Offloads::all()), Span::Batch, HEADER_LEN);
    let (roles, merged) = merger.merge(&frames);
    for (first, role) in roles.iter().enumerate() {
        let Role::Leads(bytes) = role else { continue };
        let run = merged[bytes.clone()].to_vec();
        assert!(Header::of(&run).is_segmented());
        let members = (0..roles.len()).filter(|i| *i == first || roles[*i] == Role::Follows(first));
        let originals = Vec::from_iter(members.flat_map(|index| split(frames[index].clone())));
        let parts = split(run);
        assert_eq!(parts.len(), originals.len());
        for (part, original) in parts.iter().zip(&originals) {
            let (layout, mut expected) = (Layout::of(original).unwrap(), original.clone());
            if layout.has_free_id(original) {
                let mut fields = layout.fields(original);
                fields.id = layout.fields(part).id;
                layout.write_headers(original, &mut expected, fields, original.len() - layout.len);
            }
            assert_eq!(*part, expected);
        }
    }
}
