//! The protocol features that a front end is offered, which depend on who it seems to be.
//!
//! Two of them are needed by others, and do QEMU harm. It warns of `CONFIG`. With
//! `CONFIGURE_MEM_SLOTS`, QEMU 7.2 to 11.1 crash when they start a card, if a DIMM was unplugged
//! while the card was stopped (`send_remove_regions` in `hw/virtio/vhost-user.c`).

use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use vhost::vhost_user::message::FrontendReq;

use super::features::Card;
use super::message::Message;

/// "Memory regions description": the most regions in one SET_MEM_TABLE.
pub const TABLE_REGIONS: u16 = 8;

/// Only QEMU and libkrun begin with a GET_FEATURES that does not ask for a reply. Alioth asks for
/// one, and Cloud Hypervisor, crosvm, User-mode Linux and DPDK begin with SET_OWNER.
fn may_be_qemu(first: &Message) -> bool {
    first.request == FrontendReq::GET_FEATURES && !first.needs_reply()
}

/// What a front end that has sent this `first` message is not offered.
///
/// Nothing tells libkrun from QEMU before the offer. QEMU has no use for `--mac`, so a card with
/// that option is taken to be for libkrun.
pub fn withheld(first: &Message, card: &Card) -> Protocol {
    let mut withheld = Protocol::empty();
    if may_be_qemu(first) {
        withheld.set(Protocol::CONFIG, card.mac.is_none());
        withheld.set(Protocol::CONFIGURE_MEM_SLOTS, card.qemu_regions <= TABLE_REGIONS);
    }
    withheld
}

/// No other known front end accepts `RARP`.
pub fn is_qemu(accepted: Protocol) -> bool {
    accepted.contains(Protocol::RARP)
}
