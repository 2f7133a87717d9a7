//! The time for each frame, when runs of frames share a trip through the kernel.

use rig::packet::Checksum::{Absent, Complete, Partial};

use crate::Run;
use crate::load::{Load, Traffic};
use crate::reference::Reference;
use crate::timing::{BARE, Contestant};

pub const ON: &str = "coalesce on";
pub const OPTION: &str = "--coalesce on";
pub const OFF: (&str, &str) = ("coalesce off", "--coalesce off");

/// Each with the most that it should take of the bare loop's time, if it has a target.
pub const MERGEABLE: [(Load, Option<f64>); 10] = [
    (Load::udp("TX UDP 64", 64, 1, Partial), Some(0.4)),
    (Load::udp("TX UDP 1200", 1200, 1, Partial), Some(0.4)),
    (Load::udp("TX UDP 1200, checksummed", 1200, 1, Complete), None),
    (Load::udp("TX UDP 64, 4 flows", 64, 4, Partial), Some(0.5)),
    (Load::udp("TX UDP 1200, 4 flows", 1200, 4, Partial), Some(0.5)),
    (Load::new("TX TCP", Traffic::TxTcp, 1514), Some(0.35)),
    (Load::new("RX TCP", Traffic::RxTcp, 1514), Some(0.3)),
    (Load::new("RX UDP 1200", Traffic::RxUdp, 1242), Some(0.3)),
    // With the default ring the qdisc runs, and the kernel segments frames, in the reader's time.
    (Load { ring: 64, ..Load::new("RX TCP, ring 64", Traffic::RxTcp, 1514) }, Some(0.3)),
    (Load { ring: 64, ..Load::new("RX UDP 1200, ring 64", Traffic::RxUdp, 1242) }, Some(0.3)),
];

/// Those whose instructions are counted too.
pub const STREAMS: [Load; 4] = [MERGEABLE[1].0, MERGEABLE[5].0, MERGEABLE[6].0, MERGEABLE[7].0];

pub const UNMERGEABLE: [Load; 2] = [
    Load::udp("TX UDP 64, 256 flows", 64, 256, Partial),
    Load::udp("TX UDP 64, no checksum", 64, 1, Absent),
];

pub fn measure(run: &mut Run<'_>) {
    let mut contestants = vec![
        (BARE, Contestant::Loop(Reference::Bare)),
        (ON, Contestant::Backend(OPTION)),
        ("backend", Contestant::Backend("")),
        (OFF.0, Contestant::Backend(OFF.1)),
        ("vhost-net", Contestant::VhostNet),
    ];
    contestants.extend(Contestant::peer(run));
    let loads = MERGEABLE.map(|(load, _)| load).into_iter().chain(UNMERGEABLE);
    for (_, load, (name, contestant)) in itertools::iproduct!(run.repeats(9), loads, &contestants) {
        contestant.record(run, name, load);
    }
}
