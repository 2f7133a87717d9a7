//! The fuzz targets. They exist only in builds for fuzzing, and in the unit tests, which run them
//! on seeded random inputs.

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
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn random_inputs_do_no_harm(input in prop::collection::vec(any::<u8>(), 0..600)) {
            [rings, messages, flows].iter().for_each(|target| target(&input));
        }
    }
}
