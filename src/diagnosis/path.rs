//! What keeps frames from reaching a TAP, and from there the guest.

use std::io;

use netlink_packet_route::link::BridgePortState;

use super::finding::{Finding, advice, obstacle, quoted};
use crate::netlink::{Kind, Link, Netlink};
use crate::stats::Report;

pub fn to_host(netlink: &Netlink, link: &Link) -> io::Result<Option<Finding>> {
    if link.kind != Kind::Tap || !link.up {
        return Ok(None);
    }
    if let Some(bridge) = netlink.controller_of(link)? {
        return Ok(port(link, &bridge));
    }
    // A filter may redirect its frames, and another device's to it.
    let qdiscs = netlink.qdiscs(link.index)?;
    let filtered = qdiscs.iter().any(|qdisc| matches!(&*qdisc.stats.kind, "ingress" | "clsact"));
    Ok((!filtered && !Netlink::is_routed(link.index)?).then(|| {
        let word = quoted(&link.name);
        obstacle(
            "not_connected",
            format!("{} has no address or route and is on no bridge, so the host sends it nothing", link.name),
            format!("sudo ip link set {word} master BRIDGE, or sudo ip address add ADDRESS/PREFIX dev {word}"),
        )
    }))
}

fn port(link: &Link, bridge: &Link) -> Option<Finding> {
    use BridgePortState::*;
    let (word, bridge_word) = (quoted(&link.name), quoted(&bridge.name));
    let forward = format!("sudo bridge link set dev {word} state 3");
    let fix = match link.port_state? {
        _ if !bridge.up => format!("sudo ip link set {bridge_word} up"),
        Forwarding => return None,
        // That is so until a guest comes.
        Disabled if !link.carrier => return None,
        Disabled => forward,
        Listening | Learning => format!(
            "wait for the spanning tree, or where there can be no loop: sudo ip link set {bridge_word} type bridge stp_state 0 && {forward}"
        ),
        _ => "remove the loop for which the spanning tree blocks it".into(),
    };
    let message = format!(
        "{} does not forward: its port on {} is {}",
        link.name,
        bridge.name,
        link.port_state_name()?
    );
    Some(obstacle("port_not_forwarding", message, fix))
}

/// `report` is that of the backend that serves the TAP.
pub fn to_guest(report: Result<Report, String>) -> Option<Finding> {
    let Report { front_end, tap, .. } = match report {
        Ok(report) => report,
        Err(cause) => {
            return Some(advice(
                "backend_silent",
                cause,
                "the guest's state is unknown until it answers",
            ));
        }
    };
    Some(match front_end {
        None => obstacle(
            "no_guest",
            "no front end is connected to the backend",
            "start the VM, with the backend's socket",
        ),
        Some(front_end) if front_end.active_pairs.is_empty() => obstacle(
            "guest_stalled",
            "the guest has no running queue",
            "let the VM run, and load its virtio-net driver",
        ),
        Some(_) if !tap.stalled_pairs.is_empty() => obstacle(
            "guest_stalled",
            format!(
                "the guest takes no frames on pairs {:?}, so they are discarded",
                tap.stalled_pairs
            ),
            "let the VM run, and bring its link up",
        ),
        Some(_) if !tap.slow_pairs.is_empty() => advice(
            "guest_slow",
            format!(
                "the guest is too slow on pairs {:?} to hold senders back for it",
                tap.slow_pairs
            ),
            "give it more CPU, or raise --stall-timeout",
        ),
        Some(_) => return None,
    })
}
