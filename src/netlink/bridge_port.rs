//! A link's place on a bridge.

use std::io;

use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::link::{
    AfSpecBridge, BridgeVlanInfo, BridgeVlanInfoFlags as Flags, InfoBridgePort, InfoPortData,
    InfoPortKind, LinkAttribute, LinkInfo, LinkMessage,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::socket::{Netlink, link_message};

const LAST_VLAN: u16 = 4094;

impl Netlink {
    /// Makes the link a port of that bridge, or of none.
    pub fn set_controller(&self, index: u32, controller: Option<u32>) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Controller(controller.unwrap_or(0)))
    }

    /// `bridge link set isolated`.
    pub fn set_isolated(&self, index: u32, isolated: bool) -> io::Result<()> {
        let port = InfoPortData::BridgePort(vec![InfoBridgePort::Isolated(isolated)]);
        let infos = vec![LinkInfo::PortKind(InfoPortKind::Bridge), LinkInfo::PortData(port)];
        let mut message = link_message(index);
        message.attributes.push(LinkAttribute::LinkInfo(infos));
        self.request(Message::NewLink(message), NLM_F_ACK).map(drop)
    }

    /// Makes `vlan` the port's untagged VLAN, and takes it out of all others.
    pub fn set_only_vlan(&self, index: u32, vlan: Option<u16>) -> io::Result<()> {
        let mut others = vec![1..=LAST_VLAN];
        if let Some(vlan) = vlan {
            let own = vlan_message(index, &[(Flags::Pvid | Flags::Untagged, vlan)]);
            self.request(Message::SetLink(own), NLM_F_ACK)?;
            others = vec![1..=vlan - 1, vlan + 1..=LAST_VLAN];
        }
        for range in others.into_iter().filter(|range| !range.is_empty()) {
            let (first, last) = range.into_inner();
            let message = if first == last {
                vlan_message(index, &[(Flags::empty(), first)])
            } else {
                vlan_message(index, &[(Flags::RangeBegin, first), (Flags::RangeEnd, last)])
            };
            self.request(Message::DelLink(message), NLM_F_ACK)?;
        }
        Ok(())
    }
}

/// In this family, the messages that would change or delete a link concern only these VLANs.
fn vlan_message(index: u32, vlans: &[(Flags, u16)]) -> LinkMessage {
    let info = |&(flags, vid)| AfSpecBridge::VlanInfo(BridgeVlanInfo { flags, vid });
    let mut message = link_message(index);
    message.header.interface_family = AddressFamily::Bridge;
    message.attributes.push(LinkAttribute::AfSpecBridge(vlans.iter().map(info).collect()));
    message
}
