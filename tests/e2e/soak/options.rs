//! The options of one backend in a soak, drawn at random.

use fastrand::Rng;

pub const RATES: [&str; 6] = ["off", "off", "400kpps", "3gbit:1ms", "400mbit", "2gbit,500kseg"];

#[derive(Clone, Debug)]
pub struct Options {
    pub words: String,
    pub mtu: usize,
    /// The backend drops no frame for having waited.
    pub lossless: bool,
}

impl Options {
    pub fn defaults(pairs: usize) -> Self {
        Self { words: format!("--queue-pairs {pairs}"), mtu: 1500, lossless: false }
    }

    /// One time in five, the defaults.
    pub fn random(random: &mut Rng, pairs: usize) -> Self {
        let mut options = Self::defaults(pairs);
        if random.u8(..5) == 0 {
            return options;
        }
        options.lossless = random.bool();
        options.mtu = *random.choice(&[1500, 9000]).unwrap();
        let (aqm, timeouts): (&[&str], &[&str]) = match options.lossless {
            true => (&["auto", "off"], &["off"]),
            false => (&["auto", "off", "fq-codel", "fq-codel"], &["2s", "100ms"]),
        };
        for (option, values) in [
            ("--aqm", aqm),
            ("--stall-timeout", timeouts),
            ("--rate-to-guest", &RATES),
            ("--rate-from-guest", &RATES),
            ("--sndbuf", &["off", "256kb"]),
            ("--coalesce", &["auto", "on", "off"]),
            ("--rx-limit", &["auto", "auto", "off", "48"]),
            ("--batch", &["64", "64", "7"]),
        ] {
            options.words += &format!(" {option} {}", random.choice(values).unwrap());
        }
        // Otherwise it has the test's engine.
        options.words += random.choice(["", "", " --io plain", " --io auto"]).unwrap();
        options
    }
}
