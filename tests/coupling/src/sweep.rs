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
    let rings =
        (1..=64).chain([65, 100, 128, 256, 1000]).filter(|ring| !FAULTY_RINGS.contains(ring));
    let (mut sent, mut lost, mut explained, mut losses) = (0, 0, true, Vec::new());
    for ring in rings {
        subject.resize(ring);
        let dropped = subject.flood(&mut *card, 1, frames);
        sent += frames;
        if dropped > 0 {
            lost += dropped;
            explained &= batch_can_race(reader, ring);
            losses.push(format!("a ring of {ring} dropped {dropped} of {frames} frames"));
        }
    }
    if lost == 0 {
        Outcome::Pass
    } else if explained && lost <= sent / FRAMES_PER_RACE {
        Outcome::KnownFault(format!("a known fault of 7.3: {}", losses.join(", ")))
    } else {
        Outcome::Fail(losses.join("\n"))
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
