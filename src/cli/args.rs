//! The arguments, from which `--help`, the man page and the completions are all made.

use std::ffi::OsString;
use std::num::NonZeroU8;
use std::os::fd::RawFd;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{ArgGroup, Args, CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use ipnet::IpNet;
use macaddr::MacAddr6;
use nix::unistd::Gid;

use super::offloads::{self, OffloadList};
use super::rates::{self, RateArgs, Sndbuf};
use super::values::{self, CpuList, Timeout};
use crate::card::{Card, FileError};
use crate::daemon::{Config, Endpoint};
use crate::rx_policy::LimitMode;
use crate::tap::{Queueing, Source};
use crate::tap_io::Engine;
use crate::vhost::{MAX_PAIRS, MAX_REGIONS, TABLE_REGIONS};
use crate::vm_card::CardName;
use crate::worker::BusyPoll;

pub const EXAMPLES: &str = "\
Examples:
  Start a VM with a card on a bridge:
    vhost-user-tap run --bridge virbr0 -- qemu-system-x86_64 -enable-kvm -m 2G disk.qcow2

  Move a libvirt domain to the backend:
    virsh dumpxml --inactive web | vhost-user-tap libvirt convert > web.xml && virsh define web.xml

  Serve any front end on a new TAP:
    vhost-user-tap --socket-path /run/vm0.sock --tap tap0

  See all cards, and where the frames of one wait or are lost:
    vhost-user-tap stats
    vhost-user-tap stats tap0 --watch

  Ask whether backpressure works:
    vhost-user-tap check tap0

Environment:
  RUST_LOG  error, warn, info (the default) or debug

Exit status:
  0 on success and on SIGTERM, 1 on failure, 2 for a bad command line or card's file";

/// A vhost-user-net backend that moves frames between a Linux TAP and a VM
///
/// It reads the TAP only as fast as the guest takes frames, so that congestion in the guest reaches
/// the host's qdisc and is not turned into drops. It stays in the foreground, logs to stderr, and
/// serves one front end after another.
#[derive(Debug, Parser)]
#[command(version, after_help = EXAMPLES, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeArgs,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a QEMU command with shared memory and a card, and end with its exit status
    Run(Box<RunArgs>),
    /// Give libvirt's domains their cards
    #[command(subcommand)]
    Libvirt(LibvirtCommand),
    /// Show the counters of running backends, with those of their TAPs and qdiscs
    Stats(StatsArgs),
    /// Change the limits on the rates of a running backend
    Set(SetArgs),
    /// Say whether backpressure works on this host and device; changes nothing
    Check(CheckArgs),
    /// Print the man page or a shell's completions
    Generate {
        /// What to print
        #[arg(ignore_case = true)]
        artefact: Artefact,
    },
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Give the host this address on the TAP, such as 192.0.2.1/24, in place of a bridge; may be repeated
    #[arg(long, value_name = "ADDRESS/LENGTH", conflicts_with = "bridge", value_parser = values::host_address)]
    pub address: Vec<IpNet>,
    /// The card's address [default: the card's file's, or one that follows from the VM's UUID, name or disk]
    #[arg(long, value_name = "ADDRESS", value_parser = values::mac)]
    pub mac: Option<MacAddr6>,
    /// The name of the card and its TAP [default: one that follows from the VM]
    #[arg(long, value_name = "NAME")]
    pub tap: Option<CardName>,
    /// Show QEMU's command, and start nothing
    #[arg(long)]
    pub print: bool,
    #[command(flatten)]
    pub options: CardArgs,
    /// QEMU with its options, but without a card
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Debug, Subcommand)]
pub enum LibvirtCommand {
    /// Read a domain's XML, and print it with its virtio interfaces on bridges as vhost-user ones
    Convert {
        /// Go back
        #[arg(long)]
        revert: bool,
    },
    /// Start and remove a domain's cards; libvirt runs this, with the domain's XML as input
    Hook {
        /// The domain's name, the operation, and what libvirt adds
        #[arg(required = true, num_args = 2.., allow_hyphen_values = true, value_name = "ARGUMENT")]
        arguments: Vec<OsString>,
    },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Artefact {
    Man,
    Bash,
    Zsh,
    Fish,
}

#[derive(Debug, Args)]
pub struct StatsArgs {
    /// Cards by their names, or by their VMs' [default: a line for each card of the host]
    #[arg(value_name = "CARD")]
    pub cards: Vec<String>,
    /// A backend's vhost-user socket, or a directory of them; may be repeated
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub socket_path: Vec<PathBuf>,
    /// A backend's --stats-socket, if it was given one; may be repeated
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub stats_socket: Vec<PathBuf>,
    /// Print JSON; with --watch or several backends, one object a line
    #[arg(long)]
    pub json: bool,
    /// Print Prometheus metrics
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    pub prometheus: bool,
    /// Print every second, until interrupted; the table then has rates
    #[arg(long)]
    pub watch: bool,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true).args(["rate_to_guest", "rate_from_guest"])))]
#[command(group(ArgGroup::new("backend").required(true)))]
pub struct SetArgs {
    /// The card's name, or its VM's
    #[arg(value_name = "CARD", group = "backend")]
    pub card: Option<String>,
    /// The backend's vhost-user socket
    #[arg(long, value_name = "PATH", group = "backend")]
    pub socket_path: Option<PathBuf>,
    #[command(flatten)]
    pub rates: RateArgs,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("device").required(true)))]
pub struct CheckArgs {
    /// The card's name, or its VM's
    #[arg(value_name = "CARD", group = "device")]
    pub card: Option<String>,
    /// The device, which need not exist yet
    #[arg(long, value_name = "NAME", group = "device", value_parser = values::device_name)]
    pub tap: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Be a health check: also fail on all that breaks the card, or makes it lose frames
    #[arg(long)]
    pub strict: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Switch {
    Auto,
    On,
    Off,
}

impl Switch {
    fn choice(self) -> Option<bool> {
        match self {
            Self::Auto => None,
            Self::On => Some(true),
            Self::Off => Some(false),
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Aqm {
    Auto,
    #[value(alias = "fq_codel")]
    FqCodel,
    Off,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Io {
    Auto,
    Uring,
    Plain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Toggle {
    On,
    Off,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("device").required(true)))]
pub struct ServeArgs {
    /// Listen on this socket for the front end
    #[arg(long, value_name = "PATH")]
    socket_path: Option<PathBuf>,
    /// Connect to --socket-path instead, and retry until the front end listens
    #[arg(long, requires = "socket_path")]
    client: bool,
    /// Use this inherited socket, listening or connected
    #[arg(long, value_name = "N", conflicts_with_all = ["socket_path", "client"], value_parser = value_parser!(RawFd).range(0..))]
    fd: Option<RawFd>,
    /// Let this group connect to the sockets, besides this user
    #[arg(long, value_name = "GROUP", value_parser = values::group)]
    socket_group: Option<Gid>,
    /// Serve statistics here [default: the socket's path with .stats added]
    #[arg(long, value_name = "PATH")]
    stats_socket: Option<PathBuf>,
    /// Replace the backend that runs on --socket-path, unnoticed by its front end
    #[arg(long, requires = "socket_path", conflicts_with = "tap_fd")]
    take_over: bool,
    /// With --take-over, go on in the background once that has succeeded
    #[arg(long, requires = "take_over")]
    pub detach: bool,

    /// Attach to this TAP, or create it, and bring it up
    #[arg(long, value_name = "NAME", group = "device", value_parser = values::device_name)]
    tap: Option<String>,
    /// Use these inherited queues of a TAP or macvtap, one for each pair
    #[arg(long, value_name = "N", group = "device", num_args = 1.., value_delimiter = ',', value_parser = value_parser!(RawFd).range(0..))]
    tap_fd: Vec<RawFd>,
    /// Take a --card that does not exist as an empty file; the systemd unit does
    #[arg(long, requires = "card")]
    pub card_optional: bool,
    /// Remove the TAP at the end, whatever the card's file says
    #[arg(long, conflicts_with = "take_over")]
    transient: bool,
    /// The guest's address, for front ends that ask the backend for it; not for QEMU [default: none]
    #[arg(long, value_name = "ADDRESS", value_parser = values::mac)]
    mac: Option<MacAddr6>,
    #[command(flatten)]
    pub options: CardArgs,
    /// Print the backend's capabilities as JSON, for management tools, and exit
    #[arg(long = "print-capabilities")]
    _print_capabilities: bool,
}

/// The options that `run` takes too.
#[derive(Debug, Args)]
pub struct CardArgs {
    /// Read the card's file: its bridge, MTU and VLAN, a tenant's addresses, and more options
    #[arg(long, value_name = "PATH")]
    pub card: Option<PathBuf>,
    /// Put the TAP on this bridge
    #[arg(long, value_name = "NAME", value_parser = values::device_name)]
    bridge: Option<String>,
    /// Queue pairs, up to 128, each with a thread [default: 1; one for each --tap-fd; with run, one for each vCPU up to 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_PAIRS)))]
    pub queue_pairs: Option<u16>,
    /// The memory regions that QEMU may have, up to 512; with over 8, QEMU crashes after a DIMM is
    /// unplugged while the card is stopped
    #[arg(long, value_name = "N", default_value_t = TABLE_REGIONS, value_parser = value_parser!(u16).range(i64::from(TABLE_REGIONS)..=i64::from(MAX_REGIONS)))]
    pub memory_regions: u16,
    /// Offer only these: csum, tso, tso4, tso6, ecn, ufo, uso, each also as guest_* or host_*; or
    /// none
    #[arg(long, value_name = "LIST", default_value = "all", value_parser = offloads::parse)]
    offloads: OffloadList,

    /// Set IFF_BACKPRESSURE: auto where the kernel has it; on fails where it has not
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "auto")]
    backpressure: Switch,
    /// Frames in the TAP's ring [default: 64 on a TAP created with backpressure, else unchanged]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=32_767))]
    txqueuelen: Option<u32>,
    /// The qdisc of each TAP queue [default: fq_codel or pfifo if the ring is shortened]
    #[arg(long, value_name = "KIND", value_parser = values::qdisc_kind)]
    qdisc: Option<String>,
    /// Frames in flight towards the guest: auto, off or a number
    #[arg(long, value_name = "LIMIT", default_value = "auto", value_parser = values::limit)]
    rx_limit: LimitMode,
    /// The built-in fair queue: auto where backpressure cannot be had or the qdisc is too short, for
    /// a tenant, and behind --rate-to-guest
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "auto")]
    aqm: Aqm,
    /// Stop holding frames for a guest that is stuck or too slow for this long, or off
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::timeout)]
    stall_timeout: Timeout,
    #[command(flatten)]
    rates: RateArgs,
    /// Hold the guest back while a pair's frames take this much memory in the host, such as 256kb
    #[arg(long, value_name = "SIZE", default_value = "off", value_parser = rates::sndbuf)]
    sndbuf: Sndbuf,

    /// How the TAP is read and written: auto is whichever is quicker on this host
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "auto")]
    io: Io,
    /// The most frames in a batch, up to 64
    #[arg(long, value_name = "N", default_value = "64", value_parser = values::batch)]
    batch: NonZeroU8,
    /// Merge and split runs of TCP and UDP frames: auto merges only a backlog, and on all that it can
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "auto")]
    coalesce: Switch,
    /// Spin after each frame before sleeping: auto while requests and replies follow closely, a time up to 1s, or off
    #[arg(long, value_name = "DURATION", default_value = "auto", value_parser = values::busy_poll)]
    busy_poll: BusyPoll,
    /// Pin the workers to these CPUs in turn, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = values::cpus)]
    cpus: Option<CpuList>,

    /// Drop capabilities and filter system calls after set-up; off is for debugging
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "on")]
    sandbox: Toggle,
}

pub fn usage(message: impl std::fmt::Display) -> clap::Error {
    Cli::command().error(ErrorKind::ValueValidation, message)
}

impl ServeArgs {
    /// Reads the card's file, if there is one, and adds its options to those that `args` have given.
    pub fn with_card(self, args: &[OsString]) -> Result<(Self, Card), FileError> {
        let Some(path) = self.options.card.clone() else { return Ok((self, Card::default())) };
        let card = Card::read(&path, self.card_optional)?;
        let all = args.iter().cloned().chain(card.options.iter().map(Into::into));
        let cli = Cli::try_parse_from(all).map_err(|error| FileError {
            path,
            line: Some(card.options_line),
            cause: format!("OPTIONS: {}", one_line(&error)),
        })?;
        Ok((cli.serve, card))
    }

    pub fn into_config(self, mut card: Card) -> Result<Config, clap::Error> {
        let (endpoint, tap) = (self.endpoint()?, self.source(&card)?);
        let options = self.options;
        if card.bridge.is_some() && options.bridge.is_some() && card.bridge != options.bridge {
            return Err(usage("--bridge contradicts BRIDGE in the card's file"));
        }
        card.bridge = card.bridge.or(options.bridge);
        Ok(Config {
            endpoint,
            tap,
            transient: self.transient,
            card,
            has_card: options.card.is_some(),
            stats_socket: self.stats_socket,
            socket_group: self.socket_group,
            queueing: Queueing { txqueuelen: options.txqueuelen, qdisc: options.qdisc },
            backpressure: options.backpressure.choice(),
            fair_queue: match options.aqm {
                Aqm::Auto => None,
                Aqm::FqCodel => Some(true),
                Aqm::Off => Some(false),
            },
            engine: match options.io {
                Io::Auto => None,
                Io::Uring => Some(Engine::Uring),
                Io::Plain => Some(Engine::Plain),
            },
            limit: options.rx_limit,
            stall_timeout: options.stall_timeout.0,
            batch: options.batch,
            busy_poll: options.busy_poll,
            cpus: options.cpus.map(|list| list.0).unwrap_or_default(),
            coalesce: options.coalesce.choice(),
            offloads: options.offloads.0,
            mac: self.mac.map(MacAddr6::into_array),
            memory_regions: options.memory_regions,
            take_over: self.take_over,
            rates: options.rates.changes(),
            sndbuf: options.sndbuf.0,
            sandbox: options.sandbox == Toggle::On,
        })
    }

    fn endpoint(&self) -> Result<Endpoint, clap::Error> {
        match (self.socket_path.clone(), self.fd) {
            (Some(path), _) if self.client => Ok(Endpoint::Connect(path)),
            (Some(path), _) => Ok(Endpoint::Listen(path)),
            (None, Some(fd)) => Ok(Endpoint::Inherited(fd)),
            (None, None) => activated_socket()
                .map(Endpoint::Inherited)
                .ok_or_else(|| usage("no socket: pass --socket-path or --fd")),
        }
    }

    fn source(&self, card: &Card) -> Result<Source, clap::Error> {
        if let Some(name) = self.tap.clone() {
            let (queues, persistent) = (self.options.queue_pairs.unwrap_or(1), card.owns_tap());
            return Ok(Source::Named { name, queues, persistent });
        }
        let (given, wanted) = (self.tap_fd.len(), self.options.queue_pairs.map(usize::from));
        if given > MAX_PAIRS.into() || wanted.is_some_and(|pairs| pairs != given) {
            return Err(usage(format!(
                "--tap-fd was given {given} descriptor(s); pass one for each queue pair, up to {MAX_PAIRS}"
            )));
        }
        Ok(Source::Inherited(self.tap_fd.clone()))
    }
}

/// The socket that a service manager passed by the `LISTEN_FDS` protocol.
fn activated_socket() -> Option<RawFd> {
    const FIRST: RawFd = 3;
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    (number("LISTEN_PID")? == std::process::id() && number("LISTEN_FDS")? == 1).then_some(FIRST)
}

/// Clap's message and its tips, without the usage.
pub fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let relevant =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    relevant
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}
