//! Finds a frame's flow in its headers, through VLANs and tunnels, as Linux's flow dissector does.
//!
//! The walk learns about a frame only through [`Check`]s of single words. Hashed, those name the
//! flow. Listed, they are a [`Signature`] by which the kernel can recognise it.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::ops::RangeInclusive;

use etherparse::{EtherType, IpNumber};

use super::network::{IPV6_EXTENSIONS, PPP_IPV4, PPP_IPV6, PPPOE_LEN, PPPOE_SESSION, VLAN};

/// The walk ends after this many headers, which bounds its cost. Two VLANs, PPPoE and a tunnel fit.
const MAX_HEADERS: usize = 12;

/// RFC 5332, section 4: unicast and multicast.
const MPLS: [EtherType; 2] = [EtherType(0x8847), EtherType(0x8848)];
/// Ethernet inside GRE.
const BRIDGED: EtherType = EtherType(0x6558);

/// A fact about the big-endian word at `offset`: its bits in `mask` are `value`, or they are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub offset: u32,
    pub mask: u32,
    pub value: u32,
    pub equal: bool,
}

impl Check {
    fn add_to(self, hasher: &mut impl Hasher) {
        (self.value + u32::from(!self.equal)).hash(hasher);
    }
}

/// What all frames of one flow have in common, and no other frame has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub lens: RangeInclusive<u32>,
    pub checks: Vec<Check>,
}

impl Signature {
    pub fn of(frame: &[u8]) -> Self {
        let mut checks = Vec::new();
        let missing = walk(frame, |check| checks.push(check)).err();
        let shortest = checks.iter().map(|check| check.offset + 4).max().unwrap_or(0);
        Self { lens: shortest..=missing.map_or(u32::MAX, |Missing(offset)| offset + 3), checks }
    }
}

/// A flow, of which the kernel should keep only a random part.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sampling {
    pub signature: Signature,
    /// Out of [`Sampling::ALL`].
    pub keep: u32,
}

impl Sampling {
    pub const ALL: u32 = 1 << 16;

    pub fn drops(&self) -> bool {
        self.keep < Self::ALL
    }
}

/// Hashes flows with a key of its own, so that no sender can aim at another's queue.
#[derive(Debug, Default)]
pub struct Classifier(RandomState);

impl Classifier {
    pub fn flow(&self, frame: &[u8]) -> u64 {
        let mut hasher = self.0.build_hasher();
        // A truncated frame has the flow of what there is.
        let _ = walk(frame, |check| check.add_to(&mut hasher));
        hasher.finish()
    }

    /// The flow of the frames that have this signature.
    pub fn flow_of(&self, signature: &Signature) -> u64 {
        let mut hasher = self.0.build_hasher();
        signature.checks.iter().for_each(|check| check.add_to(&mut hasher));
        hasher.finish()
    }
}

/// The frame ends before the word at this offset does.
struct Missing(u32);

/// A header, and where it starts.
#[derive(Clone, Copy)]
enum Layer {
    /// The type field of an Ethernet header, or a VLAN tag in its place.
    Type {
        ethernet: u32,
        at: u32,
    },
    Network(EtherType, u32),
    Transport(IpNumber, u32),
    End,
}

fn walk(frame: &[u8], note: impl FnMut(Check)) -> Result<(), Missing> {
    let (mut walk, mut layer) = (Walk { frame, note }, Layer::Type { ethernet: 0, at: 12 });
    for _ in 0..MAX_HEADERS {
        layer = match layer {
            Layer::Type { ethernet, at } => walk.link(ethernet, at)?,
            Layer::Network(kind, at) => walk.network(kind, at)?,
            Layer::Transport(protocol, at) => walk.transport(protocol, at)?,
            Layer::End => break,
        };
    }
    Ok(())
}

struct Walk<'f, N> {
    frame: &'f [u8],
    note: N,
}

impl<N: FnMut(Check)> Walk<'_, N> {
    fn word(&self, offset: u32) -> Result<u32, Missing> {
        let bytes = self.frame.get(offset as usize..).and_then(<[u8]>::first_chunk);
        bytes.map(|bytes| u32::from_be_bytes(*bytes)).ok_or(Missing(offset))
    }

    /// Makes some bits of a word part of the flow, and returns the word's bytes with only those.
    fn take(&mut self, offset: u32, mask: u32) -> Result<[u8; 4], Missing> {
        let value = self.word(offset)? & mask;
        (self.note)(Check { offset, mask, value, equal: true });
        Ok(value.to_be_bytes())
    }

    fn take_words(&mut self, offset: u32, count: u32) -> Result<(), Missing> {
        (0..count).try_for_each(|word| self.take(offset + 4 * word, !0).map(drop))
    }

    /// Makes it part of the flow whether any of some bits is set, but not which.
    fn any(&mut self, offset: u32, mask: u32) -> Result<bool, Missing> {
        let any = self.word(offset)? & mask != 0;
        (self.note)(Check { offset, mask, value: 0, equal: !any });
        Ok(any)
    }

    fn link(&mut self, ethernet: u32, at: u32) -> Result<Layer, Missing> {
        let [high, low, ..] = self.take(at, 0xffff_0000)?;
        Ok(match EtherType(u16::from_be_bytes([high, low])) {
            kind if VLAN.contains(&kind) => {
                self.take(at, 0x0fff)?;
                Layer::Type { ethernet, at: at + 4 }
            }
            kind @ (EtherType::IPV4 | EtherType::IPV6 | PPPOE_SESSION) => {
                Layer::Network(kind, at + 2)
            }
            kind if MPLS.contains(&kind) => Layer::Network(kind, at + 2),
            _ => {
                self.take_words(ethernet, 3)?;
                Layer::End
            }
        })
    }

    fn network(&mut self, kind: EtherType, at: u32) -> Result<Layer, Missing> {
        Ok(match kind {
            EtherType::IPV4 => {
                let [words, ..] = self.take(at, 0x0f00_0000)?;
                let [_, protocol, ..] = self.take(at + 8, 0x00ff_0000)?;
                self.take_words(at + 12, 2)?;
                // Only a datagram's first fragment has ports, and all must stay together.
                match self.any(at + 4, 0x3fff)? || words < 5 {
                    true => Layer::End,
                    false => Layer::Transport(IpNumber(protocol), at + 4 * u32::from(words)),
                }
            }
            EtherType::IPV6 => {
                self.take(at, 0x000f_ffff)?;
                let [.., next, _] = self.take(at + 4, 0xff00)?;
                self.take_words(at + 8, 8)?;
                Layer::Transport(IpNumber(next), at + 40)
            }
            PPPOE_SESSION => {
                self.take(at, 0xffff)?;
                let payload = at + u32::from(PPPOE_LEN);
                match self.take(at + 4, 0xffff)? {
                    [.., 0, PPP_IPV4] => Layer::Network(EtherType::IPV4, payload),
                    [.., 0, PPP_IPV6] => Layer::Network(EtherType::IPV6, payload),
                    _ => Layer::End,
                }
            }
            _ if MPLS.contains(&kind) => {
                let [.., label_and_bottom, _] = self.take(at, 0xffff_f100)?;
                if label_and_bottom & 1 == 0 {
                    return Ok(Layer::Network(kind, at + 4));
                }
                // MPLS does not name its payload. Routers go by the IP version, as here.
                match self.take(at + 4, 0xf000_0000)? {
                    [0x40, ..] => Layer::Network(EtherType::IPV4, at + 4),
                    [0x60, ..] => Layer::Network(EtherType::IPV6, at + 4),
                    _ => Layer::End,
                }
            }
            BRIDGED => Layer::Type { ethernet: at, at: at + 12 },
            _ => Layer::End,
        })
    }

    /// A tunnel over UDP, such as VXLAN, shows its inner flow in its source port.
    fn transport(&mut self, protocol: IpNumber, at: u32) -> Result<Layer, Missing> {
        Ok(match protocol {
            IpNumber::TCP
            | IpNumber::UDP
            | IpNumber::UDP_LITE
            | IpNumber::SCTP
            | IpNumber::DCCP
            | IpNumber::ENCAPSULATING_SECURITY_PAYLOAD => {
                self.take_words(at, 1)?;
                Layer::End
            }
            IpNumber::AUTHENTICATION_HEADER => {
                self.take_words(at + 4, 1)?;
                Layer::End
            }
            _ if IPV6_EXTENSIONS.contains(&protocol) => {
                let [next, len, ..] = self.take(at, 0xffff_0000)?;
                Layer::Transport(IpNumber(next), at + 8 + 8 * u32::from(len))
            }
            IpNumber::IPV4 => Layer::Network(EtherType::IPV4, at),
            IpNumber::IPV6 => Layer::Network(EtherType::IPV6, at),
            IpNumber::MPLS_IN_IP => Layer::Network(MPLS[0], at),
            IpNumber::GRE => self.gre(at)?,
            _ => Layer::End,
        })
    }

    /// RFC 2890. The checksum, the key and the sequence number are each optional.
    fn gre(&mut self, at: u32) -> Result<Layer, Missing> {
        let [flags, version, high, low] = self.take(at, 0xf007_ffff)?;
        let [checksum, routing, key, sequence] =
            [7, 6, 5, 4].map(|bit| u32::from(flags >> bit & 1));
        if version != 0 || routing != 0 {
            return Ok(Layer::End);
        }
        self.take_words(at + 4 + 4 * checksum, key)?;
        let kind = EtherType(u16::from_be_bytes([high, low]));
        Ok(Layer::Network(kind, at + 4 + 4 * (checksum + key + sequence)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn ethernet(kind: u16, inner: &[u8]) -> Vec<u8> {
        [&[2; 12][..], &kind.to_be_bytes(), inner].concat()
    }

    fn ipv4(protocol: u8, inner: &[u8]) -> Vec<u8> {
        [&[0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0][..], &[10; 8], inner].concat()
    }

    fn ipv6(next: u8, inner: &[u8]) -> Vec<u8> {
        [&[0x60, 0, 0, 0, 0, 0, next, 64][..], &[6; 32], inner].concat()
    }

    /// One UDP datagram in each kind of wrapping. `noise` goes where flows do not differ.
    fn wrappings(port: u8, noise: u8) -> Vec<Vec<u8>> {
        let udp = [0, port, 0, 9, noise, noise, noise, noise, noise];
        let (four, six) = (ipv4(17, &udp), ipv6(17, &udp));
        let behind = |header: &[u8], inner: &[u8]| [header, inner].concat();
        let gre = |header: &[u8], inner| ethernet(0x0800, &ipv4(47, &behind(header, inner)));
        let (inner, counted) = (ethernet(0x0800, &four), [noise; 4]);
        vec![
            ethernet(0x0800, &four),
            ethernet(0x86dd, &six),
            ethernet(0x86dd, &ipv6(0, &behind(&[17, 0, noise, 0, 0, 0, 0, 0], &udp))),
            ethernet(0x8100, &behind(&[noise << 5, 7, 8, 0], &four)),
            ethernet(0x8100, &behind(&[noise << 5, 8, 8, 0], &four)),
            ethernet(0x88a8, &behind(&[0, 7, 0x81, 0, 0, 8, 0x86, 0xdd], &six)),
            ethernet(0x8864, &behind(&[0x11, 0, 0, 1, 0, noise, 0, 0x21], &four)),
            ethernet(0x8864, &behind(&[0x11, 0, 0, 1, 0, noise, 0, 0x57], &six)),
            ethernet(0x8847, &behind(&[0, 1, 0, noise, 0, 2, 1, noise], &four)),
            ethernet(0x8847, &behind(&[0, 1, 1, noise], &six)),
            ethernet(0x0800, &ipv4(4, &four)),
            ethernet(0x0800, &ipv4(41, &six)),
            ethernet(0x86dd, &ipv6(4, &four)),
            gre(&[0, 0, 8, 0], &four),
            gre(&[[0xb0, 0, 0x86, 0xdd], counted, [0, 0, 0, 1], counted].concat(), &six),
            gre(&[0x20, 0, 0x65, 0x58, 0, 0, 0, 1], &inner),
            gre(&[0x20, 0, 0x65, 0x58, 0, 0, 0, 2], &inner),
        ]
    }

    #[test]
    fn ports_make_flows_in_every_wrapping_and_payloads_do_not() {
        let classifier = Classifier::default();
        let flows = |port, noise| {
            Vec::from_iter(wrappings(port, noise).iter().map(|frame| classifier.flow(frame)))
        };
        assert_eq!(flows(1, 1), flows(1, 2));
        let all = [flows(1, 1), flows(2, 1)].concat();
        assert!(itertools::Itertools::all_unique(&mut all.iter()), "{all:?}");
    }

    #[test]
    fn the_fragments_of_a_datagram_stay_together() {
        let classifier = Classifier::default();
        let [first, last] = [([0x20, 0], 1), ([0, 99], 2)].map(|(fragment, payload)| {
            let mut frame = ethernet(0x0800, &ipv4(17, &[payload; 8]));
            frame[20..22].copy_from_slice(&fragment);
            classifier.flow(&frame)
        });
        assert_eq!(first, last);
    }

    #[test]
    fn each_classifier_has_its_own_key() {
        let frame = &wrappings(1, 1)[0];
        assert_ne!(Classifier::default().flow(frame), Classifier::default().flow(frame));
    }

    fn matches(signature: &Signature, frame: &[u8]) -> bool {
        let holds = |check: &Check| {
            let word = u32::from_be_bytes(*frame[check.offset as usize..].first_chunk().unwrap());
            (word & check.mask == check.value) == check.equal
        };
        signature.lens.contains(&frame.len().try_into().unwrap())
            && signature.checks.iter().all(holds)
    }

    proptest! {
        #![proptest_config(seeded(5000))]

        #[test]
        fn a_signature_matches_its_flow_and_no_other(
            frame in prop::sample::select(wrappings(1, 1)),
            changes in any::<[(prop::sample::Index, u8, Option<prop::sample::Index>); 2]>(),
        ) {
            let [one, other] = changes.map(|(at, byte, cut)| {
                let mut frame = frame.clone();
                *at.get_mut(&mut frame) = byte;
                frame.truncate(cut.map_or(usize::MAX, |cut| cut.index(frame.len())));
                frame
            });
            let (classifier, signature) = (Classifier::default(), Signature::of(&one));
            prop_assert!(matches(&signature, &one));
            let same_flow = classifier.flow(&one) == classifier.flow(&other);
            prop_assert_eq!(matches(&signature, &other), same_flow);
        }
    }
}
