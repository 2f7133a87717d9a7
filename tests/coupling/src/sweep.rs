//! One sender's flood through rings of many sizes. `docs/queues.md` explains the faulty ones.

use rig::{Host, lab};

use crate::ktap::Outcome;
use crate::subject::{Reader, Subject};

/// With these, Linux 7.3 can wake a queue whose ring is full, and then drops a frame.
pub const FAULTY_RINGS: [u64; 4] = [2, 3, 32, 33];

pub fn sound_rings(host: &Host, reader: Reader) -> Outcome {
    let (subject, frames) = (Subject::new(host, reader, 1), lab::scaled(10_000));
    let mut card = subject.reader();
    let rings =
        (1..=64).chain([65, 100, 128, 256, 1000]).filter(|ring| !FAULTY_RINGS.contains(ring));
    let losses = rings.filter_map(|ring| {
        subject.resize(ring);
        let dropped = subject.flood(&mut *card, 1, frames);
        (dropped > 0).then(|| format!("a ring of {ring} dropped {dropped} of {frames} frames\n"))
    });
    match losses.collect::<String>() {
        losses if losses.is_empty() => Outcome::Pass,
        losses => Outcome::Fail(losses),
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
