//! The `run` command: gives a QEMU command line shared memory and a card, and runs both.
//!
//! `command_line` reads QEMU's options, `memory` and `card` say what to add, and `supervisor` runs
//! the two programs.
//!
//! Invariant: however `run` ends, the kernel ends QEMU and the backend, and the TAP goes with that.

mod card;
mod command_line;
mod memory;
mod supervisor;

pub use card::{Identity, Nic, Version};
pub use command_line::CommandLine;
pub use supervisor::{Caller, Vm};

/// Returns the whole command, with shared memory and the card.
pub fn complete(
    mut command: CommandLine,
    nic: &Nic,
    version: Version,
) -> Result<Vec<std::ffi::OsString>, String> {
    if command.has("daemonize") {
        return Err(
            "-daemonize would leave QEMU without its card; put `run` itself in the background"
                .into(),
        );
    }
    memory::share(&mut command)?;
    nic.add_to(&mut command, version);
    Ok(command.into_words())
}
