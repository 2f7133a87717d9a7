//! What QEMU, the log and `check` say when a VM starts, rightly or wrongly.

use std::time::Instant;

use qemu_guest::{Config, Nic, Qemu, Testbed, Vm};
use rig::{Backend, Host, TAP, wait_until};

use crate::cli::check::check;

on_oldest_and_newest_qemu!(
    qemu_starts_without_a_warning,
    too_many_pairs_are_named,
    a_second_vm_is_named,
    private_memory_is_named,
);

fn fix_for(id: &str) -> Option<String> {
    let (_, findings) = check(Backend::command(), TAP);
    findings.into_iter().find(|(other, _)| other == id).map(|(_, fix)| fix)
}

/// The log and `check` must both have `words` in their fix.
#[track_caller]
fn expect_named(backend: &Backend, id: &str, words: &str) {
    backend.expect_log(words);
    wait_until("check names it", || fix_for(id).is_some_and(|fix| fix.contains(words)));
}

fn qemu_starts_without_a_warning(host: &Host, qemu: Qemu) {
    let bed = Testbed::start(host, Config { pairs: 2, ..qemu.into() }, "--queue-pairs 2");
    bed.ping(host);
    assert!(!bed.vm.console().contains("vhost"));
}

fn too_many_pairs_are_named(host: &Host, qemu: Qemu) {
    let (backend, start) = (Backend::start(host, ""), Instant::now());
    let nics = [Nic::Connect(&backend.socket)];
    let wrong = Vm::attempt(host, &Config { pairs: 4, ..qemu.into() }, &nics);
    expect_named(&backend, "too_many_pairs", "--queue-pairs");
    let stats =
        backend.wait_until("QEMU tries again", |stats| stats.get("/control/connections") > 2);
    assert!(stats.get("/control/connections") < 3 + 2 * start.elapsed().as_secs());
    drop(wrong);
    let _right = Vm::boot(host, &qemu.into(), &nics);
    assert_eq!(fix_for("too_many_pairs"), None);
}

fn a_second_vm_is_named(host: &Host, qemu: Qemu) {
    let mut bed = Testbed::start(host, qemu, "");
    let second = Vm::attempt(host, &qemu.into(), &[Nic::Connect(&bed.backend.socket)]);
    expect_named(&bed.backend, "card_in_use", "a socket of its own");
    bed.backend.upgrade(host, "");
    assert!(fix_for("card_in_use").is_some());
    bed.ping(host);
    drop(second);
    wait_until("it is forgotten", || fix_for("card_in_use").is_none());
}

fn private_memory_is_named(host: &Host, qemu: Qemu) {
    let backend = Backend::start(host, "");
    let config = Config { memory: "share=off", ..qemu.into() };
    let mut vm = Vm::boot(host, &config, &[Nic::Connect(&backend.socket)]);
    vm.sh("arping -c 1 -w 1 -I eth0 192.0.2.1 || true");
    expect_named(&backend, "memory_not_shared", "share=on");
    assert_eq!(fix_for("guest_stalled"), None);
    drop(vm);
    wait_until("it is forgotten", || fix_for("memory_not_shared").is_none());
}
