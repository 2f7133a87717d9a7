//! Carries out the requests that the `vhost` crate cannot, for `connection`.
//!
//! The crate refuses SET_VRING_ENABLE before SET_FEATURES, which is when QEMU sends it, and the
//! padded SET_MEM_TABLE of User-mode Linux. It lacks SEND_RARP, NET_SET_MTU, SET_LOG_FD and
//! IOTLB_MSG. It would block on the channel for the backend's requests, and in a post-copy
//! migration for the front end's confirmation of a region.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use vhost::vhost_user::message::{
    FrontendReq, VhostUserMemory, VhostUserMemoryRegion, VhostUserMsgValidator,
    VhostUserSingleMemoryRegion,
};
use vhost::vhost_user::{
    Error as VhostError, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
};
use vm_memory::ByteValued;

use super::descriptors::notifier;
use super::device_control::DeviceControl;
use super::error::{Fatal, ProtocolError};
use super::iommu::IotlbMessage;
use super::message::{self, Message, Scope, reply};
use super::postcopy::EarlyReplies;
use super::session::Session;
use super::{announce, memory};

/// Virtio 1.2, 5.1.4.1: the least MTU that a device may give.
const MIN_MTU: u16 = 68;

/// What a request that fails costs.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Connection(#[from] VhostError),
    #[error(transparent)]
    Backend(#[from] Fatal),
}

impl From<ProtocolError> for Failure {
    fn from(error: ProtocolError) -> Self {
        Self::Connection(error.into())
    }
}

type Result<T> = std::result::Result<T, Failure>;

/// How a request has been dealt with.
#[derive(PartialEq, Eq)]
pub enum Handled {
    /// It is left to the crate.
    No,
    Yes,
    /// It has had a reply of its own, and so gets no acknowledgement.
    Replied,
}

pub struct Request<'r, D> {
    pub message: Message,
    pub socket: &'r UnixStream,
    pub session: &'r mut Session,
    pub device: &'r mut D,
}

impl<D: DeviceControl> Request<'_, D> {
    pub fn serve(mut self) -> Result<Handled> {
        let result = self.apply();
        if !matches!(result, Ok(Handled::No | Handled::Replied))
            && self.session.protocol.contains(VhostUserProtocolFeatures::REPLY_ACK)
        {
            let is_qemu = self.session.is_qemu();
            let files =
                if is_qemu { self.session.postcopy.take_placeholders() } else { Vec::new() };
            let acknowledged = self.message.acknowledge(self.socket, result.is_ok(), &files);
            acknowledged.map_err(VhostError::SocketBroken)?;
        }
        result
    }

    fn apply(&mut self) -> Result<Handled> {
        let postcopy = self.session.postcopy.is_listening();
        match self.message.request {
            _ if postcopy && self.message.is_confirmation() => self.confirm_memory()?,
            FrontendReq::ADD_MEM_REG => return self.add_region(),
            FrontendReq::SET_MEM_TABLE => return self.set_memory_table(),
            FrontendReq::POSTCOPY_ADVISE
            | FrontendReq::POSTCOPY_LISTEN
            | FrontendReq::POSTCOPY_END => {
                return self.step_postcopy();
            }
            FrontendReq::IOTLB_MSG => self.change_iotlb()?,
            FrontendReq::SET_VRING_ENABLE => {
                let body = u64::from_ne_bytes(self.body()?);
                let index = u32::try_from(body & 0xffff_ffff).expect("32 bits");
                match body >> 32 {
                    value @ (0 | 1) => self.session.set_vring_enable(index, value == 1)?,
                    value => return Err(ProtocolError::Value(value).into()),
                }
            }
            FrontendReq::SEND_RARP => {
                let [mac @ .., _, _] = self.body::<8>()?;
                self.device.announce(&announce::rarp(mac));
            }
            FrontendReq::NET_SET_MTU => {
                let value = u64::from_ne_bytes(self.body()?);
                self.session.mtu = u16::try_from(value).ok().filter(|mtu| *mtu >= MIN_MTU);
                self.device.check_mtu(self.session.mtu.ok_or(ProtocolError::Value(value))?);
            }
            FrontendReq::SET_BACKEND_REQ_FD => {
                self.session.channel.0 = Some(notifier(only(self.take()?.1)?)?);
            }
            // It offers a way to say that the log has changed, which no front end relies on.
            FrontendReq::SET_LOG_FD => _ = self.body::<0>()?,
            _ => return Ok(Handled::No),
        }
        Ok(Handled::Yes)
    }

    fn body<const N: usize>(&self) -> Result<[u8; N]> {
        Ok(self.message.read(self.socket).map_err(VhostError::ReqHandlerError)?)
    }

    fn take(&self) -> Result<(Vec<u8>, Vec<File>)> {
        Ok(self.message.take(self.socket).map_err(VhostError::ReqHandlerError)?)
    }

    fn change_iotlb(&mut self) -> Result<()> {
        match IotlbMessage::parse(self.body()?)? {
            IotlbMessage::Update { range, front_end, permissions } => {
                // A front end that was only held up gets its rings back.
                for ring in self.session.update_iotlb(&range, front_end, permissions) {
                    self.device.pause(Scope::AllPairs)?;
                    ring.clear_fault();
                }
                self.device.stats().iotlb_updates += 1;
            }
            IotlbMessage::Invalidate(range) => {
                if self.session.rings.iter().any(|ring| ring.lies_in(&range)) {
                    self.device.pause(Scope::AllPairs)?;
                }
                self.session.iotlb.invalidate(range);
                self.device.stats().iotlb_invalidations += 1;
            }
        }
        Ok(())
    }

    /// QEMU awaits an answer to each of the three, whatever else has been negotiated.
    fn step_postcopy(&mut self) -> Result<Handled> {
        let ([], request) = (self.body()?, self.message.request);
        let Session { postcopy, memory, rings, .. } = self.session;
        match request {
            FrontendReq::POSTCOPY_ADVISE => {
                send(
                    self.socket,
                    &reply(request, &[]),
                    &[postcopy.advise(rings.pairs())?.as_fd()],
                )?;
            }
            FrontendReq::POSTCOPY_LISTEN => {
                postcopy.listen(memory)?;
                self.message
                    .acknowledge(self.socket, true, &[])
                    .map_err(VhostError::SocketBroken)?;
            }
            _ => {
                postcopy.end()?;
                send(self.socket, &reply(request, &0_u64.to_ne_bytes()), &[])?;
            }
        }
        Ok(Handled::Replied)
    }

    fn set_memory_table(&mut self) -> Result<Handled> {
        let (mut body, files) = self.take()?;
        let regions = memory::parse_table(&body, files.len()).ok_or(ProtocolError::Malformed)?;
        self.session.set_mem_table(&regions, files, None)?;
        if !self.session.postcopy.is_listening() {
            return Ok(Handled::Yes);
        }
        let places =
            body[size_of::<VhostUserMemory>()..].chunks_mut(size_of::<VhostUserMemoryRegion>());
        for (place, region) in places.zip(&regions) {
            place.copy_from_slice(self.session.memory.as_mapped(region).as_slice());
        }
        self.session.postcopy.set_confirmed(false);
        let reply = reply(self.message.request, &body);
        let replies = self.session.postcopy.early_replies();
        let further_pairs = replies.map_or(0, |replies| replies.after_table(&reply));
        (0..=further_pairs).try_for_each(|_| send(self.socket, &reply, &[]))?;
        Ok(Handled::Replied)
    }

    /// In a migration, a region that comes again keeps its mapping, which the front end knows already.
    fn add_region(&mut self) -> Result<Handled> {
        let (body, files) = self.take()?;
        let region = VhostUserSingleMemoryRegion::from_slice(&body);
        let region = region.filter(|region| region.is_valid()).ok_or(ProtocolError::Malformed)?;
        if !self.session.postcopy.is_listening() {
            self.session.add_mem_region(region, only(files)?, None)?;
            return Ok(Handled::Yes);
        }
        if !self.session.memory.contains(region) {
            self.session.add_mem_region(region, only(files)?, None)?;
        }
        if !self.session.postcopy.early_replies().is_some_and(EarlyReplies::take) {
            self.session.postcopy.set_confirmed(false);
            send(self.socket, &region_reply(self.session.memory.as_mapped(region)), &[])?;
        }
        Ok(Handled::Replied)
    }

    fn confirm_memory(&mut self) -> Result<()> {
        match u64::from_ne_bytes(self.body()?) {
            0 => self.session.postcopy.set_confirmed(true),
            error => return Err(ProtocolError::Value(error).into()),
        }
        Ok(())
    }
}

/// Follows each `request` that the crate has carried out. See [`EarlyReplies`].
pub fn send_early_replies(
    request: FrontendReq,
    socket: &UnixStream,
    session: &mut Session,
) -> Result<()> {
    let Session { postcopy, memory, rings, .. } = session;
    let Some(replies) = postcopy.early_replies() else { return Ok(()) };
    replies.forget();
    if request != FrontendReq::SET_FEATURES {
        return Ok(());
    }
    let regions = memory.all_as_mapped().map(region_reply).collect();
    let due = replies.after_features(rings.are_stopped(), regions);
    if due.is_empty() { Ok(()) } else { send(socket, &due, &[]) }
}

fn region_reply(region: VhostUserMemoryRegion) -> Vec<u8> {
    reply(FrontendReq::ADD_MEM_REG, &[&[0; 8], region.as_slice()].concat())
}

fn send(socket: &UnixStream, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
    Ok(message::send(socket, bytes, files).map_err(VhostError::SocketBroken)?)
}

fn only(files: Vec<File>) -> Result<File> {
    let [file] = files.try_into().map_err(|_| ProtocolError::Malformed)?;
    Ok(file)
}
