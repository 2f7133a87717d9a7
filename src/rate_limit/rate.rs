//! A limit as the operator states it, and the units that it counts in.

use std::fmt::{self, Display, Formatter};
use std::num::NonZeroU64;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a segment is taken to be, where a rate of segments has to be compared with one of bits.
const SEGMENT_BITS: u64 = 8 * 1514;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    #[strum(to_string = "bit")]
    Bits,
    /// A GSO frame counts as one.
    #[strum(to_string = "pps")]
    Frames,
    /// A GSO frame counts as the frames that it is on a wire.
    #[strum(to_string = "seg")]
    Segments,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub unit: Unit,
    pub per_second: NonZeroU64,
    /// The unused time that may be made up for.
    pub burst: Duration,
}

impl Rate {
    /// The time that this many of its units take.
    pub fn time(&self, units: u64) -> Duration {
        let nanoseconds = u128::from(units) * 1_000_000_000 / u128::from(self.per_second.get());
        Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
    }

    /// The units that take `time`, rounded up.
    pub fn units(&self, time: Duration) -> usize {
        let units = (time.as_nanos() * u128::from(self.per_second.get())).div_ceil(1_000_000_000);
        units.try_into().unwrap_or(usize::MAX)
    }

    /// The bits a second at which it lets GSO frames through, if it looks at their size.
    pub fn bits_per_second(&self) -> Option<u64> {
        match self.unit {
            Unit::Bits => Some(self.per_second.get()),
            Unit::Frames => None,
            Unit::Segments => Some(self.per_second.get().saturating_mul(SEGMENT_BITS)),
        }
    }
}

impl Display for Rate {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (mut number, mut prefixes) =
            (self.per_second.get(), ["", "k", "m", "g"].iter().peekable());
        while number.is_multiple_of(1000) && prefixes.next_if(|prefix| **prefix != "g").is_some() {
            number /= 1000;
        }
        write!(out, "{number}{}{}:{:?}", prefixes.next().unwrap_or(&""), self.unit, self.burst)
    }
}

/// An amount of traffic, in each of the units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub frames: usize,
    pub bytes: usize,
    pub segments: usize,
}

impl Traffic {
    pub const UNLIMITED: Self =
        Self { frames: usize::MAX, bytes: usize::MAX, segments: usize::MAX };

    pub fn frame(bytes: usize, segments: usize) -> Self {
        Self { frames: 1, bytes, segments }
    }

    /// What is left of it after `spent`.
    pub fn less(self, spent: Self) -> Self {
        Self {
            frames: self.frames.saturating_sub(spent.frames),
            bytes: self.bytes.saturating_sub(spent.bytes),
            segments: self.segments.saturating_sub(spent.segments),
        }
    }

    /// The larger of the two, in each unit.
    pub fn max(self, other: Self) -> Self {
        Self {
            frames: self.frames.max(other.frames),
            bytes: self.bytes.max(other.bytes),
            segments: self.segments.max(other.segments),
        }
    }

    /// Whether it has used up `quota`, in any unit.
    pub fn reaches(self, quota: Self) -> bool {
        self.frames >= quota.frames || self.bytes >= quota.bytes || self.segments >= quota.segments
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.frames += other.frames;
        self.bytes += other.bytes;
        self.segments += other.segments;
    }
}
