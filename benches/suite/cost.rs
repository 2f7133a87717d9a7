//! The time for each frame, when each takes its own trip through the kernel.

use crate::Run;
use crate::coalesce::OFF;
use crate::load::{Load, STACK_HEAD, Traffic};
use crate::reference::Reference;
use crate::timing::{BARE, Contestant, TESTPMD};

pub const SNDBUF: &str = "sndbuf 256kb";
pub const MANY_BUFFERS: &str = "bare, 256 buffers";

const RX: Traffic = Traffic::RxFrames { head: STACK_HEAD };
/// A packet socket's own layout. The pages then land 26 bytes into the guest's, and Zen 3 copies
/// very slowly at a distance of 1 to 31.
const RAW: Traffic = Traffic::RxFrames { head: 14 };

pub const CASES: [Load; 6] = [
    Load::new("RX 60", RX, 60),
    Load::new("RX 1514", RX, 1514),
    Load::new("RX 65000", RX, 65_000),
    Load::new("TX 60", Traffic::TxFrames, 60),
    Load::new("TX 1514", Traffic::TxFrames, 1514),
    Load::new("TX 65000", Traffic::TxFrames, 65_000),
];

/// Only for the backend.
const VARIANTS: [Load; 4] = [
    Load::new("RX 65000 raw", RAW, 65_000),
    Load { ring: 16, ..Load::new("RX 60 ring 16", RX, 60) },
    Load { ring: 64, ..Load::new("RX 60 ring 64", RX, 60) },
    Load { ring: 256, ..Load::new("RX 60 ring 256", RX, 60) },
];

pub fn measure(run: &mut Run<'_>) {
    let mut contestants = vec![
        (BARE, Contestant::Loop(Reference::Bare)),
        ("backend", Contestant::Backend("")),
        (OFF.0, Contestant::Backend(OFF.1)),
        ("rx-limit off", Contestant::Backend("--rx-limit off")),
        ("aqm", Contestant::Backend("--backpressure off --aqm fq-codel")),
        (MANY_BUFFERS, Contestant::Loop(Reference::ManyBuffers)),
        ("bare io_uring", Contestant::Loop(Reference::Uring)),
        (SNDBUF, Contestant::Backend("--sndbuf 256kb")),
        ("io plain", Contestant::Backend("--io plain")),
        ("vhost-net", Contestant::VhostNet),
        ("testpmd", Contestant::Peer(TESTPMD.into())),
    ];
    contestants.extend(Contestant::peer(run));
    for repeat in run.repeats(9) {
        for case in CASES {
            for (name, contestant) in &contestants {
                // Those that no target depends on have fewer repeats, and some differ only in RX.
                let major = matches!(
                    *name,
                    BARE | "backend" | "rx-limit off" | "vhost-net" | "peer" | SNDBUF
                ) || *name == OFF.0
                    || (*name == MANY_BUFFERS && case.len > 1514);
                let rx_only = matches!(*name, "rx-limit off" | "aqm");
                if (major || repeat < 3) && if case.is_rx() { *name != SNDBUF } else { !rx_only } {
                    contestant.record(run, name, case);
                }
            }
        }
        for case in VARIANTS.into_iter().filter(|_| repeat < 5) {
            Contestant::Backend("").record(run, "backend", case);
        }
    }
}
