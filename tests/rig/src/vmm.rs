//! How each VMM speaks vhost-user, by its source: the order of its messages, and its features.

use crate::Queue;
use crate::features::protocol::{
    BACKEND_REQ, CONFIG, DEVICE_STATE, INFLIGHT_SHMFD, LOG_SHMFD, MEM_SLOTS, REPLY_ACK,
};
use crate::features::*;
use crate::protocol::Request::{self, *};

/// The front end that a software guest plays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Vmm {
    #[default]
    Qemu,
    CloudHypervisor,
    Crosvm,
    Libkrun,
}

impl Vmm {
    /// What it sends when it has connected. One that has `returned` knows the backend.
    pub(crate) fn greeting(self, returned: bool) -> &'static [Request] {
        match self {
            Self::Qemu => &[SetProtocolFeatures, SetOwner, SetVringEnable],
            Self::CloudHypervisor if returned => &[SetOwner, SetProtocolFeatures],
            Self::CloudHypervisor => &[SetOwner, SetProtocolFeatures, GetQueueNum, GetConfig],
            Self::Crosvm => &[SetOwner, SetProtocolFeatures, SetBackendReqFd, GetQueueNum],
            Self::Libkrun => &[SetProtocolFeatures, GetQueueNum],
        }
    }

    /// What it sends when a driver is ready: some messages once, and then each group for each ring.
    pub(crate) fn activation(self) -> (&'static [Request], &'static [&'static [Request]]) {
        match self {
            Self::Qemu => (
                &[SetFeatures, SetMemTable],
                &[
                    &[SetVringNum, SetVringBase],
                    &[SetVringAddr],
                    &[SetVringErr, SetVringKick, SetVringCall],
                ],
            ),
            Self::CloudHypervisor => (
                &[SetFeatures, SetMemTable],
                &[
                    &[SetVringNum],
                    &[SetVringAddr, SetVringBase, SetVringCall, SetVringKick],
                    &[SetVringEnable],
                ],
            ),
            Self::Crosvm => (
                &[SetFeatures, SetMemTable],
                &[&[
                    SetVringNum,
                    SetVringAddr,
                    SetVringBase,
                    SetVringCall,
                    SetVringKick,
                    SetVringEnable,
                ]],
            ),
            Self::Libkrun => (
                &[SetOwner, SetMemTable, SetFeatures],
                &[&[
                    SetVringNum,
                    SetVringBase,
                    SetVringAddr,
                    SetVringKick,
                    SetVringCall,
                    SetVringEnable,
                ]],
            ),
        }
    }

    /// Whether it disables each ring at a reset, and whether it stops it.
    pub(crate) fn reset(self) -> (bool, bool) {
        (self != Self::Qemu, self != Self::Libkrun)
    }

    pub(crate) fn protocol_features(self) -> u64 {
        let ours = protocol::MQ | CONFIG;
        match self {
            Self::Qemu => !CONFIG,
            Self::CloudHypervisor => {
                ours | REPLY_ACK | MEM_SLOTS | INFLIGHT_SHMFD | LOG_SHMFD | DEVICE_STATE
            }
            Self::Crosvm => ours | REPLY_ACK | BACKEND_REQ | DEVICE_STATE,
            Self::Libkrun => ours,
        }
    }

    /// What Linux's driver ends up with, if it would like `wanted` and the backend has `offered`.
    pub(crate) fn features(self, wanted: u64, offered: u64) -> u64 {
        let always =
            CTRL_VQ | MQ | GUEST_ANNOUNCE | MAC | MTU | STATUS | CTRL_GUEST_OFFLOADS | IN_ORDER;
        let hidden = match self {
            Self::Qemu => return wanted,
            Self::CloudHypervisor => {
                STATUS | CTRL_GUEST_OFFLOADS | GUEST_USO | HOST_USO | ANY_LAYOUT
            }
            Self::Crosvm => INDIRECT_DESC | IN_ORDER | ANY_LAYOUT,
            Self::Libkrun => 0,
        };
        let features = (wanted | always) & offered & !hidden;
        assert!(
            features & CTRL_VQ != 0 || features & (MQ | GUEST_ANNOUNCE) == 0,
            "Linux refuses this card"
        );
        features
    }

    /// Whether the backend gets the control ring, and all rings of pairs that are not in use.
    pub fn passes_control_ring(self) -> bool {
        matches!(self, Self::Crosvm | Self::Libkrun)
    }

    /// What it gives as the base of a ring.
    pub(crate) fn base(self, queue: &Queue, in_order_again: bool) -> u16 {
        match self {
            Self::CloudHypervisor if !in_order_again => queue.avail_index(),
            Self::Libkrun => 0,
            _ => queue.used_index(),
        }
    }
}
