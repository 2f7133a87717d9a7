//! Test frames: UDP from the host to the guest, numbered, stamped and filled with a pattern.

use std::collections::HashMap;
use std::time::Duration;

/// The guest's MAC address.
pub const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 2];
/// The frames' source.
pub const HOST_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 1];
/// The frames' UDP port in the guest.
pub const PORT: u16 = 5000;
/// The shortest frame.
pub const MIN: usize = 60;

const FLOW: usize = 34;
const NUMBER: usize = 42;
const TIME: usize = 50;
const PATTERN: usize = 58;

/// The monotonic clock.
pub fn now() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).unwrap().into()
}

/// The Internet checksum.
pub fn checksum(bytes: &[u8]) -> u16 {
    let words =
        bytes.chunks(2).map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

/// Frame `number` of `flow`, which is its source port.
pub fn build(flow: u16, number: u64, len: usize) -> Vec<u8> {
    let length = |from: usize| u16::try_from(len - from).unwrap().to_be_bytes();
    let mut ip = [
        &[0x45, 0][..],
        &length(14),
        &[0, 0, 0x40, 0, 64, 17, 0, 0],
        &[192, 0, 2, 1, 192, 0, 2, 2],
    ]
    .concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum.to_be_bytes());
    let udp = [flow.to_be_bytes(), PORT.to_be_bytes(), length(FLOW), [0; 2]];
    let mut frame = [&GUEST_MAC[..], &HOST_MAC, &[8, 0], &ip, udp.as_flattened()].concat();
    frame.resize(len, 0);
    stamp(&mut frame, number, now());
    let mut words = pattern(number);
    for chunk in frame[PATTERN..].chunks_mut(8) {
        chunk.copy_from_slice(&words()[..chunk.len()]);
    }
    frame
}

/// Gives a frame another number and time, and leaves its pattern as it is.
pub fn stamp(frame: &mut [u8], number: u64, time: Duration) {
    frame[NUMBER..TIME].copy_from_slice(&number.to_le_bytes());
    frame[TIME..PATTERN].copy_from_slice(&u64::try_from(time.as_nanos()).unwrap().to_le_bytes());
}

fn pattern(mut state: u64) -> impl FnMut() -> [u8; 8] {
    move || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        state.to_be_bytes()
    }
}

fn word(frame: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*frame[at..].first_chunk().unwrap())
}

/// A frame's flow.
pub fn flow(frame: &[u8]) -> u16 {
    u16::from_be_bytes([frame[FLOW], frame[FLOW + 1]])
}

/// A frame's number.
pub fn number(frame: &[u8]) -> u64 {
    word(frame, NUMBER)
}

/// The time since a frame was stamped.
pub fn age(frame: &[u8]) -> Duration {
    now().saturating_sub(Duration::from_nanos(word(frame, TIME)))
}

/// Checks that frames are whole and that each flow is in order.
#[derive(Debug, Default)]
pub struct Checker {
    next: HashMap<u16, u64>,
    /// The frames seen.
    pub frames: u64,
    /// The frames that were skipped.
    pub gaps: u64,
}

impl Checker {
    /// Takes the next frame.
    #[track_caller]
    pub fn check(&mut self, frame: &[u8]) {
        let (flow, number) = (flow(frame), number(frame));
        assert_eq!(
            usize::from(u16::from_be_bytes([frame[16], frame[17]])) + 14,
            frame.len(),
            "length"
        );
        assert!(
            frame[..12] == *[GUEST_MAC, HOST_MAC].as_flattened() && checksum(&frame[14..FLOW]) == 0,
            "headers"
        );
        let mut words = pattern(number);
        let intact = frame[PATTERN..].chunks(8).all(|chunk| *chunk == words()[..chunk.len()]);
        assert!(intact, "frame {number} of flow {flow} is corrupt");
        let next = self.next.entry(flow).or_default();
        assert!(number >= *next, "frame {number} of flow {flow} came when {next} was due");
        self.gaps += number - *next;
        *next = number + 1;
        self.frames += 1;
    }
}
