//! One sender's flood through rings of many sizes. `docs/queues.md` explains the faulty ones.

use rig::{Host, lab};

use crate::ktap::Outcome;
use crate::subject::{MAX_BATCH, Reader, Subject};

/// With these, Linux 7.3 can wake a queue whose ring is full, and then drops a frame.
pub const FAULTY_RINGS: [u64; 4] = [2, 3, 32, 33];

/// Of all the frames of `sound_rings`, the race of a batch may drop one in so many.
const FRAMES_PER_RACE: u64 = 10_000;

/// vhost-net frees a batch of slots, and then tells `__tun_wake_queue`. If the sender fills them in
/// between and the batch is half the ring, Linux 7.3 wakes a queue whose ring is full.
fn batch_can_race(reader: Reader, ring: u64) -> bool {
    reader == Reader::VhostNet && ring / 2 <= MAX_BATCH.into()
}

pub fn sound_rings(host: &Host, reader: Reader) -> Outcome {
    let (subject, frames) = (Subject::new(host, reader, 1), lab::scaled(10_000));
    let mut card = subject.reader();
    let rings = Vec::from_iter(
        (1..=64).chain([65, 100, 128, 256, 1000]).filter(|ring| !FAULTY_RINGS.contains(ring)),
    );
    let losses = Vec::from_iter(rings.iter().filter_map(|&ring| {
        subject.resize(ring);
        let dropped = subject.flood(&mut *card, 1, frames);
        (dropped > 0).then_some((ring, dropped))
    }));
    let lost: u64 = losses.iter().map(|(_, dropped)| dropped).sum();
    let is_rare = lost <= rings.len() as u64 * frames / FRAMES_PER_RACE;
    let lines =
        Vec::from_iter(losses.iter().map(|(ring, dropped)| {
            format!("a ring of {ring} dropped {dropped} of {frames} frames")
        }));
    if losses.is_empty() {
        Outcome::Pass
    } else if is_rare && losses.iter().all(|&(ring, _)| batch_can_race(reader, ring)) {
        Outcome::KnownFault(format!("a known fault of 7.3: {}", lines.join(", ")))
    } else {
        Outcome::Fail(lines.join("\n"))
    }
}

pub fn faulty_ring(host: &Host, reader: Reader, ring: u64) -> Outcome {
    let (subject, frames) = (Subject::new(host, reader, ring), lab::scaled(200_000));
    match subject.flood(&mut *subject.reader(), 1, frames) {
        0 => Outcome::Noted(format!("a known fault of 7.3, not seen in {frames} frames")),
        // The known fault is a race that is seldom lost.
        dropped if dropped > frames / 100 => {
            Outcome::Fail(format!("{dropped} of {frames} dropped"))
        }
        dropped => Outcome::KnownFault(format!(
            "a known fault of 7.3: {dropped} of {frames} frames dropped"
        )),
    }
}
