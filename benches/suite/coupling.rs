//! The table of the kernel's authors: pktgen into a guest that drops each frame in XDP.
//!
//! One guest has a card for each contestant, so all are measured against the same one.

use std::time::Duration;

use qemu_guest::{Config, Nic, Qemu, Vm};
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Host, KernelFeature, lab};

use crate::Run;
use crate::flood::Flood;
use crate::pktgen::{self, Mode};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Options of `coupling`")]
#[group(skip)]
pub struct Options {
    /// The qdisc of each TAP, as tc takes it
    #[arg(long, value_name = "QDISC", default_value = "fq_codel")]
    qdisc: String,
    /// The frames in each TAP's ring
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u16).range(1..))]
    ring: u16,
    /// The length of each flood [default: 1s, and 5s in an emulated lab]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Pin the TAP's reader: QEMU's main thread, vhost-net's worker or the backend. pktgen has CPUs
    /// 0 and 1
    #[arg(long, value_name = "CPU")]
    pin_reader: Option<usize>,
    /// Pin the guest
    #[arg(long, value_name = "CPU")]
    pin_guest: Option<usize>,
}

impl Options {
    pub fn needs(&self) -> Vec<KernelFeature> {
        use KernelFeature::*;
        let fq_codel = self.qdisc.split_whitespace().next() == Some("fq_codel");
        let mut needs = vec![Pktgen, VhostNet];
        needs.extend(fq_codel.then_some(FqCodel));
        // A kernel that was chosen for the lab is measured even so, with the flag off.
        needs.extend((!lab::is_inside()).then_some(Backpressure));
        needs
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Qemu,
    VhostNet,
    Backend,
}

/// With whether the TAP has the flag.
const CONTESTANTS: [(&str, Reader, bool); 6] = [
    ("QEMU tap, off", Reader::Qemu, false),
    ("QEMU tap", Reader::Qemu, true),
    ("vhost-net, off", Reader::VhostNet, false),
    ("vhost-net", Reader::VhostNet, true),
    ("backend, off", Reader::Backend, false),
    ("backend", Reader::Backend, true),
];

/// Linux's driver runs XDP only without receive offloads.
const NO_OFFLOADS: &str =
    ",guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off";

/// What is behind one card.
enum Port {
    Queue(Reader, std::fs::File),
    Backend(Backend),
}

impl Port {
    fn open(host: &Host, options: &Options, device: &str, reader: Reader, flag: bool) -> Self {
        let port = if reader == Reader::Backend {
            let switch = if flag { "on" } else { "off" };
            let pin = options.pin_reader.map(|cpu| format!("--cpus {cpu}")).unwrap_or_default();
            Self::Backend(Backend::start_on(
                host,
                device,
                &format!("--backpressure {switch} {pin}"),
            ))
        } else {
            let flags = TAP_FLAGS | if flag { IFF_BACKPRESSURE } else { 0 };
            Self::Queue(reader, sys::open_tap(device, flags))
        };
        host.sh(&format!("ip link set {device} txqueuelen {} up", options.ring));
        host.run(
            ["tc", "qdisc", "replace", "dev", device, "root"]
                .into_iter()
                .chain(options.qdisc.split_whitespace()),
        );
        port
    }

    fn nic(&self) -> Nic<'_> {
        match self {
            Self::Queue(Reader::Qemu, queue) => Nic::Tap(queue),
            Self::Queue(_, queue) => Nic::VhostNet(queue),
            Self::Backend(backend) => Nic::Connect(&backend.socket),
        }
    }
}

fn measure_on(host: &Host, run: &mut Run<'_>) {
    let options = &run.options.coupling;
    let cases: Vec<_> = [Mode::StartXmit, Mode::QueueXmit]
        .into_iter()
        .flat_map(|mode| [(1, "1 thread"), (2, "2 threads")].map(|threads| (mode, threads)))
        .map(|(mode, (threads, name))| (format!("{name}, {mode}"), mode, threads))
        .collect();
    let wanted = |name| cases.iter().any(|(case, ..)| run.wants(case, name));
    let possible = |flag: bool| !flag || KernelFeature::Backpressure.is_present();
    let contestants: Vec<_> =
        CONTESTANTS.into_iter().filter(|(name, _, flag)| wanted(name) && possible(*flag)).collect();
    if contestants.is_empty() {
        return;
    }
    let ports: Vec<_> = (contestants.iter().zip(0..))
        .map(|(&(_, reader, flag), card)| {
            Port::open(host, options, &format!("tap{card}"), reader, flag)
        })
        .collect();

    eprintln!("{}: booting a guest with {} cards", run.scenario, ports.len());
    let config = Config { device: NO_OFFLOADS.into(), ..Qemu::Ten.into() };
    let mut vm = Vm::boot(host, &config, &Vec::from_iter(ports.iter().map(Port::nic)));
    vm.sh("cd /sys/class/net; for card in eth*; do ip link set $card up; done; agent xdp-drop");
    vm.pin(options.pin_reader, options.pin_guest);

    let duration = options.duration.unwrap_or(lab::stretched(Duration::from_secs(1)));
    for (case, mode, threads) in run.repeats(3).flat_map(|_| &cases) {
        for (card, (name, ..)) in contestants.iter().enumerate() {
            if run.wants(case, name) {
                let device = format!("tap{card}");
                let (flood, received) = vm.count_on(card, || {
                    Flood::time(host, &device, || pktgen::flood(&device, *threads, *mode, duration))
                });
                run.record(case, name, &flood.metrics(host, received));
            }
        }
    }
}

pub fn measure(run: &mut Run<'_>) {
    Host::isolated(|host| measure_on(host, run));
}
