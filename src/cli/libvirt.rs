//! The `libvirt` commands' input and output.

use std::error::Error;
use std::io::{self, Read, Write};

use super::args::LibvirtCommand;
use crate::libvirt::{self, Network};

/// libvirt itself takes no longer XML.
const MAX_BYTES: u64 = 10 << 20;

pub fn execute(command: &LibvirtCommand) -> Result<(), Box<dyn Error>> {
    let mut bytes = Vec::new();
    if io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err("the input has over 10 MiB".into());
    }
    let (input, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let output = match command {
        LibvirtCommand::Hook { arguments } => {
            return Ok(libvirt::hook(&arguments[1].to_string_lossy(), &input)?);
        }
        LibvirtCommand::Convert { .. } if is_malformed => {
            return Err("the input is not UTF-8".into());
        }
        LibvirtCommand::Convert { revert: true } => libvirt::revert(&input)?,
        LibvirtCommand::Convert { revert: false } => libvirt::convert(&input, &Network::defined)?,
    };
    Ok(io::stdout().write_all(output.as_bytes())?)
}
