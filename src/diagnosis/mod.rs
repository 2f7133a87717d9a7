//! Finds what keeps backpressure from working on this host and device, or frames from reaching the
//! guest.
//!
//! The `check` command prints the findings. The `daemon` logs those about its device's settings
//! when it starts.
//!
//! Invariant: nothing here changes anything.

mod finding;
mod path;
mod queues;

use std::path::Path;
use std::{fs, io};

use nix::unistd::{Gid, getegid, geteuid, getgroups};

pub use self::finding::{Finding, Severity};
use self::finding::{advice, is_privileged, obstacle, problem, quoted, tuning};
use crate::netlink::{Kind, Link, Netlink};
use crate::stats::Report;
use crate::sys::Userfault;
use crate::tap::{self, Backpressure, Flags, Holders, STOCK_RING, Tap, clone_device};
use crate::tap_io::Uring;

/// Examines the device `name` from outside, whether or not it exists or a backend serves it. `ask`
/// gets the report from a statistics socket.
pub fn of_name(
    name: &str,
    ask: impl Fn(&Path) -> Result<Report, String>,
) -> io::Result<Vec<Finding>> {
    let netlink = Netlink::open()?;
    let link = netlink.link_named(name)?;
    let mut findings = Vec::new();
    let mut backpressure = match clone_device().and_then(|device| tap::supported_flags(&device)) {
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
    findings.extend(Uring::new().err().map(|error| no_uring(&error)));
    findings.extend(Userfault::probe().err().map(|error| no_userfaultfd(&error)));
    findings.extend(permission(name, link.as_ref()));

    match link {
        None => {
            findings.extend(flag(name, backpressure));
            let message = format!("there is no device {name}; a backend would create it");
            findings.push(obstacle(
                "no_device",
                message,
                "for one that exists, find its name with: ip tuntap",
            ));
        }
        Some(Link { kind: kind @ (Kind::Bridge | Kind::Other(_)), .. }) => {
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
            let mut foreign = open_queues.saturating_sub(holders.backend_queues);
            if foreign > 0 && holders.is_empty() && holders.hidden_backend {
                let message = format!("another user's process holds {name}, perhaps a backend");
                findings.push(advice(
                    "holder_unknown",
                    message,
                    format!("sudo vhost-user-tap check --tap {}", quoted(name)),
                ));
                foreign = 0;
            }
            findings.extend(device(&netlink, &link, foreign, backpressure)?);
            findings.extend(path::to_host(&netlink, &link)?);
            let report = holders.stats_socket().map(|socket| ask(&socket));
            if report.iter().flatten().any(|report| report.modes.sndbuf.is_some()) {
                findings.extend(path::from_guest(&netlink, &link)?);
            }
            if report.iter().flatten().any(|it| it.filter.is_some() && it.modes.aqm != "off") {
                findings.retain(|finding| !finding.assumes_backlog_in_qdisc());
            }
            findings.extend(report.into_iter().flat_map(path::to_guest));
        }
    }
    Ok(findings)
}

/// Examines the device that this process has open.
pub fn of_open_device(tap: &Tap) -> io::Result<Vec<Finding>> {
    let netlink = Netlink::open()?;
    let link = netlink.link(tap.link().index)?;
    let foreign_queues = (link.open_queues as usize).saturating_sub(tap.queues().len());
    device(&netlink, &link, foreign_queues, tap.backpressure())
}

/// For a backend that has found its qdisc too short while it runs. It makes no call that the
/// sandbox forbids.
pub fn short_qdisc(tap: &Tap) -> Finding {
    match tap.current_link() {
        Some(link) => advice(
            "short_qdisc",
            format!("the qdisc of {} cannot hold a backlog, and drops bursts", link.name),
            format!("{}; a reload also repairs the kernel's default", queues::set_fifos(&link)),
        ),
        None => advice(
            "short_qdisc",
            "the TAP has moved to another network namespace, and so lost its qdisc",
            "run the backend there with --take-over",
        ),
    }
}

pub fn no_backend(name: &str) -> Finding {
    let fix = format!("sudo systemctl start {}", quoted(&format!("vhost-user-tap@{name}")));
    obstacle("no_backend", format!("no backend is seen to serve {name}"), fix)
}

pub fn no_uring(error: &io::Error) -> Finding {
    tuning(
        "no_io_uring",
        format!("io_uring cannot be used ({error}), so each frame costs a system call"),
        "sudo sysctl kernel.io_uring_disabled=0, allow io_uring in the container, or use a newer kernel",
    )
}

pub fn no_userfaultfd(error: &io::Error) -> Finding {
    tuning(
        "no_userfaultfd",
        format!("userfaultfd cannot be used ({error}), so post-copy migration is not offered"),
        "allow the system call userfaultfd in the container or the unit's SystemCallFilter, or use \
         Linux 5.14 or later with CONFIG_USERFAULTFD",
    )
}

fn device(
    netlink: &Netlink,
    link: &Link,
    foreign_queues: usize,
    backpressure: Backpressure,
) -> io::Result<Vec<Finding>> {
    let (name, word) = (&link.name, quoted(&link.name));
    let mut findings = Vec::from_iter(flag(name, backpressure));
    if !link.up {
        findings.push(obstacle(
            "link_down",
            format!("{name} is down"),
            format!("sudo ip link set {word} up"),
        ));
    }
    if link.kind == Kind::Macvtap && !link.all_multicast {
        findings.push(advice(
            "no_multicast",
            format!("{name} passes the guest no multicast of its own choice, which IPv6 needs"),
            format!("sudo ip link set {word} allmulticast on"),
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
            format!("stop that process; find it with: sudo grep -lw {} /proc/*/fdinfo/*", quoted(&format!("iff:.{name}"))),
        ));
    }
    if link.txqueuelen == 0 {
        let message = format!("{name} has txqueuelen 0, so it drops every frame");
        findings.push(problem("no_ring", message, queues::set_ring(link, STOCK_RING)));
    }
    if backpressure == Backpressure::On {
        findings.extend(queues::examine(link, &netlink.qdiscs(link.index)?));
    } else {
        findings.extend(queues::short_ring(link));
    }
    Ok(findings)
}

fn flag(name: &str, backpressure: Backpressure) -> Option<Finding> {
    match backpressure {
        Backpressure::On | Backpressure::Declined => None,
        Backpressure::KernelLacksIt => Some(problem(
            "kernel_lacks_flag",
            "this kernel has no IFF_BACKPRESSURE",
            "boot Linux 7.3 or later; until then the backend's fair queue keeps the delay low",
        )),
        Backpressure::Macvtap => Some(problem(
            "macvtap",
            format!("{name} is a macvtap, which has no backpressure"),
            "use a TAP on a bridge; until then the backend's fair queue keeps the delay low",
        )),
        Backpressure::OpenedWithout => Some(problem(
            "device_lacks_flag",
            format!("{name} was opened without IFF_BACKPRESSURE"),
            format!(
                "close all its queues, then start: vhost-user-tap --tap {} --backpressure on",
                quoted(name)
            ),
        )),
    }
}

fn permission(name: &str, link: Option<&Link>) -> Option<Finding> {
    if is_privileged() {
        return None;
    }
    let word = quoted(name);
    let create =
        format!("sudo ip tuntap add {word} mode tap user $USER && sudo ip link set {word} up");
    let in_group =
        |group: Gid| group == getegid() || getgroups().is_ok_and(|groups| groups.contains(&group));
    match link {
        None => Some(problem(
            "no_permission",
            format!("{name} does not exist, and this user may not create it"),
            create,
        )),
        // Whoever has it open has had the permission.
        Some(link) if link.open_queues > 0 => None,
        Some(link) => {
            let allowed = link.owner.is_none_or(|owner| owner == geteuid().as_raw())
                && link.group.is_none_or(|group| in_group(group.into()));
            let fix = format!("sudo ip link del {word} && {create}");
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
