//! What the kernel says of a device.

use netlink_packet_core::Nla;
use netlink_packet_route::link::{
    BridgePortState, InfoBridge, InfoBridgePort, InfoData, InfoKind, InfoPortData, LinkAttribute,
    LinkFlags, LinkInfo, LinkMessage, Stats64,
};

const IFLA_TUN_OWNER: u16 = 1;
const IFLA_TUN_GROUP: u16 = 2;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PI: u16 = 4;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_MULTI_QUEUE: u16 = 7;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;

#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Tap,
    Macvtap,
    Bridge,
    #[strum(to_string = "{0}")]
    Other(String),
}

/// A network device, as far as it matters here.
#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub kind: Kind,
    pub address: Vec<u8>,
    pub up: bool,
    pub all_multicast: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub txqueuelen: u32,
    pub stats: Stats64,
    /// The index of the bridge, bond or switch that it is a port of, and on a bridge its state.
    pub controller: Option<u32>,
    pub port_state: Option<BridgePortState>,
    /// Of a bridge: whether it filters VLANs, and the one that a new port is in.
    pub filters_vlans: bool,
    pub default_vlan: Option<u16>,
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub packet_info: bool,
    pub persistent: bool,
    pub multi_queue: bool,
    /// The open queues of a multiqueue TAP, attached or not.
    pub open_queues: u32,
    pub attached_queues: u32,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            name: String::new(),
            alias: String::new(),
            kind: Kind::Other(message.header.link_layer_type.to_string().to_lowercase()),
            address: Vec::new(),
            up: message.header.flags.contains(LinkFlags::Up),
            all_multicast: message
                .header
                .flags
                .intersects(LinkFlags::Allmulti | LinkFlags::Promisc),
            carrier: false,
            mtu: 0,
            txqueuelen: 0,
            stats: Stats64::default(),
            controller: None,
            port_state: None,
            filters_vlans: false,
            default_vlan: None,
            owner: None,
            group: None,
            packet_info: false,
            persistent: false,
            multi_queue: false,
            open_queues: 0,
            attached_queues: 0,
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Address(address) => link.address = address,
                LinkAttribute::Carrier(carrier) => link.carrier = carrier != 0,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::TxQueueLen(frames) => link.txqueuelen = frames,
                LinkAttribute::Stats64(stats) => link.stats = stats,
                LinkAttribute::LinkInfo(infos) => {
                    infos.into_iter().for_each(|info| link.read_info(info))
                }
                _ => {}
            }
        }
        link
    }
}

impl Link {
    pub fn port_state_name(&self) -> Option<String> {
        self.port_state.map(|state| format!("{state:?}").to_lowercase())
    }

    fn read_info(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(InfoKind::MacVtap) => self.kind = Kind::Macvtap,
            LinkInfo::Kind(InfoKind::Bridge) => self.kind = Kind::Bridge,
            LinkInfo::Data(InfoData::Bridge(attributes)) => {
                for attribute in attributes {
                    match attribute {
                        InfoBridge::VlanFiltering(on) => self.filters_vlans = on,
                        InfoBridge::VlanDefaultPvid(vlan @ 1..) => self.default_vlan = Some(vlan),
                        _ => {}
                    }
                }
            }
            LinkInfo::Kind(kind) => self.kind = Kind::Other(kind.to_string()),
            LinkInfo::PortData(InfoPortData::BridgePort(attributes)) => {
                self.port_state = attributes.into_iter().find_map(|attribute| match attribute {
                    InfoBridgePort::State(state) => Some(state),
                    _ => None,
                });
            }
            LinkInfo::Data(InfoData::Tun(attributes)) => {
                for attribute in attributes.iter().filter(|attribute| attribute.value_len() <= 4) {
                    let mut bytes = [0; 4];
                    attribute.emit_value(&mut bytes[..attribute.value_len()]);
                    let value = u32::from_le_bytes(bytes);
                    match attribute.kind() {
                        IFLA_TUN_TYPE if value.cast_signed() == libc::IFF_TAP => {
                            self.kind = Kind::Tap
                        }
                        IFLA_TUN_OWNER => self.owner = Some(value),
                        IFLA_TUN_GROUP => self.group = Some(value),
                        IFLA_TUN_PI => self.packet_info = value != 0,
                        IFLA_TUN_PERSIST => self.persistent = value != 0,
                        IFLA_TUN_MULTI_QUEUE => self.multi_queue = value != 0,
                        IFLA_TUN_NUM_QUEUES => {
                            self.attached_queues = value;
                            self.open_queues += value;
                        }
                        IFLA_TUN_NUM_DISABLED_QUEUES => self.open_queues += value,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
}
