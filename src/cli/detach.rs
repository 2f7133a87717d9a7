//! `--detach`: starts the backend as a child, and ends once that has taken over.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

pub fn run(args: &[OsString]) -> io::Result<ExitCode> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(args.iter().skip(1).filter(|arg| *arg != "--detach"))
        .stdout(Stdio::piped())
        // Or else the terminal's signals for this command would reach it.
        .process_group(0)
        .spawn()?;
    // It prints its process id when it serves.
    if let Some(line) = child.stdout.take().and_then(|output| BufReader::new(output).lines().next())
    {
        return writeln!(io::stdout(), "{}", line?).map(|()| ExitCode::SUCCESS);
    }
    let code = child.wait()?.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.filter(|code| *code != 0).map_or(ExitCode::FAILURE, Into::into))
}
