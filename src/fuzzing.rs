//! The fuzz targets. They exist only in builds for fuzzing, and in the unit tests, which run them
//! on seeded random inputs and on each input in `fuzz/regressions`.

pub use crate::flow::fuzz::flows;
pub use crate::vhost::fuzz::messages;
pub use crate::worker::fuzz::rings;

/// An input, as a source of choices. Past its end, all are zero.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(most.min(self.0.len()));
        taken
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    pub fn word(&mut self) -> u16 {
        u16::from_le_bytes([self.byte(), self.byte()])
    }

    /// Mostly a value near a limit, since a fuzzer seldom finds those of 64 bits.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            choice @ 0..128 => (choice % 8).into(),
            choice @ 128..192 => 1 << (choice - 128),
            192..224 => u64::from(self.byte()) << 8,
            224..240 => u64::from(self.byte()) << 32 | u64::from(self.byte() % 4),
            240..248 => u64::MAX - u64::from(self.word()),
            _ => (0..4).fold(0, |number, _| number << 16 | u64::from(self.word())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    type Target = fn(&[u8]);
    const TARGETS: [(&str, Target); 3] =
        [("rings", rings), ("messages", messages), ("flows", flows)];

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn random_inputs_do_no_harm(input in prop::collection::vec(any::<u8>(), 0..600)) {
            TARGETS.iter().for_each(|(_, target)| target(&input));
        }
    }

    #[test]
    fn inputs_that_once_failed_do_no_harm() {
        for (name, target) in TARGETS {
            let directory =
                Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/regressions").join(name);
            for file in fs::read_dir(directory).into_iter().flatten() {
                target(&fs::read(file.unwrap().path()).unwrap());
            }
        }
    }
}
