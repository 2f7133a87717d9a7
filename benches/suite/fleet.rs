//! The time for one scrape of many backends.

use std::time::Instant;

use nix::sys::signal::SIGCONT;
use rig::{Backend, Host, lab};

use crate::Run;

pub const CASE: &str = "100 backends";
pub const TIME: &str = "ms";
pub const STATES: [&str; 2] = ["all well", "one hung"];

pub fn measure(run: &mut Run<'_>) {
    if !STATES.iter().any(|state| run.wants(CASE, state)) {
        return;
    }
    Host::isolated(|host| {
        let backends = Vec::from_iter(
            (0..lab::scaled(100))
                .map(|number| Backend::start_on(host, &format!("tap{number}"), "")),
        );
        for (_, (state, hung)) in itertools::iproduct!(run.repeats(5), STATES.into_iter().zip(0..))
        {
            backends[..hung].iter().for_each(|backend| backend.freeze());
            let start = Instant::now();
            let output = Backend::command()
                .args(["stats", "--prometheus", "--socket-path"])
                .arg(host.path(""))
                .output()
                .unwrap();
            let time = start.elapsed().as_secs_f64() * 1e3;
            backends[0].signal(SIGCONT);
            let answered = String::from_utf8_lossy(&output.stdout).matches("tap_info{").count();
            if run.wants(CASE, state) {
                run.record(CASE, state, &[(TIME, time), ("answered", answered as f64)]);
            }
        }
    });
}
