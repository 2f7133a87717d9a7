//! The `run` command's options: those for the backend are passed on, and the rest describe the card.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{Args, CommandFactory, Parser};
use macaddr::MacAddr6;

use super::args::{CardArgs, Cli, RunArgs, usage};
use crate::qemu::{self, Caller, CommandLine, Identity, Nic, Vm};
use crate::vhost::TABLE_REGIONS;

/// The [`CardArgs`] among the `args` of `run`, as they were typed.
fn typed_options(args: &[OsString]) -> Result<Vec<OsString>, clap::Error> {
    let all = Cli::command().try_get_matches_from(args)?;
    let Some(given) = all.subcommand_matches("run") else { return Ok(Vec::new()) };
    let mut words = Vec::new();
    for option in CardArgs::augment_args(clap::Command::new("")).get_arguments() {
        let id = option.get_id().as_str();
        if let (Some(ValueSource::CommandLine), Some(name)) =
            (given.value_source(id), option.get_long())
        {
            for value in given.get_raw(id).into_iter().flatten() {
                words.push([format!("--{name}=").into(), value.to_owned()].join("".as_ref()));
            }
        }
    }
    Ok(words)
}

pub fn start(run: &RunArgs, args: &[OsString]) -> Result<ExitCode, Box<dyn Error>> {
    let mut backend = typed_options(args)?;
    // The card's file may have more options, and its name is not known before its address is.
    let trial = ["run", "--socket-path=s", "--tap=t"].map(OsString::from);
    let trial = [&trial[..], &backend].concat();
    let (serve, card) = Cli::try_parse_from(&trial)?.serve.with_card(&trial)?;
    let (pairs, regions) = (serve.options.queue_pairs, serve.options.memory_regions);
    let card = serve.into_config(card)?.card;
    if card.bridge.is_some() && !run.address.is_empty() {
        return Err(usage("--address contradicts BRIDGE in the card's file").into());
    }

    let command = CommandLine::parse(&run.command);
    let identity = Identity::of(&command);
    let mac = run.mac.or(card.first_mac.map(MacAddr6::from)).unwrap_or(identity.mac());
    let nic = Nic {
        name: run.tap.clone().unwrap_or(identity.card_name(mac)),
        mac,
        pairs: pairs.unwrap_or(Nic::usual_pairs(&command)),
        mtu: card.mtu,
    };
    let mut added = vec![
        format!("--socket-path={}", nic.name.socket().display()),
        format!("--tap={}", nic.name),
        "--transient".into(),
    ];
    if pairs.is_none() {
        added.push(format!("--queue-pairs={}", nic.pairs));
    }
    if let (TABLE_REGIONS, Some(needed)) = (regions, command.memory_regions()) {
        added.push(format!("--memory-regions={needed}"));
    }
    backend.extend(added.into_iter().map(Into::into));

    let caller = Caller::find();
    let version = caller.qemu_version(&command.program)?;
    let qemu = qemu::complete(command, &nic, version)?;
    if run.print {
        writeln!(
            io::stdout(),
            "{}",
            shell_words::join(qemu.iter().map(|word| word.to_string_lossy()))
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    log::info!("the card is {}, with the MAC address {}", nic.name, mac.to_string().to_lowercase());
    let vm = Vm {
        name: nic.name,
        backend,
        qemu,
        bridge: card.bridge,
        addresses: run.address.clone(),
        caller,
    };
    Ok(vm.run()?)
}
