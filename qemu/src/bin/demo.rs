//! Boots a guest on the backend, pings it, and floods it with backpressure off and then on.

use std::time::Duration;

use rig::{Host, TAP, sys};
use vm::traffic::{self, Trial};
use vm::{GUEST, Lab, Qemu};

const DURATION: Duration = Duration::from_secs(3);

fn trial(title: &str, options: &str) -> Trial {
    let host = Host::new("auto");
    println!("==> {title}: vhost-user-tap --socket-path ... --tap {TAP} {options}");
    let mut lab = Lab::start(&host, Qemu::System, options);
    println!("    the guest runs Linux {}", lab.vm.sh("uname -r"));
    let ping = host.sh(&format!("ping -q -c 5 -i 0.05 -w 60 {GUEST} | tail -n 2"));
    ping.lines().for_each(|line| println!("    {line}"));
    println!("    flooding it for {} s, with pings in a higher HTB class", DURATION.as_secs());
    traffic::prioritise(&host, TAP);
    Trial::run(&host, &mut lab.vm, TAP, DURATION)
}

fn main() {
    let second = if sys::kernel_has_backpressure() {
        ("backpressure on", "--backpressure on")
    } else {
        println!(
            "This kernel has no IFF_BACKPRESSURE (Linux 7.3 and later do), so a flood must lose frames."
        );
        println!(
            "The second run shows the built-in fair queue instead, which lets the pings pass."
        );
        ("built-in queue", "--aqm fq-codel")
    };
    let modes = [("backpressure off", "--backpressure off --rx-limit off"), second];
    let trials = modes.map(|(title, options)| trial(title, options));

    println!("\n{:22}{:>18}{:>18}", "", modes[0].0, modes[1].0);
    let row = |label: &str, cell: &dyn Fn(&Trial) -> String| {
        println!("{label:22}{:>18}{:>18}", cell(&trials[0]), cell(&trials[1]))
    };
    let delay = |trial: &Trial, percent: usize| {
        trial
            .pings
            .get(trial.pings.len() * percent / 100)
            .map_or("-".into(), |ms| format!("{ms:.1} ms"))
    };
    row("sent", &|trial| trial.sent.to_string());
    row("received", &|trial| trial.received.to_string());
    row("lost", &|trial| trial.lost().to_string());
    row("received per second", &|trial| (trial.received / DURATION.as_secs()).to_string());
    row("pings answered", &|trial| format!("{} of {}", trial.pings.len(), Trial::PINGS));
    row("ping, median", &|trial| delay(trial, 50));
    row("ping, 99th percentile", &|trial| delay(trial, 99));
}
