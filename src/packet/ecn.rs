//! Marks congestion in a frame's IP header (RFC 3168), for `aqm`.

use super::checksum::Sum;
use super::network::{IpHeader, Network};

/// RFC 3168, section 5: the ECN field in the second byte of an IPv4 header and of an IPv6 header.
const IPV4_FIELD: u8 = 0b11;
const IPV6_FIELD: u8 = 0b11 << 4;

/// Sets Congestion Experienced. Returns false if the frame's transport cannot use that.
///
/// Like Linux's `INET_ECN_set_ce`, it looks behind VLAN tags and no further.
pub fn mark_congestion(frame: &mut [u8]) -> bool {
    let Some(Network { header, at, in_pppoe: false }) = Network::of(frame) else { return false };
    let is_ipv4 = matches!(header, IpHeader::V4(_));
    let (header, field) = (&mut frame[at..], if is_ipv4 { IPV4_FIELD } else { IPV6_FIELD });
    if header[1] & field == 0 {
        return false;
    }
    let before = Sum::of(&header[..2]);
    header[1] |= field;
    if is_ipv4 {
        // RFC 1624, equation 3: the new checksum is ~(~checksum + ~before + after).
        let sum = Sum::of(&header[..2]) - before - Sum::of(&header[10..12]);
        header[10..12].copy_from_slice(&sum.checksum());
    }
    true
}

#[cfg(test)]
pub mod tests {
    use etherparse::{
        IpEcn, IpHeaders, Ipv4Header, Ipv6Header, PacketBuilder, PacketHeaders, VlanId,
    };
    use etherparse::{IpNumber, NetHeaders};
    use proptest::prelude::*;

    use super::*;
    use crate::packet::Classifier;
    use crate::testing::seeded;

    /// A UDP frame in a VLAN.
    pub fn udp(ipv4: bool, vlan: u16, port: u16, ecn: IpEcn, payload: &[u8]) -> Vec<u8> {
        let ip = if ipv4 {
            let header = Ipv4Header::new(0, 64, IpNumber::UDP, [192, 0, 2, 1], [192, 0, 2, 2]);
            IpHeaders::Ipv4(Ipv4Header { ecn, ..header.unwrap() }, Default::default())
        } else {
            let header = Ipv6Header { traffic_class: ecn.value(), ..Default::default() };
            IpHeaders::Ipv6(header, Default::default())
        };
        let mut frame = Vec::new();
        let link =
            PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(VlanId::try_new(vlan).unwrap());
        link.ip(ip).udp(port, 9).write(&mut frame, payload).unwrap();
        frame
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn marks_only_ecn_capable_frames(ipv4: bool, ecn in 0..4_u8, len in 0..1400_usize) {
            let build = |ecn| udp(ipv4, 7, 1, IpEcn::try_new(ecn).unwrap(), &vec![0; len]);
            let mut frame = build(ecn);
            prop_assert_eq!(mark_congestion(&mut frame), ecn != 0);
            prop_assert_eq!(&frame, &build(if ecn == 0 { 0 } else { 3 }));
            if let Some(NetHeaders::Ipv4(ip, _)) = PacketHeaders::from_ethernet_slice(&frame).unwrap().net {
                prop_assert_eq!(ip.header_checksum, ip.calc_header_checksum());
            }
        }

        #[test]
        fn a_mark_keeps_a_damaged_frame_in_its_flow(
            ipv4: bool,
            damage in prop::collection::vec((0..70_usize, any::<u8>()), 0..6),
            len in 0..100_usize,
        ) {
            let mut frame = udp(ipv4, 7, 1, IpEcn::ONE, &[0; 40]);
            for (at, byte) in damage {
                frame[at] = byte;
            }
            frame.truncate(len);
            let classifier = Classifier::default();
            let flow = classifier.flow(&frame);
            mark_congestion(&mut frame);
            prop_assert_eq!(classifier.flow(&frame), flow);
        }
    }
}
