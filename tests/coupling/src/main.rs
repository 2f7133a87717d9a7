//! A verdict on the running kernel's `IFF_BACKPRESSURE`, in KTAP. `qemu/coupling` runs it in the
//! lab.
//!
//! The kernel wakes a stopped queue from two places: from `read` for each frame, and from vhost-net
//! for each batch. So each check runs with both as the TAP's reader.

mod contract;
mod ktap;
mod reports;
mod subject;
mod sweep;

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;

use rig::{Host, KernelFeature, kernel_release};

use ktap::{Outcome, Suite};
use reports::Watch;
use subject::Reader;

/// What tells `git bisect run` that a kernel cannot be judged.
const UNTESTABLE: u8 = 125;

/// A check fails by panicking, or if the kernel reports a fault while it runs.
fn attempt(check: impl FnOnce(&Host) -> Outcome + Send) -> Outcome {
    let watch = Watch::start();
    let result = panic::catch_unwind(AssertUnwindSafe(|| Host::isolated(check)));
    let outcome = result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Outcome::Fail(text.or(panic.downcast_ref().copied()).unwrap_or("a panic").into())
    });
    match (watch.finish(), outcome) {
        (Some(report), Outcome::Fail(cause)) => Outcome::Fail(format!("{cause}\n{report}")),
        (Some(report), _) => Outcome::Fail(report),
        (None, outcome) => outcome,
    }
}

fn examine(reader: Reader) -> Outcome {
    if reader == Reader::VhostNet && !KernelFeature::VhostNet.is_present() {
        return Outcome::Skip("this kernel has no vhost-net".into());
    }
    let mut suite = Suite::nested(reader, contract::CHECKS.len() + 1 + sweep::FAULTY_RINGS.len());
    for (name, check) in contract::CHECKS {
        let outcome = attempt(|host| {
            check(host, reader);
            Outcome::Pass
        });
        suite.report(name, outcome);
    }
    suite.report("other rings lose nothing", attempt(|host| sweep::sound_rings(host, reader)));
    for ring in sweep::FAULTY_RINGS {
        let outcome = attempt(|host| sweep::faulty_ring(host, reader, ring));
        suite.report(&format!("a ring of {ring} loses nothing"), outcome);
    }
    suite.outcome()
}

fn main() -> ExitCode {
    if !KernelFeature::Backpressure.is_present() {
        println!("not ok 1 Linux {} has no IFF_BACKPRESSURE", kernel_release());
        return ExitCode::FAILURE;
    }
    // Each failure is reported in its place in the KTAP.
    panic::set_hook(Box::new(|_| {}));
    let readers = [Reader::Read, Reader::VhostNet];
    let mut suite = Suite::top(&format!("Linux {}", kernel_release()), readers.len());
    for reader in readers {
        suite.report(&reader.to_string(), examine(reader));
    }
    match suite.outcome() {
        Outcome::Fail(_) => ExitCode::FAILURE,
        Outcome::Skip(_) => UNTESTABLE.into(),
        _ => ExitCode::SUCCESS,
    }
}
