//! What the running kernel can do, as the kernel itself shows it.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use strum::EnumCount;

use crate::{Host, TAP, sys};

/// Something that not every kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum KernelFeature {
    /// `IFF_BACKPRESSURE`.
    Backpressure,
    /// io_uring, with reads of a TAP that never wait.
    IoUring,
    /// UDP segmentation for TAP devices.
    Uso,
    /// The qdisc.
    FqCodel,
    /// `/dev/vhost-net`.
    VhostNet,
    /// The packet generator, with its module loaded.
    Pktgen,
    /// Huge pages on demand.
    HugePages,
    /// Probes in programs, for perf.
    Uprobes,
    /// The family `netdev` of nftables.
    #[strum(to_string = "nf-tables")]
    Nftables,
    /// Bridges that filter VLANs.
    VlanFiltering,
    /// VXLAN devices.
    Vxlan,
    /// Address translation in nftables.
    Nat,
    /// IPv6.
    Ipv6,
}

impl KernelFeature {
    /// Tries it out, once, in a namespace of its own.
    pub fn is_present(self) -> bool {
        static ANSWERS: [OnceLock<bool>; KernelFeature::COUNT] =
            [const { OnceLock::new() }; KernelFeature::COUNT];
        *ANSWERS[self as usize].get_or_init(|| Host::isolated(|_| self.probe()))
    }

    fn probe(self) -> bool {
        let tap = || sys::open_tap(TAP, sys::TAP_FLAGS);
        match self {
            Self::Backpressure => sys::tap_features(&tap()) & sys::IFF_BACKPRESSURE != 0,
            Self::IoUring => sys::uring_reads(&tap()),
            Self::Uso => {
                sys::set_offloads(&tap(), libc::TUN_F_CSUM | libc::TUN_F_USO4 | libc::TUN_F_USO6)
                    .is_ok()
            }
            Self::FqCodel => succeeds("tc", "qdisc add dev lo root fq_codel"),
            Self::VlanFiltering => succeeds("ip", "link add br0 type bridge vlan_filtering 1"),
            Self::VhostNet => File::open("/dev/vhost-net").is_ok(),
            Self::Uprobes => fs::exists("/sys/bus/event_source/devices/uprobe").unwrap(),
            Self::Nftables => {
                let chain = "add table netdev t; add chain netdev t c { type filter hook ingress device lo priority 0; }";
                nft_accepts(chain)
            }
            Self::Vxlan => succeeds("ip", "link add vx0 type vxlan id 1 dstport 4789"),
            Self::Nat => nft_accepts(
                "add table ip t; add chain ip t c { type nat hook postrouting priority 0; masquerade; }",
            ),
            Self::Ipv6 => fs::exists("/proc/sys/net/ipv6").unwrap(),
            Self::Pktgen => fs::exists("/proc/thread-self/net/pktgen").unwrap(),
            Self::HugePages => fs::read_to_string("/proc/sys/vm/nr_overcommit_hugepages")
                .is_ok_and(|pages| pages.trim() != "0"),
        }
    }
}

fn nft_accepts(commands: &str) -> bool {
    Command::new("nft").arg(commands).output().is_ok_and(|output| output.status.success())
}

fn succeeds(program: &str, args: &str) -> bool {
    let status = Command::new(program).args(args.split(' ')).stderr(Stdio::null()).status();
    status.expect("a program of iproute2").success()
}

/// The kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim().into()
}
