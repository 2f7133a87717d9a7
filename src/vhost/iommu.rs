//! The IOTLB messages ("IOMMU support"), which the `vhost` crate lacks: updates and invalidations
//! from the front end, and misses to it.
//!
//! Invariant: an invalidation is acknowledged only when nothing uses its addresses any more. The
//! table waits for the workers' turns, and a worker whose ring itself is concerned is paused.

use std::ops::Range;

use vhost::{VhostAccess, VhostIotlbType};
use vm_memory::Permissions;

use super::error::ProtocolError;
use super::rings::Vring;
use super::session::Session;
use crate::ring::Miss;

/// A `struct vhost_iotlb_msg`: the device's address, a size, the front end's address, and in the
/// last word the permissions and the type.
pub type Body = [u8; 32];

const UPDATE: u8 = VhostIotlbType::Update as u8;
const INVALIDATE: u8 = VhostIotlbType::Invalidate as u8;

/// Its ranges are of the device's addresses.
pub enum IotlbMessage {
    Update { range: Range<u64>, front_end: u64, permissions: Permissions },
    Invalidate(Range<u64>),
}

impl IotlbMessage {
    pub fn parse(body: Body) -> Result<Self, ProtocolError> {
        let ([address, size, front_end, [access, kind, ..]], _) = body.as_chunks::<8>() else {
            return Err(ProtocolError::Malformed);
        };
        let [address, size, front_end] = [*address, *size, *front_end].map(u64::from_ne_bytes);
        let permissions =
            [Permissions::No, Permissions::Read, Permissions::Write, Permissions::ReadWrite];
        match (*kind, permissions.get(usize::from(*access))) {
            (UPDATE, Some(&permissions)) => {
                let range = address..address.saturating_add(size);
                Ok(Self::Update { range, front_end, permissions })
            }
            // The size of all addresses does not fit, and QEMU then sends 0.
            (INVALIDATE, _) if size == 0 => Ok(Self::Invalidate(address..u64::MAX)),
            (INVALIDATE, _) => Ok(Self::Invalidate(address..address.saturating_add(size))),
            (UPDATE, None) => Err(ProtocolError::Value((*access).into())),
            (other, _) => Err(ProtocolError::Value(other.into())),
        }
    }
}

pub fn miss(address: u64, access: Permissions) -> Body {
    let access = if access.has_write() { VhostAccess::WriteOnly } else { VhostAccess::ReadOnly };
    let mut body = Body::default();
    body[..8].copy_from_slice(&address.to_ne_bytes());
    body[24..26].copy_from_slice(&[access as u8, VhostIotlbType::Miss as u8]);
    body
}

impl Session {
    /// The parts that lie outside shared memory stay unmapped. Returns the rings that have gone out of
    /// service for want of this.
    pub fn update_iotlb(
        &self,
        range: &Range<u64>,
        front_end: u64,
        permissions: Permissions,
    ) -> Vec<&Vring> {
        let (target, mut failed) =
            (front_end..front_end.saturating_add(range.end - range.start), Vec::new());
        for (part, guest) in self.memory.shared_parts(target) {
            let [start, end] = [part.start, part.end].map(|at| range.start + (at - front_end));
            self.iotlb.insert(start..end, guest, permissions);
            let answers = |miss| {
                matches!(miss, Miss::Translation(address, access)
                    if (start..end).contains(&address) && permissions.allow(access))
            };
            let resolve =
                |ring: &&Vring| ring.misses().is_some_and(|misses| misses.resolve(answers));
            failed.extend(self.rings.iter().filter(resolve));
        }
        failed
    }
}
