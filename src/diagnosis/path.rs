//! What keeps frames from reaching a TAP, and from there the guest; and what is amiss on their way
//! from the guest.

use std::{fs, io};

use netlink_packet_route::link::BridgePortState;

use super::finding::{Finding, advice, obstacle, quoted};
use crate::netlink::{Kind, Link, Netlink};
use crate::stats::{Mistake, RefusedAddress, Report};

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

/// What frees a frame's charge before it reaches its queue, and so defeats `--sndbuf`. The kernel's
/// `ip_rcv_core` orphans each frame that IP takes in, and `br_netfilter` drops the owner too.
pub fn from_guest(netlink: &Netlink, link: &Link) -> io::Result<Option<Finding>> {
    let filters = |hook: &&str| {
        let setting = fs::read_to_string(format!("/proc/sys/net/bridge/bridge-nf-call-{hook}"));
        setting.is_ok_and(|setting| setting.trim() != "0")
    };
    let hooks = Vec::from_iter(["iptables", "ip6tables"].into_iter().filter(filters));
    let (name, word) = (&link.name, quoted(&link.name));
    Ok(match netlink.controller_of(link)? {
        None if link.kind == Kind::Tap => Some(advice(
            "sndbuf_routed",
            format!("{name} is on no bridge, and --sndbuf cannot hold back frames that are routed"),
            format!("sudo ip link set {word} master BRIDGE"),
        )),
        Some(bridge) if !hooks.is_empty() => Some(advice(
            "sndbuf_br_netfilter",
            format!("br_netfilter handles {}, so --sndbuf cannot hold the guest back", bridge.name),
            hooks
                .iter()
                .fold("unless a firewall relies on it: sudo sysctl".to_owned(), |fix, hook| {
                    format!("{fix} net.bridge.bridge-nf-call-{hook}=0")
                }),
        )),
        _ => None,
    })
}

/// `report` is that of the backend that serves the TAP.
pub fn to_guest(report: Result<Report, String>) -> Vec<Finding> {
    let report = match report {
        Ok(report) => report,
        Err(cause) => {
            let fix = "the guest's state is unknown until it answers";
            return vec![advice("backend_silent", cause, fix)];
        }
    };
    let mut findings = Vec::from_iter(report.mistakes.iter().copied().map(of_mistake));
    findings.extend(report.filter.iter().flat_map(|filter| &filter.refused).map(of_refusal));
    // Such a mistake is the cause of whatever else is amiss with the guest.
    if !findings.iter().any(|finding| finding.blocks_traffic) {
        findings.extend(of_guest(report));
    }
    findings
}

fn of_refusal(RefusedAddress { address, seconds_ago }: &RefusedAddress) -> Finding {
    advice(
        "address_refused",
        format!(
            "the guest is cut off as {address}, which its card does not allow; it last tried {seconds_ago} s ago"
        ),
        format!(
            "give the guest an address of its own, or add {address} to the card's file and reload"
        ),
    )
}

fn of_mistake(mistake: Mistake) -> Finding {
    match mistake {
        Mistake::CardInUse => advice(mistake.into(), mistake.cause(), mistake.fix()),
        Mistake::TooManyPairs | Mistake::MemoryNotShared => {
            obstacle(mistake.into(), mistake.cause(), mistake.fix())
        }
    }
}

fn of_guest(Report { front_end, tap, .. }: Report) -> Option<Finding> {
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
