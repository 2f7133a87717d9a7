//! The program behind `qemu/compare`.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{fs, thread};

use clap::Parser;
use compare::Result;
use compare::comparison::{Comparison, TURNS_FOR_A_VERDICT, Tolerance, Verdict};
use compare::lab::{Boot, Lab};
use compare::measured::Measured;

/// Compares what two kernels' TAPs cost, lose and delay, and prints a table for a cover letter
#[derive(Parser)]
#[command(
    name = "qemu/compare",
    bin_name = "qemu/compare",
    after_help = "The exit status suits `git bisect run`: 0 if nothing got worse, 1 if something \
                  did or if NEW warns, hangs or panics, and 125 if it cannot be judged."
)]
struct Options {
    /// A kernel's build tree or unpacked package; or 7.3 or 6.12 for Debian's
    old: String,
    /// The same for the kernel that is judged
    new: String,
    /// How much worse a figure may get
    #[arg(long, value_name = "PERCENT", default_value = "2%")]
    tolerance: Tolerance,
    /// The boots of each kernel for the table of rates [default: 6 with a working KVM, else 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=100))]
    turns: Option<u8>,
    /// Where the JSON goes [default: target/compare.json in the checkout]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[arg(long, hide = true)]
    checkout: PathBuf,
    /// The benchmarks' program
    #[arg(long, hide = true)]
    suite: PathBuf,
    /// A directory of this run's own, under the checkout's `target`
    #[arg(long, hide = true)]
    work: PathBuf,
}

/// Whether both kernels were measured. A fault of the new one is a verdict, and not an error.
fn are_measured(old: Boot, new: Boot) -> Result<bool> {
    if old == Boot::KernelFault {
        return Err("the old kernel warned, hung or panicked".into());
    }
    Ok(new == Boot::Measured)
}

impl Options {
    fn lab(&self, kernel: &str, side: &str) -> Lab {
        Lab {
            checkout: self.checkout.clone(),
            suite: self.suite.clone(),
            kernel: kernel.into(),
            directory: self.work.join(side),
        }
    }

    fn set_up(&self, parts: &[&str]) -> Result<()> {
        if !Command::new(self.checkout.join("qemu/setup")).args(parts).status()?.success() {
            return Err("qemu/setup failed".into());
        }
        Ok(())
    }

    /// The results of the old kernel and the new one, or `None` after a fault of the new one.
    fn measure(&self) -> Result<Option<(Measured, Measured)>> {
        let (old_lab, new_lab) = (self.lab(&self.old, "old"), self.lab(&self.new, "new"));
        let kvm = [old_lab.has_kvm()?, new_lab.has_kvm()?] == [true; 2];
        self.set_up(&["qemu-10"])?;

        eprintln!("==> counting the instructions of both kernels");
        // A count does not depend on what else the host does.
        let (old_boot, new_boot) = thread::scope(|scope| {
            let old_boot = scope.spawn(|| old_lab.count());
            let new_boot = new_lab.count();
            (old_boot.join().unwrap(), new_boot)
        });
        if !are_measured(old_boot?, new_boot?)? {
            return Ok(None);
        }
        let mut old = Measured::from_counts(&old_lab.directory)?;
        let mut new = Measured::from_counts(&new_lab.directory)?;

        let turns = self.turns.map_or(if kvm { TURNS_FOR_A_VERDICT } else { 0 }, usize::from);
        if turns > 0 {
            self.set_up(if kvm { &["guest"] } else { &["guest", "saved-guests"] })?;
        }
        for turn in 1..=turns {
            eprintln!("==> measuring rates, turn {turn} of {turns}");
            if !are_measured(old_lab.time(kvm)?, new_lab.time(kvm)?)? {
                return Ok(None);
            }
            old.add_rates(&old_lab.directory)?;
            new.add_rates(&new_lab.directory)?;
        }
        Ok(Some((old, new)))
    }

    fn run(&self) -> Result<Verdict> {
        let path = self.json.clone().unwrap_or(self.checkout.join("target/compare.json"));
        let write = |json: &str| {
            fs::write(&path, json).map_err(|error| format!("{}: {error}", path.display()))
        };
        // A bad path fails at once, and an earlier run's result does not pass for this one's.
        write("")?;
        let Some((old, new)) = self.measure()? else {
            println!("The new kernel warned, hung or panicked.");
            write(&format!("{:#}\n", serde_json::json!({ "verdict": Verdict::Worse })))?;
            return Ok(Verdict::Worse);
        };
        let comparison = Comparison::of(&old, &new, self.tolerance);
        print!("{comparison}");
        write(&(serde_json::to_string_pretty(&comparison)? + "\n"))?;
        eprintln!("==> the JSON is in {}", path.display());
        Ok(comparison.verdict)
    }
}

fn main() -> ExitCode {
    let verdict = match Options::try_parse() {
        Ok(options) => options.run().unwrap_or_else(|error| {
            eprintln!("qemu/compare: {error}");
            Verdict::CannotJudge
        }),
        // `git bisect run` would take clap's own status for a bad kernel.
        Err(error) if error.use_stderr() => {
            eprint!("{error}");
            Verdict::CannotJudge
        }
        Err(help) => help.exit(),
    };
    ExitCode::from(verdict as u8)
}
