//! A flood into a guest that cannot keep up, in a namespace of its own.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use qemu_guest::{Nic, Qemu, Vm};
use rig::Card;
use rig::sys::{self, IFF_BACKPRESSURE, TAP_FLAGS};
use rig::{Backend, Driver, Guest, Host, KernelFeature, Rx, TIMEOUT, VhostNet, Wire, frame, lab};

use crate::{Result, Subject, Timeline, record};

/// perf knows a device by its name alone, so this is not the tests' own.
const TAP: &str = "traced0";
/// The frames a second that the software guest takes. It is sent four times as many.
const GUEST_RATE: u64 = 50_000;
const BURST: Duration = Duration::from_millis(50);

/// What takes the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum GuestKind {
    /// A software guest that takes 50,000 frames a second
    Paced,
    /// Linux under QEMU
    Real,
}

/// What reads the TAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Reader {
    Backend,
    VhostNet,
}

#[allow(missing_docs)]
pub struct Scenario<'a> {
    pub guest: GuestKind,
    pub reader: Reader,
    pub backpressure: bool,
    /// More for the backend.
    pub options: &'a str,
    pub duration: Duration,
    /// Where perf's own file goes.
    pub data: &'a Path,
}

impl Scenario<'_> {
    /// Runs and records it.
    pub fn trace(&self, host: &Host) -> Result<Timeline> {
        let boot = |nic| Vm::boot(host, &Qemu::Ten.into(), &[nic]);
        if self.reader == Reader::VhostNet {
            let queue = self.open_queue(host);
            return match self.guest {
                GuestKind::Paced => {
                    self.flood(Some(VhostNet::start(&queue, &Driver::default()).rx()))
                }
                GuestKind::Real => {
                    let _vm = boot(Nic::VhostNet(&queue));
                    self.flood(None)
                }
            };
        }
        let stock = if self.backpressure { "" } else { "--backpressure off --rx-limit off" };
        let backend = Backend::start_on(host, TAP, &format!("{stock} {}", self.options));
        match self.guest {
            GuestKind::Paced => self.flood(Some(&mut Guest::connect(&backend).rx[0])),
            GuestKind::Real => {
                let _vm = boot(Nic::Connect(&backend.socket));
                self.flood(None)
            }
        }
    }

    /// With backpressure, the ring and the qdisc are those that the backend would choose.
    fn open_queue(&self, host: &Host) -> File {
        let queue =
            sys::open_tap(TAP, TAP_FLAGS | if self.backpressure { IFF_BACKPRESSURE } else { 0 });
        host.sh(&format!("ip link set {TAP} up"));
        if self.backpressure {
            let qdisc =
                if KernelFeature::FqCodel.is_present() { "fq_codel" } else { "pfifo limit 2000" };
            host.sh(&format!(
                "tc qdisc replace dev {TAP} root {qdisc}; ip link set {TAP} txqueuelen 64"
            ));
        }
        queue
    }

    fn flood(&self, rx: Option<&mut Rx>) -> Result<Timeline> {
        let rate = u32::try_from(lab::scaled(GUEST_RATE))?;
        let (offered, done) = (rx.is_some().then_some(4 * rate), &AtomicBool::new(false));
        // Beside the flood, an emulated perf can take minutes to start.
        let longest = lab::stretched(TIMEOUT) + self.duration;
        let checker = PathBuf::from(Backend::command().get_program());
        record(
            Subject { tap: TAP, queue: 0, checker: &checker },
            self.duration,
            self.data,
            |recording| {
                thread::scope(|scope| {
                    scope.spawn(move || {
                        let (wire, start) = (Wire::sender(TAP), Instant::now());
                        while !done.load(Relaxed) && start.elapsed() < longest {
                            wire.flood(1, &[frame::MIN], offered, BURST);
                        }
                    });
                    scope.spawn(move || {
                        let Some(rx) = rx else { return };
                        sys::pin([0]);
                        while rx.receive_within(lab::stretched(2 * BURST)).is_some()
                            || !done.load(Relaxed)
                        {
                            let taken = Instant::now();
                            while taken.elapsed() < Duration::from_secs(1) / rate {}
                        }
                    });
                    recording();
                    done.store(true, Relaxed);
                });
            },
        )
    }
}
