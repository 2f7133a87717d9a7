//! Prepares the host for a tenant's card: a persistent TAP, the kernel's filter against forged
//! addresses on it, and its place on a bridge.
//!
//! The command `prepare` calls it, which the systemd unit runs before the backend starts and before
//! each reload. The backend itself filters nothing, since a guest can change a frame after the
//! backend has looked at it.
//!
//! Invariant: the TAP joins its bridge only once its filter is loaded. After any error the unit
//! starts no backend, and a tenant's TAP has either its earlier rules or no link.

mod card;
mod error;
mod filter;

use std::path::Path;
use std::time::{Duration, Instant};

use card::Card;
use error::Error;
pub use filter::is_loaded as has_filter;

use crate::netlink::{Link, Netlink};
use crate::tap::{self, Origin};

/// At boot, the host's network manager may make the bridge after this unit has started.
const BRIDGE_TIMEOUT: Duration = Duration::from_secs(10);

/// It may be run again under a running backend, and then changes only what differs.
pub fn prepare(name: &str, variables: &[(String, String)], rules: &Path) -> Result<(), Error> {
    let netlink = Netlink::open().map_err(Error::Netlink)?;
    let existing = netlink.link_named(name).map_err(Error::Netlink)?;
    let filtered = existing.filter(|link| Origin::of(link) == Some(Origin::Filtered));
    let result = Card::from_variables(variables).and_then(|card| match card {
        Some(card) => apply(&netlink, name, &card, rules),
        None if filtered.is_some() => Err(Error::Missing("ADDRESSES")),
        None => Ok(()),
    });
    // A backend may be running, and the rules have been flushed.
    if let Some(link) = filtered.filter(|_| result.is_err() && !filter::is_loaded(name)) {
        log::warn!("{name} has no filter, so it is set down until its backend restarts");
        netlink.set_down(link.index).map_err(Error::Netlink)?;
    }
    result
}

fn apply(netlink: &Netlink, name: &str, card: &Card, rules: &Path) -> Result<(), Error> {
    let bridge = card.bridge.as_deref().map(|bridge| await_bridge(netlink, bridge)).transpose()?;
    let tap = tap::make_persistent(netlink, name)?;
    let origin = match (Origin::of(&tap), &card.identity) {
        (None, Some(_)) => return Err(Error::ForeignTap(name.into())),
        (None, None) => None,
        (Some(_), Some(_)) => Some(Origin::Filtered),
        (Some(_), None) => Some(Origin::Prepared),
    };
    if [origin, Origin::of(&tap)].contains(&Some(Origin::Filtered)) {
        filter::load(name, card.identity.as_ref(), rules)?;
    }
    origin.map_or(Ok(()), |origin| origin.mark(netlink, &tap)).map_err(Error::Netlink)?;
    match bridge.filter(|bridge| tap.controller != Some(bridge.index)) {
        Some(bridge) => netlink
            .set_controller(tap.index, bridge.index)
            .map_err(|source| Error::Join { bridge: bridge.name, source }),
        None => Ok(()),
    }
}

fn await_bridge(netlink: &Netlink, name: &str) -> Result<Link, Error> {
    let start = Instant::now();
    loop {
        match netlink.link_named(name).map_err(Error::Netlink)? {
            Some(bridge) => return Ok(bridge),
            None if start.elapsed() > BRIDGE_TIMEOUT => return Err(Error::NoBridge(name.into())),
            None => std::thread::sleep(BRIDGE_TIMEOUT / 100),
        }
    }
}
