//! The Internet checksum (RFC 1071).

use std::ops::{Add, Sub};

/// A ones' complement sum of 16-bit words. They are added as they lie in memory, which gives the
/// sum in the same byte order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    /// The sum of a header or a field, which starts at an even offset.
    pub fn of(bytes: &[u8]) -> Self {
        let (words, tail) = bytes.as_chunks();
        let tail = tail.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        Self(words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum::<u64>() + tail)
    }

    /// The same for a payload of up to a frame's length, with vector instructions.
    pub fn of_payload(bytes: &[u8]) -> Self {
        let (blocks, rest) = bytes.as_chunks();
        Self(sum_blocks(blocks)) + Self::of(rest)
    }

    /// A length or a protocol, as it stands in a pseudo-header.
    pub fn of_number(number: usize) -> Self {
        Self((number as u64) << 8)
    }

    /// The sum as a field: what a partial checksum starts from.
    pub fn fold(self) -> [u8; 2] {
        let fold = |sum: u64| (sum >> 32) + (sum >> 16 & 0xffff) + (sum & 0xffff);
        let [low, high, ..] = fold(fold(fold(self.0))).to_le_bytes();
        [low, high]
    }

    /// The field that makes the whole add up.
    pub fn checksum(self) -> [u8; 2] {
        self.fold().map(|byte| !byte)
    }

    /// Whether the bytes, with their checksum among them, add up.
    pub fn is_right(self) -> bool {
        self.checksum() == [0; 2]
    }
}

/// Each lane adds up 32-bit words and lets them wrap. The sum of their upper halves, which cannot
/// wrap within a frame, then gives away that of the lower ones.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn sum_blocks(blocks: &[[u8; 64]]) -> u64 {
    let (mut whole, mut upper) = (0_u32, 0_u32);
    for word in blocks.as_flattened().as_chunks().0 {
        let word = u32::from_le_bytes(*word);
        whole = whole.wrapping_add(word);
        upper = upper.wrapping_add(word >> 16);
    }
    u64::from(upper) + u64::from(whole.wrapping_sub(upper << 16))
}

impl Add for Sum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Sum {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::add(self, Self::of(&other.checksum()))
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;

    use super::*;
    use crate::packet::MAX_FRAME;

    #[test]
    fn agrees_with_another_implementation_at_every_length() {
        let mut dice = fastrand::Rng::with_seed(1);
        let random = Vec::from_iter((0..MAX_FRAME).map(|_| dice.u8(..)));
        for bytes in [random, vec![0xff; MAX_FRAME], vec![0; MAX_FRAME]] {
            for len in (0..300).chain(MAX_FRAME - 70..=MAX_FRAME) {
                let expected = Sum16BitWords::new().add_slice(&bytes[..len]).ones_complement();
                for sum in [Sum::of, Sum::of_payload] {
                    assert_eq!(sum(&bytes[..len]).checksum(), expected.to_ne_bytes(), "{len}");
                }
            }
        }
    }
}
