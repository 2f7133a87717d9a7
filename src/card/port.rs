//! Gives the TAP what its card says: its MTU, its bridge, its VLAN and its isolation.
//!
//! A line that has been deleted is undone. What no card has ever set is the operator's, and stays.
//!
//! Invariant: [`Port::plan`] changes nothing, and finds each mistake that can be known beforehand.

use std::time::{Duration, Instant};

use caps::{CapSet, Capability};

use super::error::Error;
use super::record::has_old_alias;
use super::settings::Card;
use super::values::MTUS;
use crate::netlink::{Kind, Link, Netlink};
use crate::take_over::SavedCard;

/// At boot, the host's network manager may make the bridge after the backend has started.
const BRIDGE_TIMEOUT: Duration = Duration::from_secs(10);

/// The changes to one TAP. `None` leaves that setting as it is.
pub struct Port {
    netlink: Netlink,
    tap: Link,
    mtu: Option<u32>,
    /// The bridge's index, or none to leave it.
    bridge: Option<Option<u32>>,
    /// The port's only VLAN, or none if a new port of that bridge has none.
    vlan: Option<Option<u16>>,
    isolated: Option<bool>,
    /// What the card has set once these are made.
    pub applied: SavedCard,
}

impl Port {
    /// `bridge` is from [`Card::await_bridge`], and `earlier` is what the last backend's card has set.
    pub fn plan(
        card: &Card,
        bridge: Option<Link>,
        tap: Link,
        earlier: SavedCard,
    ) -> Result<Self, Error> {
        if earlier.filtered && !card.has_addresses {
            return Err(Error::FilterLifted(tap.name));
        }
        if card.bridge.is_some() && tap.kind == Kind::Macvtap {
            return Err(Error::Macvtap(tap.name));
        }
        let netlink = Netlink::open().map_err(Error::during("open a netlink socket"))?;
        let (wanted, stays) = match &bridge {
            Some(bridge) => (Some(bridge.index), tap.controller == Some(bridge.index)),
            None if earlier.bridge => (None, tap.controller.is_none()),
            None => (tap.controller, true),
        };
        // The bridge's own MTU may be what this port's has lowered it to.
        let usual_mtu = bridge.as_ref().map_or(tap.mtu, |bridge| bridge.mtu);
        let default_mtu = match earlier.default_mtu {
            Some(mtu) if bridge.is_none() => mtu,
            Some(mtu) if stays => mtu.max(usual_mtu),
            _ => usual_mtu,
        };
        let mtu = card.mtu.map_or(default_mtu.min((*MTUS.end()).into()), u32::from);

        let (mut vlan, mut isolated) = (None, None);
        if let Some(bridge) = &bridge {
            if card.vlan.is_some() && !bridge.filters_vlans {
                return Err(Error::NoVlanFiltering(bridge.name.clone()));
            }
            if card.vlan.is_some() || (earlier.vlan && stays) {
                vlan = Some(card.vlan.or(bridge.default_vlan));
            }
            isolated = card.isolated.or(earlier.isolated.then_some(false));
        }
        let applied = SavedCard {
            tap: tap.index,
            filtered: card.guard.is_some(),
            bridge: card.bridge.is_some(),
            vlan: card.vlan.is_some(),
            isolated: card.isolated == Some(true),
            default_mtu: card.mtu.map(|_| default_mtu),
        };
        let (mtu, bridge) = ((mtu != tap.mtu).then_some(mtu), (!stays).then_some(wanted));
        let changes = mtu.is_some() || bridge.is_some() || vlan.is_some() || isolated.is_some();
        if changes
            && !caps::has_cap(None, CapSet::Effective, Capability::CAP_NET_ADMIN).unwrap_or(true)
        {
            return Err(Error::NotPermitted);
        }
        Ok(Self { netlink, tap, mtu, bridge, vlan, isolated, applied })
    }

    /// No frame may move meanwhile. After a failure the TAP is on no bridge, since it might be on the
    /// wrong one, in the wrong VLAN, or not isolated.
    pub fn apply(&self) -> Result<(), Error> {
        let result = self.change();
        if result.is_err() && self.applied.bridge {
            let _ = self.netlink.set_controller(self.tap.index, None);
        }
        if result.is_ok() && has_old_alias(&self.tap) {
            // Without the privilege it stays, and then only asks for a card again.
            let _ = self.netlink.set_alias(self.tap.index, "");
        }
        result
    }

    /// A bridge takes the least MTU among its ports, so the TAP has its own before it joins one.
    fn change(&self) -> Result<(), Error> {
        let (netlink, tap) = (&self.netlink, self.tap.index);
        if self.bridge.is_some() && self.tap.controller.is_some() {
            netlink
                .set_controller(tap, None)
                .map_err(Error::during("take the TAP off its bridge"))?;
        }
        if let Some(mtu) = self.mtu {
            netlink.set_mtu(tap, mtu).map_err(Error::during("set the TAP's MTU"))?;
        }
        if let Some(Some(bridge)) = self.bridge {
            netlink
                .set_controller(tap, Some(bridge))
                .map_err(Error::during("put the TAP on its bridge"))?;
        }
        if let Some(vlan) = self.vlan {
            netlink.set_only_vlan(tap, vlan).map_err(Error::during("set the TAP's VLAN"))?;
        }
        if let Some(isolated) = self.isolated {
            netlink.set_isolated(tap, isolated).map_err(Error::during("isolate the TAP's port"))?;
        }
        Ok(())
    }
}

impl Card {
    /// Its bridge, if it names one.
    pub fn await_bridge(&self) -> Result<Option<Link>, Error> {
        let Some(name) = &self.bridge else { return Ok(None) };
        let netlink = Netlink::open().map_err(Error::during("open a netlink socket"))?;
        let start = Instant::now();
        loop {
            match netlink.link_named(name).map_err(Error::during("look for the bridge"))? {
                Some(bridge @ Link { kind: Kind::Bridge, .. }) => return Ok(Some(bridge)),
                Some(other) => {
                    return Err(Error::NotBridge {
                        name: name.into(),
                        kind: other.kind.to_string(),
                    });
                }
                None if start.elapsed() > BRIDGE_TIMEOUT => {
                    return Err(Error::NoBridge(name.into()));
                }
                None => std::thread::sleep(BRIDGE_TIMEOUT / 100),
            }
        }
    }
}
