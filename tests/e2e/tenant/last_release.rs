//! The release whose filter was in nftables: the upgrade from it, and its rules beside the guard.

use std::collections::BTreeMap;
use std::process::Command;

use rig::KernelFeature::Nftables;
use rig::lab::scaled;
use rig::{Backend, Driver, Guest, Host, TAP, Wire};

use super::frames::{FRAGMENT, allowed, datagram, far, forged};
use super::{ADDRESSES, Network, card, lan, tenant};
use crate::cli::start_up::refuses;
use crate::support::tools::Tool::{LastRelease, Nft};
use crate::support::tools::{LAST_RELEASE, LAST_RULES, fetched};

once!(
    its_tenant_is_never_without_a_filter[Nftables, Nft, LastRelease],
    the_guard_refuses_what_its_rules_refuse[Nftables, Nft, LastRelease],
);

fn old_program() -> Command {
    Command::new(fetched(LAST_RELEASE))
}

fn old_tenant(host: &Host) -> Network {
    lan(host);
    let mut prepare = old_program();
    prepare.envs([("BRIDGE", "br0"), ("MAC", "52:54:00:00:00:02"), ("ADDRESSES", ADDRESSES)]);
    prepare.args(["prepare", "--tap", TAP, "--rules"]).arg(fetched(LAST_RULES));
    assert!(prepare.status().unwrap().success());
    Network::around(Backend::start_as(old_program(), host, TAP, "--cpus 0"), Driver::default())
}

fn its_tenant_is_never_without_a_filter(host: &Host) {
    let mut network = old_tenant(host);
    let reload = "--take-over --socket-path tap0.sock --tap tap0";
    refuses(host, &mut Backend::command(), reload, 1, &["has had a tenant's filter"]);
    network.backend.upgrade(host, &format!("--cpus 0 {}", tenant(host, ADDRESSES)));
    assert_eq!(host.sh("nft flush ruleset; cat /sys/class/net/tap0/ifalias").trim(), "");
    assert_eq!(
        ["192.0.2.2", "192.0.2.3"].map(|it| network.passes(&datagram(it, 100))),
        [true, false]
    );
    refuses(host, &mut old_program(), reload, 1, &["too new"]);
}

/// A known frame, with a few of its bytes changed, or cut short.
fn generate(random: &mut fastrand::Rng, known: &[Vec<u8>]) -> Vec<u8> {
    const TELLING: [u8; 24] = [
        0, 1, 2, 5, 6, 8, 9, 17, 0x20, 43, 44, 51, 58, 59, 60, 64, 67, 68, 131, 133, 134, 135, 136,
        255,
    ];
    let mut frame = known[random.usize(..known.len())].clone();
    for _ in 0..random.usize(..4) {
        let at = random.usize(6..frame.len());
        frame[at] =
            if random.bool() { TELLING[random.usize(..TELLING.len())] } else { random.u8(..) };
    }
    if random.u8(..8) == 0 {
        frame.truncate(random.usize(14..=frame.len()));
    }
    frame
}

/// Why only the guard passes `frame`.
fn explain_pass(frame: &[u8], old: &mut Network) -> Option<&'static str> {
    if frame[12..14] != [0x86, 0xdd] {
        return None;
    }
    let is_later_fragment = frame[20] == FRAGMENT && frame[56..58] >= [0, 8][..];
    if frame[20] == FRAGMENT && frame[21] == 255 && old.passes(&far(frame.into())) {
        return Some("an IPv6 fragment has the hop limit of neighbour discovery");
    }
    let continues_extension = is_later_fragment && [0, 43, 44, 51, 60].contains(&frame[54]);
    (continues_extension && frame[21] != 255).then_some("a later IPv6 fragment has extensions")
}

/// Why only the guard refuses it.
fn explain_refusal(frame: &[u8]) -> Option<&'static str> {
    let word =
        |at: usize| frame.get(at..at + 2).map(|it| usize::from(u16::from_be_bytes([it[0], it[1]])));
    let (is_ipv4, is_ipv6) = (word(12)? == 0x0800, word(12)? == 0x86dd);
    if (is_ipv4 && frame[23] == 255) || (is_ipv6 && frame[20] == FRAGMENT && frame[54] == 255) {
        return Some("a first fragment has the reserved protocol 255");
    }
    if is_ipv4 {
        let (start, end) = (14 + 4 * usize::from(frame[14] & 15), 14 + word(16)?);
        let is_request = frame[23] == 17 && word(start + 2) == Some(67);
        return if is_request && (end < start + 42 || word(20)? & 0x2000 != 0) {
            Some("a DHCP request is cut short, or in fragments")
        } else if is_request
            && (frame[start + 9..][..2] != [1, 6] || frame[start + 32..][..4] != [0; 4])
        {
            Some("a DHCP request is not for Ethernet, or comes from a relay agent")
        } else {
            (end < start + 8 || frame[14] & 15 < 5)
                .then_some("an IPv4 header, the ports or the type are cut short")
        };
    }
    if !is_ipv6 {
        return (word(12)? == 0x0806 && frame.len() < 42).then_some("ARP is cut short");
    }
    let (len, has_extension) = (word(18)?, [0, 43, 44, 51, 60].contains(&frame[20]));
    if frame[14] >> 4 != 6 || 54 + len > frame.len() || len < 8 || (frame[54] == 135 && len < 24) {
        return Some("an IPv6 packet is cut short, or has another version");
    }
    has_extension.then_some("IPv6 extensions run past the packet, or come before discovery")
}

/// Frames that only the guard refuses are malformed. The only ones that it alone passes are fragments.
fn the_guard_refuses_what_its_rules_refuse(host: &Host) {
    let mut old = old_tenant(host);
    let option = card(host, &format!("MAC=52:54:00:00:00:02\nADDRESSES={ADDRESSES}"));
    let backend = Backend::start_on(host, "tap1", &option);
    let mut new =
        Network { guest: Guest::connect(&backend), backend, far_end: Wire::duplex("tap1") };
    let known = Vec::from_iter(allowed().into_iter().chain(forged().into_iter().map(|it| it.1)));
    let (mut random, mut outcomes) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    for _ in 0..scaled(200_000) {
        let frame = generate(&mut random, &known);
        let outcome = match [old.passes(&frame), new.passes(&frame)] {
            [true, true] => "both pass it",
            [false, false] => "both refuse it",
            [false, true] => {
                explain_pass(&frame, &mut old).unwrap_or_else(|| panic!("{frame:02x?}"))
            }
            [true, false] => explain_refusal(&frame).unwrap_or_else(|| panic!("{frame:02x?}")),
        };
        *outcomes.entry(outcome).or_insert(0) += 1;
    }
    println!("{outcomes:#?}");
    assert!(outcomes["both pass it"] > scaled(5000) && outcomes["both refuse it"] > scaled(5000));
}
