//! The rig itself: a guest that fails ends its test at once, whatever that waits for.

use qemu_guest::{Config, Nic, Qemu, Vm};
use rig::{Backend, Host};

use crate::support::harness::verdict;
use crate::support::tools::Tool::RealGuest;

once!(a_panic_ends_the_test[RealGuest], a_missing_card_ends_the_test[RealGuest]);

/// Why a test fails that boots this guest, starts `line` in it, and waits for it to end.
fn failure(config: Config, line: &'static str) -> String {
    let test = move |host: &mut Host| {
        let mut backend = Backend::start(host, "");
        let mut vm = Vm::boot(host, &config, &[Nic::Connect(&backend.socket)]);
        vm.start(line);
        vm.process.wait();
        backend.kill();
    };
    verdict("a test that must fail", "auto", test).unwrap_err()
}

fn a_panic_ends_the_test(_: &Host) {
    let reason = failure(Qemu::System.into(), "echo c > /proc/sysrq-trigger");
    assert!(reason.contains("kernel panicked") && reason.contains("Call Trace"), "{reason}");
}

fn a_missing_card_ends_the_test(_: &Host) {
    let config = Config { kernel_options: "module_blacklist=virtio_net", ..Qemu::System.into() };
    let reason = failure(config, "true");
    assert!(reason.contains("no network card") && reason.contains("blacklisted"), "{reason}");
}
