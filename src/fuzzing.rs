//! The fuzz targets. They exist only in builds for fuzzing, and in the unit tests, which run them
//! on seeded random inputs.

use arbitrary::{Arbitrary, Unstructured};

pub use crate::aqm::fuzz::flows;
pub use crate::daemon::fuzz::take_over;
pub use crate::guard::fuzz::guard;
pub use crate::offload::fuzz::offloads;
pub use crate::vhost::fuzz::messages;
pub use crate::worker::fuzz::rings;

/// Mostly a value near a limit, since a fuzzer seldom finds those of 64 bits.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub(crate) enum Number {
    Tiny(u8),
    Small(u8),
    Power(u8),
    Page(u8),
    Halves(u8, u8),
    Huge(u16),
    Any(u64),
}

impl From<Number> for u64 {
    fn from(number: Number) -> Self {
        match number {
            Number::Tiny(value) => (value % 2).into(),
            Number::Small(value) => (value % 8).into(),
            Number::Power(bit) => 1 << (bit % 64),
            Number::Page(value) => Self::from(value) << 8,
            Number::Halves(high, low) => Self::from(high) << 32 | Self::from(low % 4),
            Number::Huge(distance) => Self::MAX - Self::from(distance),
            Number::Any(value) => value,
        }
    }
}

/// The next choice in an input. Past its end, all are zero.
pub(crate) fn next<'a, T: Arbitrary<'a>>(input: &mut Unstructured<'a>) -> T {
    input.arbitrary().expect("a plain value never fails")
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
            [rings, messages, take_over, flows, offloads, guard].iter().for_each(|target| target(&input));
        }
    }
}
