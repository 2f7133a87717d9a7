//! `--detach`: starts the backend as a daemon, and ends once that has taken over.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, ExitCode, Stdio};

use crate::sys;

pub fn run(args: &[OsString]) -> io::Result<ExitCode> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(args.iter().skip(1).filter(|arg| *arg != "--detach")).stdout(Stdio::piped());
    // systemd waits for a main process to stop only if that was its own child when it was named.
    // Any other it kills at once.
    let output = sys::spawn_daemon(command)?;
    // It prints its process id when it serves, and has said why if it does not.
    match output.and_then(|output| BufReader::new(output).lines().next()) {
        Some(line) => writeln!(io::stdout(), "{}", line?).map(|()| ExitCode::SUCCESS),
        None => Ok(ExitCode::FAILURE),
    }
}
