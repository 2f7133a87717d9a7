//! A tenant's card: `prepare`, and the kernel's filter that it loads.

mod forgery;
mod real_guest;

use std::process::Command;

use rig::KernelFeature::{Backpressure, Nftables};
use rig::{Backend, Host, TAP};
use serde_json::Value;

use crate::cli::check::check;
use crate::cli::start_up::refuses;
use crate::support::common::{as_nobody, run};
use crate::support::tools::Tool::Nft;

once!(
    a_card_whose_rules_cannot_be_loaded_is_on_no_bridge[Nft],
    a_file_without_a_tenant_changes_nothing,
    a_card_that_has_lost_its_filter_is_found_and_stopped[Nftables, Nft],
    no_other_user_can_add_a_queue,
    the_first_start_alone_sets_the_ring_and_qdisc_of_a_prepared_tap[Nftables, Nft, Backpressure],
);

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/tenant.nft");
const ADDRESSES: &str = "192.0.2.2 198.51.100.8/29 2001:db8::2 2001:db8:0:1::/64";

fn command(addresses: &str) -> Command {
    let mut command = Backend::command();
    command.envs([("BRIDGE", "br0"), ("MAC", "52:54:00:00:00:02"), ("ADDRESSES", addresses)]);
    command
}

fn prepare(addresses: &str) {
    let status = command(addresses).args(["prepare", "--tap", TAP, "--rules", RULES]).status();
    assert!(status.unwrap().success());
}

/// The frames that the filter has refused, for each reason that has any.
fn refused(host: &Host) -> Vec<(String, u64)> {
    let json = host.sh("nft --json list counters table netdev vhost-user-tap-tap0");
    let json: Value = serde_json::from_str(&json).unwrap();
    let count = |item: &Value| {
        Some((item["counter"]["name"].as_str()?.into(), item["counter"]["packets"].as_u64()?))
    };
    json["nftables"].as_array().unwrap().iter().filter_map(count).filter(|(_, n)| *n > 0).collect()
}

fn a_card_whose_rules_cannot_be_loaded_is_on_no_bridge(host: &Host) {
    host.sh("ip link add br0 up type bridge; echo nonsense > bad.nft");
    refuses(
        host,
        &mut command(ADDRESSES),
        "prepare --tap tap0 --rules bad.nft",
        1,
        &["bad.nft", "Error"],
    );
    let args = format!("prepare --tap tap0 --rules {RULES}");
    refuses(host, command(ADDRESSES).env("PATH", "/nowhere"), &args, 1, &["install nftables"]);
    refuses(host, &mut command("192.0.2.2/24"), &args, 1, &["ambiguous"]);
    assert_eq!(host.sh("ls /sys/class/net/br0/brif"), "");
}

fn a_card_that_has_lost_its_filter_is_found_and_stopped(host: &Host) {
    host.sh("ip link add br0 up type bridge");
    prepare(ADDRESSES);
    let _backend = Backend::start(host, "");
    for (flushed, script) in [(false, "true"), (true, "nft flush ruleset")] {
        host.sh(script);
        assert_eq!(
            check(Backend::command(), TAP).1.iter().any(|(id, _)| id == "no_filter"),
            flushed
        );
        // Its file has gone.
        assert_eq!(run(&mut Backend::command(), "prepare --tap tap0").0, 1);
        assert_eq!(host.sh("ip link show up").contains(TAP), !flushed);
    }
}

fn no_other_user_can_add_a_queue(host: &Host) {
    host.sh("ip link add br0 up type bridge; ip tuntap add open mode tap multi_queue");
    refuses(host, &mut command(ADDRESSES), "prepare --tap open", 1, &["that the unit has made"]);
    prepare("any");
    refuses(host, &mut as_nobody(host), "--tap tap0 --socket-path s", 1, &["no permission"]);
    let _backend = Backend::start_on(host, "tap1", "--queue-pairs 2");
    assert_eq!(host.link("tap1", "owner"), 0);
}

fn a_file_without_a_tenant_changes_nothing(host: &Host) {
    let status = Backend::command().args(["prepare", "--tap", TAP]).env_clear().status();
    assert!(status.unwrap().success() && !host.sh("ip link").contains(TAP));
}

fn the_first_start_alone_sets_the_ring_and_qdisc_of_a_prepared_tap(host: &Host) {
    host.sh("ip link add br0 up type bridge");
    prepare(ADDRESSES);
    let backend = Backend::start(host, "--queue-pairs 3");
    assert!(
        host.link(TAP, "tx_queue_len") == 64 && !backend.log().contains("fix:"),
        "{}",
        backend.log()
    );
    assert!(host.sh("cat /sys/class/net/br0/brif/tap0/../address").starts_with("fe:"));
    drop(backend);
    host.sh("tc qdisc replace dev tap0 root handle 7: htb");
    let _backend = Backend::start(host, "--queue-pairs 3");
    assert_eq!(host.qdisc(TAP).kind, "htb");
}
