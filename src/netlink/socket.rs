//! The requests to the kernel, and their replies.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{
    DecodeError, DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NlasIterator,
    ParseableParametrized,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use super::link::Link;
use super::qdisc::Qdisc;

const LINK_HEADER_LEN: usize = 16;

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
        // rtnetlink answers within the call that asks, so a reply that is not there has been lost.
        socket.set_non_blocking(true)?;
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

    pub fn controller_of(&self, link: &Link) -> io::Result<Option<Link>> {
        link.controller.map_or(Ok(None), |index| self.link_in_sight(index))
    }

    fn find_link(&self, message: LinkMessage) -> io::Result<Option<Link>> {
        match self.get_link(message) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        self.set_flag(index, LinkFlags::Up)
    }

    pub fn set_all_multicast(&self, index: u32) -> io::Result<()> {
        self.set_flag(index, LinkFlags::Allmulti)
    }

    pub fn set_txqueuelen(&self, index: u32, frames: u32) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::TxQueueLen(frames))
    }

    pub fn set_address(&self, index: u32, address: Vec<u8>) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Address(address))
    }

    pub fn set_alias(&self, index: u32, alias: &str) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::IfAlias(alias.into()))
    }

    pub fn set_mtu(&self, index: u32, mtu: u32) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Mtu(mtu))
    }

    pub fn delete_link(&self, index: u32) -> io::Result<()> {
        self.request(Message::DelLink(link_message(index)), NLM_F_ACK).map(drop)
    }

    /// `ip address replace`.
    pub fn add_ip_address(&self, index: u32, address: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.index = index;
        message.header.prefix_len = address.prefix_len();
        message.header.family =
            if address.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        message.attributes.push(AddressAttribute::Local(address.addr()));
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
        self.request(Message::NewAddress(message), flags).map(drop)
    }

    fn set_flag(&self, index: u32, flag: LinkFlags) -> io::Result<()> {
        let mut message = link_message(index);
        message.header.flags = flag;
        message.header.change_mask = flag;
        self.request(Message::SetLink(message), NLM_F_ACK).map(drop)
    }

    pub(super) fn set_attribute(&self, index: u32, attribute: LinkAttribute) -> io::Result<()> {
        let mut message = link_message(index);
        message.attributes.push(attribute);
        self.request(Message::SetLink(message), NLM_F_ACK).map(drop)
    }

    /// Whether a route leads to the link, as one does for each address. Those that IPv6 gives every
    /// link do not count.
    pub fn is_routed(index: u32) -> io::Result<bool> {
        let netlink = Self::open()?;
        // The kernel then picks the link's routes itself.
        netlink.0.set_netlink_get_strict_chk(true)?;
        let automatic = |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::Destination(RouteAddress::Inet6(to)) if to.is_unicast_link_local() || to.is_multicast());
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut message = RouteMessage::default();
            message.header.address_family = family;
            message.attributes.push(RouteAttribute::Oif(index));
            routes.extend(netlink.request(Message::GetRoute(message), NLM_F_DUMP)?);
        }
        Ok(routes.iter().any(|reply| matches!(reply, Message::NewRoute(route) if !route.attributes.iter().any(automatic))))
    }

    /// With those that a class has by default, which `tc` hides.
    pub fn qdiscs(&self, index: u32) -> io::Result<Vec<Qdisc>> {
        let index = index.cast_signed();
        let mut message = TcMessage::with_index(index);
        message.attributes.push(TcAttribute::DumpInvisible(true));
        let replies = self.request(Message::GetQueueDiscipline(message), NLM_F_DUMP)?;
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

    pub(super) fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        // A request that failed may have left a part of its reply.
        while self.0.recv(&mut &mut [0][..], 0).is_ok() {}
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

pub(super) fn link_message(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}
