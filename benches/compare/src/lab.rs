//! Runs the benchmarks on a kernel, through `qemu/lab`.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::comparison::RATE_CASES;
use crate::{Result, names};

/// The status of `qemu/lab` for a kernel that warned, hung or panicked.
const KERNEL_FAULT: i32 = 124;
/// The lines of a failed boot's log that are shown. They hold a whole report of the kernel.
const SHOWN: usize = 180;

/// How a boot ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boot {
    /// Its directory has the results.
    Measured,
    /// The kernel warned, hung or panicked.
    KernelFault,
}

/// A kernel, and what it takes to measure it.
pub struct Lab {
    /// The checkout that has `qemu/lab`.
    pub checkout: PathBuf,
    /// The benchmarks' program.
    pub suite: PathBuf,
    /// As `--kernel` takes it.
    pub kernel: String,
    /// Where each boot's results go. The lab keeps only what is under the checkout's `target`.
    pub directory: PathBuf,
}

impl Lab {
    fn command(&self) -> Command {
        let mut command = Command::new(self.checkout.join("qemu/lab"));
        command.arg("--kernel").arg(&self.kernel);
        command
    }

    /// Checks the kernel, fetches what the lab needs, and says whether KVM would run it.
    pub fn has_kvm(&self) -> Result<bool> {
        let output = self.command().args(["--kvm", "--probe"]).stderr(Stdio::inherit()).output()?;
        if !output.status.success() {
            return Err(format!("the lab cannot run {}", self.kernel).into());
        }
        Ok(output.stdout.trim_ascii() == b"kvm")
    }

    /// Runs the scenario `readers`, with the plugin that was built beside this program.
    pub fn count(&self) -> Result<Boot> {
        // QEMU ends an option's value at a single comma.
        let escaped = |path: PathBuf| path.display().to_string().replace(',', ",,");
        let plugin = format!(
            "--plugin={},output={}",
            escaped(env::current_exe()?.with_file_name("libcounter.so")),
            escaped(self.directory.join(names::BLOCKS))
        );
        self.boot(&["--icount", &plugin], &["--planned=readers"])
    }

    /// Runs one turn of the scenario `coupling`, with pktgen's default mode as the authors did.
    pub fn time(&self, kvm: bool) -> Result<Boot> {
        let only = format!("--only={}", RATE_CASES.map(|(case, _)| case).join("|"));
        let options: &[&str] = if kvm { &["--kvm"] } else { &[] };
        self.boot(options, &["--planned=coupling", "--repeats=1", &only])
    }

    fn boot(&self, lab_options: &[&str], suite_options: &[&str]) -> Result<Boot> {
        if self.directory.exists() {
            fs::remove_dir_all(&self.directory)?;
        }
        fs::create_dir_all(&self.directory)?;
        let log_path = self.directory.with_extension("log");
        let log = File::create(&log_path)?;
        let mut command = self.command();
        command.args(lab_options);
        command.args(["--", "sh", "-c", r#"modprobe --quiet pktgen; exec "$@""#, "sh"]);
        command.arg(&self.suite).arg("--bench").args(suite_options);
        command.arg("--lab-output").arg(&self.directory);
        let status = command.stdout(Stdio::null()).stderr(log).status()?;
        if status.success() {
            return Ok(Boot::Measured);
        }
        show_end(&log_path)?;
        if status.code() == Some(KERNEL_FAULT) {
            return Ok(Boot::KernelFault);
        }
        Err(format!("the benchmarks failed on {}", self.kernel).into())
    }
}

fn show_end(log: &Path) -> Result<()> {
    let log = fs::read(log)?;
    let log = String::from_utf8_lossy(&log);
    let lines = Vec::from_iter(log.lines());
    eprintln!("{}", lines[lines.len().saturating_sub(SHOWN)..].join("\n"));
    Ok(())
}
