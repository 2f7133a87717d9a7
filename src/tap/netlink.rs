//! A device's link and qdiscs, over rtnetlink.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, Nla, NlasIterator,
    ParseableParametrized,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    InfoData, InfoKind, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkMessage, Stats64,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcStats2};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use crate::stats::QdiscStats;

const LINK_HEADER_LEN: usize = 16;
const IFLA_TUN_OWNER: u16 = 1;
const IFLA_TUN_GROUP: u16 = 2;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PI: u16 = 4;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_MULTI_QUEUE: u16 = 7;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Tap,
    Macvtap,
    Other(String),
}

/// A network device, as far as it matters here.
#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: Kind,
    pub address: Vec<u8>,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub txqueuelen: u32,
    pub stats: Stats64,
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub packet_info: bool,
    pub persistent: bool,
    pub multi_queue: bool,
    /// The open queues of a multiqueue TAP, attached or not.
    pub open_queues: u32,
    pub attached_queues: u32,
}

#[derive(Clone, Debug)]
pub struct Qdisc {
    pub handle: TcHandle,
    pub parent: TcHandle,
    pub stats: QdiscStats,
}

/// A message from the kernel. A link's attributes that cannot be parsed are left out, since names
/// and aliases need not be UTF-8.
struct Reply(Message);

impl NetlinkDeserializable for Reply {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        if header.message_type != libc::RTM_NEWLINK {
            return Message::deserialize(header, payload).map(Self);
        }
        let mut link = LinkMessage::default();
        link.header = LinkHeader::parse(payload)?;
        let attributes = NlasIterator::new(&payload[LINK_HEADER_LEN..]).map_while(Result::ok);
        let parsed = attributes
            .map(|raw| LinkAttribute::parse_with_param(&raw, link.header.interface_family));
        link.attributes = parsed.flatten().collect();
        Ok(Self(Message::NewLink(link)))
    }
}

pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    pub fn link_named(&self, name: &str) -> io::Result<Option<Link>> {
        let mut message = LinkMessage::default();
        message.attributes.push(LinkAttribute::IfName(name.into()));
        self.find_link(message)
    }

    /// Asking also makes the kernel finish a pending change of carrier.
    pub fn link(&self, index: u32) -> io::Result<Link> {
        self.get_link(link_message(index))
    }

    /// `None` if the link has been deleted, or moved to another namespace.
    pub fn link_in_sight(&self, index: u32) -> io::Result<Option<Link>> {
        self.find_link(link_message(index))
    }

    fn find_link(&self, message: LinkMessage) -> io::Result<Option<Link>> {
        match self.get_link(message) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        let mut message = link_message(index);
        message.header.flags = LinkFlags::Up;
        message.header.change_mask = LinkFlags::Up;
        self.request(Message::SetLink(message), NLM_F_ACK).map(drop)
    }

    pub fn set_txqueuelen(&self, index: u32, frames: u32) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(LinkAttribute::TxQueueLen(frames));
        self.request(Message::SetLink(message), NLM_F_ACK).map(drop)
    }

    pub fn qdiscs(&self, index: u32) -> io::Result<Vec<Qdisc>> {
        let index = index.cast_signed();
        let replies =
            self.request(Message::GetQueueDiscipline(TcMessage::with_index(index)), NLM_F_DUMP)?;
        let qdiscs = replies.into_iter().filter_map(|reply| match reply {
            Message::NewQueueDiscipline(qdisc) if qdisc.header.index == index => Some(qdisc.into()),
            _ => None,
        });
        Ok(qdiscs.collect())
    }

    /// `tc qdisc replace`. Only the fifos take a `limit`.
    pub fn set_qdisc(
        &self,
        index: u32,
        parent: TcHandle,
        handle: TcHandle,
        kind: &str,
        limit: Option<u32>,
    ) -> io::Result<()> {
        let mut message = TcMessage::with_index(index.cast_signed());
        message.header.parent = parent;
        message.header.handle = handle;
        message.attributes.push(TcAttribute::Kind(kind.into()));
        let options =
            limit.map(|limit| DefaultNla::new(libc::TCA_OPTIONS, limit.to_ne_bytes().into()));
        message.attributes.extend(options.map(TcAttribute::Other));
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
        self.request(Message::NewQueueDiscipline(message), flags).map(drop)
    }

    fn get_link(&self, message: LinkMessage) -> io::Result<Link> {
        match self.request(Message::GetLink(message), NLM_F_ACK)?.pop() {
            Some(Message::NewLink(link)) => Ok(link.into()),
            _ => Err(io::Error::other("netlink sent no link")),
        }
    }

    fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(length) =
                rest.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes) as usize)
            {
                // A dump has other devices' qdiscs too. One that cannot be parsed is no failure.
                match NetlinkMessage::deserialize(rest).map(|reply| reply.payload) {
                    Ok(NetlinkPayload::InnerMessage(Reply(reply))) => replies.push(reply),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(replies),
                    Ok(_) => {}
                    Err(error) => log::debug!("skipped a netlink message: {error}"),
                }
                rest = rest.get(length.max(1).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn link_message(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            name: String::new(),
            kind: Kind::Other(message.header.link_layer_type.to_string().to_lowercase()),
            address: Vec::new(),
            up: message.header.flags.contains(LinkFlags::Up),
            carrier: false,
            mtu: 0,
            txqueuelen: 0,
            stats: Stats64::default(),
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
                LinkAttribute::Address(address) => link.address = address,
                LinkAttribute::Carrier(carrier) => link.carrier = carrier != 0,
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
    fn read_info(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(InfoKind::MacVtap) => self.kind = Kind::Macvtap,
            LinkInfo::Kind(kind) => self.kind = Kind::Other(kind.to_string()),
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

impl From<TcMessage> for Qdisc {
    fn from(message: TcMessage) -> Self {
        let mut stats = QdiscStats::default();
        for attribute in message.attributes {
            match attribute {
                TcAttribute::Kind(kind) => stats.kind = kind,
                TcAttribute::Stats2(groups) => {
                    for group in groups {
                        if let TcStats2::Queue(queue) = group {
                            stats.backlog_frames = queue.qlen.into();
                            stats.backlog_bytes = queue.backlog.into();
                            stats.drops = queue.drops.into();
                        }
                    }
                }
                _ => {}
            }
        }
        Self { handle: message.header.handle, parent: message.header.parent, stats }
    }
}
