//! Boots a guest on the backend, and floods it with backpressure off and then on.
//!
//! With `--can-run`, it only says by its exit status whether this kernel has backpressure.

use std::process::ExitCode;
use std::time::Duration;

use qemu_guest::traffic::{self, Trial};
use qemu_guest::{Accelerator, GUEST, Nic, Qemu, Vm};
use rig::{Backend, Host, KernelFeature, TAP, kernel_release, lab};

const MODES: [(&str, &str); 2] =
    [("off", "--backpressure off --rx-limit off"), ("on", "--backpressure on")];
const HEADINGS: [&str; 8] = [
    "backpressure",
    "sent",
    "received",
    "TAP dropped",
    "qdisc dropped",
    "pings lost",
    "median",
    "99th %",
];

fn row(mode: &str, trial: &Trial) -> [String; 8] {
    // A lost ping ranks behind all that were answered, so the survivors alone make no figure.
    let mut answered = Vec::from_iter(trial.pings.iter().flatten().copied());
    answered.sort_by(f64::total_cmp);
    let delay = |percent: usize| {
        let ping = answered.get((trial.pings.len() * percent).div_ceil(100) - 1);
        ping.map_or("lost".into(), |ms| format!("{ms:.1} ms"))
    };
    [
        mode.into(),
        trial.sent.to_string(),
        trial.received.to_string(),
        trial.drops.tap.to_string(),
        trial.drops.qdisc.to_string(),
        format!("{} of {}", trial.pings.len() - answered.len(), trial.pings.len()),
        delay(50),
        delay(99),
    ]
}

fn print(cells: [String; 8]) {
    let cells = cells
        .iter()
        .zip(HEADINGS)
        .map(|(cell, heading)| format!("{cell:>0$}", heading.len().max(9)));
    println!("{}", cells.collect::<Vec<_>>().join("  "));
}

fn main() -> ExitCode {
    if !KernelFeature::Backpressure.is_present() {
        println!("==> Linux {} has no IFF_BACKPRESSURE, which came with 7.3", kernel_release());
        return ExitCode::FAILURE;
    }
    if std::env::args().any(|argument| argument == "--can-run") {
        return ExitCode::SUCCESS;
    }
    let (host, mut guest) = (Host::new("auto"), None);
    let duration = lab::stretched(Duration::from_secs(2));
    // One guest serves for both. It reconnects to the second backend.
    let trials = MODES.map(|(mode, options)| {
        println!("==> backpressure {mode}: vhost-user-tap --socket-path ... --tap {TAP} {options}");
        let backend = Backend::start(&host, options);
        qemu_guest::address_host(&host, TAP);
        let vm = guest.get_or_insert_with(|| {
            println!("    booting a guest on {}", Accelerator::best());
            let mut vm = Vm::boot(&host, &Qemu::System.into(), &[Nic::Connect(&backend.socket)]);
            println!("    it runs Linux {}, and its host {}", vm.sh("uname -r"), kernel_release());
            vm
        });
        backend.wait_until("the guest is connected", |stats| stats.active_pairs() == 1);
        // An emulated guest is slow the first time that it runs any code.
        host.sh(&format!("ping -q -c 20 -i 0.1 -w 60 {GUEST}"));
        let ping = host.sh(&format!("ping -q -c 5 -i 0.1 -w 60 {GUEST} | tail -n 1"));
        print!("    idle: {ping}");
        traffic::favour_sparse_flows(&host, TAP);
        let qdisc = host.qdisc(TAP).kind;
        println!("    flooding and pinging it for {} s, through {qdisc}", duration.as_secs());
        row(mode, &Trial::run(&host, vm, TAP, duration))
    });

    println!();
    print(HEADINGS.map(String::from));
    trials.into_iter().for_each(print);
    println!(
        "\nA full TAP drops whatever comes next. A qdisc chooses what to drop, and lets pings pass."
    );
    println!("The median and the 99th percentile are of all pings, the lost ones too.");
    if lab::is_emulated() {
        println!("The host and its KVM are emulated here, so these are not a real host's speeds.");
    }
    ExitCode::SUCCESS
}
