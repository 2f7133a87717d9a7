//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// A property test's settings: the same cases on every run, unless `PROPTEST_RNG_SEED` is set.
pub fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
