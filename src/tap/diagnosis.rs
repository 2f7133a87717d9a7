//! Whether backpressure works on this host and device. `check` prints the findings, and the
//! backend logs the same ones when it starts. Nothing here changes anything.

use std::fmt::{self, Display, Formatter};
use std::ops::RangeInclusive;
use std::{fs, io};

use caps::{CapSet, Capability};
use nix::unistd::{Gid, getegid, geteuid, getgroups};
use serde::Serialize;

use super::holders::Holders;
use super::ioctl::{self, Flags};
use super::netlink::{Kind, Link, Netlink};
use super::open::clone_device;
use super::queueing::{FIFO_FRAMES, SHORT_RING, STOCK_RING, is_stock};
use super::{Backpressure, Engine};

/// A ring up to this long is not worth a remark.
const LONG_RING: u32 = 256;
/// Linux 7.3 can wake the queue of such a ring while it is still full. See `docs/queues.md`.
const LOSSY_RINGS: RangeInclusive<u32> = 32..=33;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// Backpressure cannot work.
    Problem,
    Advice,
}

/// The fields and each `id` are those of `check --json`, and so must stay.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub id: &'static str,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}; fix: {}", self.message, self.fix)
    }
}

fn problem(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { id, severity: Severity::Problem, message: message.into(), fix: fix.into() }
}

fn advice(id: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Advice, ..problem(id, message, fix) }
}

/// Examines the device `name` from outside, whether or not it exists or a backend serves it.
pub fn of_name(name: &str) -> io::Result<Vec<Finding>> {
    let netlink = Netlink::open()?;
    let link = netlink.link_named(name)?;
    let mut findings = Vec::new();
    let mut backpressure = match clone_device().and_then(|device| ioctl::supported_flags(&device)) {
        Ok(flags) if !flags.contains(Flags::BACKPRESSURE) => Backpressure::KernelLacksIt,
        Ok(_) => Backpressure::On,
        Err(error) => {
            let message = format!("cannot open /dev/net/tun: {error}");
            findings.push(problem(
                "no_tun_device",
                message,
                "sudo modprobe tun && sudo chmod 666 /dev/net/tun",
            ));
            Backpressure::On
        }
    };
    findings.extend(Engine::probe_uring(None).err().map(|error| no_uring(&error)));
    findings.extend(permission(name, link.as_ref()));

    match link {
        None => findings.extend(flag(name, backpressure)),
        Some(Link { kind: Kind::Other(kind), .. }) => {
            let message = format!("{name} is not a TAP but a device of kind {kind}");
            findings.push(problem("not_a_tap", message, "choose another name"));
        }
        Some(link) => {
            let holders = Holders::of(name);
            let open_queues = match link.multi_queue {
                true => link.open_queues as usize,
                false => usize::from(link.carrier || holders.backend_queues > 0),
            };
            if link.kind == Kind::Macvtap {
                backpressure = Backpressure::Macvtap;
            } else if backpressure == Backpressure::On && open_queues > 0 {
                // A device that no one has open gets the flag when the backend attaches.
                match device_flags(&link) {
                    Some(flags) if flags.contains(Flags::BACKPRESSURE) => {}
                    Some(_) => backpressure = Backpressure::OpenedWithout,
                    None => findings.push(advice(
                        "flag_unknown",
                        format!("/sys does not show {name}, so its flags cannot be read"),
                        "run this under `ip netns exec`, which mounts the namespace's own sysfs",
                    )),
                }
            }
            let foreign = open_queues.saturating_sub(holders.backend_queues);
            findings.extend(device(&netlink, &link, foreign, backpressure)?);
        }
    }
    Ok(findings)
}

/// Examines a device of which this process holds `own_queues`.
pub(super) fn of_open_device(
    netlink: &Netlink,
    link: Link,
    own_queues: usize,
    backpressure: Backpressure,
) -> io::Result<Vec<Finding>> {
    device(netlink, &link, (link.open_queues as usize).saturating_sub(own_queues), backpressure)
}

pub fn no_uring(error: &io::Error) -> Finding {
    advice(
        "no_io_uring",
        format!("io_uring cannot be used ({error}), so each frame costs a system call"),
        "sudo sysctl kernel.io_uring_disabled=0, allow io_uring in the container, or use a newer kernel",
    )
}

fn device(
    netlink: &Netlink,
    link: &Link,
    foreign_queues: usize,
    backpressure: Backpressure,
) -> io::Result<Vec<Finding>> {
    let Link { name, txqueuelen, .. } = link;
    let mut findings = Vec::from_iter(flag(name, backpressure));
    if !link.up {
        findings.push(advice(
            "link_down",
            format!("{name} is down"),
            format!("sudo ip link set {name} up"),
        ));
    }
    if link.kind != Kind::Tap {
        return Ok(findings);
    }
    if foreign_queues > 0 {
        findings.push(problem(
            "foreign_queues",
            format!(
                "another process holds {foreign_queues} queue(s) of {name}{}, and flows steered there never reach the guest",
                Holders::of(name).others(),
            ),
            format!("stop that process; find it with: sudo grep -lw 'iff:.{name}' /proc/*/fdinfo/*"),
        ));
    }
    let set_ring = |frames| format!("sudo ip link set {name} txqueuelen {frames}");
    if *txqueuelen == 0 {
        let message = format!("{name} has txqueuelen 0, so it drops every frame");
        findings.push(problem("no_ring", message, set_ring(STOCK_RING)));
    }
    if backpressure != Backpressure::On {
        return Ok(findings);
    }

    let qdiscs = netlink.qdiscs(link.index)?;
    let set_qdisc = format!(
        "sudo tc qdisc replace dev {name} root pfifo limit {FIFO_FRAMES}, or start the backend with --qdisc"
    );
    if qdiscs.iter().any(|qdisc| qdisc.stats.kind == "noqueue") {
        let message = format!("{name} has the qdisc noqueue, so frames have nowhere to wait");
        findings.push(problem("noqueue", message, set_qdisc));
    } else if is_stock(&qdiscs) && (1..STOCK_RING).contains(txqueuelen) {
        let message = format!(
            "pfifo_fast on {name} shrank with the ring to {txqueuelen} frames, and drops bursts"
        );
        findings.push(advice("short_qdisc", message, set_qdisc));
    }
    if LOSSY_RINGS.contains(txqueuelen) {
        let message = format!(
            "with a ring of {txqueuelen} frames, the kernel drops one now and then on {name}"
        );
        findings.push(advice("lossy_ring", message, set_ring(SHORT_RING)));
    }
    if *txqueuelen > LONG_RING {
        findings.push(advice(
            "long_ring",
            format!(
                "up to {txqueuelen} frames wait in the ring of {name}, out of the qdisc's sight"
            ),
            format!("start the backend with --txqueuelen {SHORT_RING}"),
        ));
    }
    Ok(findings)
}

fn flag(name: &str, backpressure: Backpressure) -> Option<Finding> {
    match backpressure {
        Backpressure::On | Backpressure::Declined => None,
        Backpressure::KernelLacksIt => Some(problem(
            "kernel_lacks_flag",
            "this kernel has no IFF_BACKPRESSURE",
            "boot Linux 7.3 or later; until then --aqm fq-codel keeps the delay low",
        )),
        Backpressure::Macvtap => Some(problem(
            "macvtap",
            format!("{name} is a macvtap, which has no backpressure"),
            "use a TAP on a bridge; until then --aqm fq-codel keeps the delay low",
        )),
        Backpressure::OpenedWithout => Some(problem(
            "device_lacks_flag",
            format!("{name} was opened without IFF_BACKPRESSURE"),
            format!(
                "close all its queues, then start: vhost-user-tap --tap {name} --backpressure on"
            ),
        )),
    }
}

fn permission(name: &str, link: Option<&Link>) -> Option<Finding> {
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_NET_ADMIN).unwrap_or(false) {
        return None;
    }
    let create =
        format!("sudo ip tuntap add {name} mode tap user $USER && sudo ip link set {name} up");
    let in_group =
        |group: Gid| group == getegid() || getgroups().is_ok_and(|groups| groups.contains(&group));
    match link {
        None => Some(problem(
            "no_permission",
            format!("{name} does not exist, and this user may not create it"),
            create,
        )),
        Some(link) => {
            let allowed = link.owner.is_none_or(|owner| owner == geteuid().as_raw())
                && link.group.is_none_or(|group| in_group(group.into()));
            let fix = format!("sudo ip link del {name} && {create}");
            (!allowed).then(|| {
                problem("no_permission", format!("{name} belongs to another user or group"), fix)
            })
        }
    }
}

/// Only sysfs shows the flags to a process without a queue, and it may be another namespace's.
fn device_flags(link: &Link) -> Option<Flags> {
    let read = |file| fs::read_to_string(format!("/sys/class/net/{}/{file}", link.name)).ok();
    let address: Vec<String> = link.address.iter().map(|byte| format!("{byte:02x}")).collect();
    if read("address")?.trim() != address.join(":") {
        return None;
    }
    let bits = u16::from_str_radix(read("tun_flags")?.trim().trim_start_matches("0x"), 16).ok()?;
    Some(Flags::from_bits_retain(bits))
}
