//! How each VMM speaks vhost-user: the order of its messages, and its features. libkrun's is by its
//! source, and the others' by what they sent to the backend.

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
    Alioth,
}

/// What a VMM sends for each ring, when the device is to stand still.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// GET_VRING_BASE.
    Stop,
    /// SET_VRING_ENABLE.
    Disable,
    /// The one and then the other.
    DisableAndStop,
}

impl Vmm {
    /// What it sends when it has connected. One that has `returned` knows the backend.
    pub(crate) fn greeting(self, returned: bool) -> &'static [Request] {
        match self {
            Self::Qemu => &[SetProtocolFeatures, SetOwner, SetVringEnable],
            Self::CloudHypervisor if returned => &[SetOwner, SetProtocolFeatures],
            Self::CloudHypervisor => &[SetOwner, SetProtocolFeatures, GetQueueNum, GetConfig],
            Self::Crosvm => &[SetOwner, SetProtocolFeatures, SetBackendReqFd, GetQueueNum],
            Self::Libkrun => &[GetFeatures, SetProtocolFeatures, GetQueueNum],
            Self::Alioth => {
                &[GetFeatures, SetProtocolFeatures, GetQueueNum, SetVringErr, SetOwner, AddMemReg]
            }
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
            Self::Alioth => (
                &[SetFeatures],
                &[
                    &[SetVringKick],
                    &[SetVringCall, SetVringNum, SetVringBase, SetVringAddr, SetVringEnable],
                ],
            ),
        }
    }

    /// Whether it sends the features again if they are the same.
    pub(crate) fn repeats_features(self) -> bool {
        self != Self::Crosvm
    }

    /// How it resets the device.
    pub(crate) fn reset(self) -> Halt {
        match self {
            Self::Qemu => Halt::Stop,
            Self::CloudHypervisor | Self::Crosvm => Halt::DisableAndStop,
            Self::Libkrun | Self::Alioth => Halt::Disable,
        }
    }

    /// How it pauses the device, if it can.
    pub(crate) fn pause(self) -> Option<Halt> {
        match self {
            Self::Qemu | Self::Crosvm => Some(self.reset()),
            Self::CloudHypervisor => Some(Halt::Disable),
            Self::Libkrun | Self::Alioth => None,
        }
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
            Self::Alioth => ours | REPLY_ACK | MEM_SLOTS,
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
            Self::Libkrun | Self::Alioth => 0,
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
        matches!(self, Self::Crosvm | Self::Libkrun | Self::Alioth)
    }

    /// Whether it gives the control ring a call descriptor. Linux polls that ring.
    pub(crate) fn interrupts_for_commands(self) -> bool {
        self != Self::Alioth
    }

    /// What it gives as the base of a ring.
    pub(crate) fn base(self, queue: &Queue, in_order_again: bool) -> u16 {
        match self {
            Self::CloudHypervisor if !in_order_again => queue.avail_index(),
            Self::Libkrun | Self::Alioth => 0,
            _ => queue.used_index(),
        }
    }
}
