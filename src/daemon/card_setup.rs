//! Applies the card's file, at a start and in a take-over. Without `--card` that is an empty one.
//!
//! Invariant: no frame moves between the change to the TAP's port and the change of its filter.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::config::Config;
use super::error::Error;
use crate::admin::record_path;
use crate::card::{self, Contents, Port, Record, Tenant, found_without_record};
use crate::netlink::Link;
use crate::take_over::{SavedCard, SavedLease};
use crate::tap::Tap;

/// A card that has been checked against the host, and has changed nothing yet.
pub struct PlannedCard {
    port: Port,
    state: CardState,
    /// Those in the record.
    leases: Vec<SavedLease>,
}

/// What a running backend has of its card.
pub struct CardState {
    pub applied: SavedCard,
    pub tenant: Option<Arc<Tenant>>,
    /// A tenant has it instead.
    record: Option<Record>,
}

impl PlannedCard {
    /// `socket` is the path by which users know the backend. What a `predecessor` says of its card
    /// holds over the record.
    pub fn new(
        config: &Config,
        bridge: Option<Link>,
        tap: &Tap,
        socket: Option<&Path>,
        predecessor: Option<SavedCard>,
    ) -> Result<Self, Error> {
        let card = &config.card;
        let (mut record, mut contents) = (None, Contents::default());
        for socket in socket.into_iter().chain(config.stats_socket.as_deref()) {
            if let Some(opened) = Record::open(&record_path(socket), card.owns_tap())? {
                (record, contents) = (Some(opened.0), opened.1);
                if config.transient {
                    std::fs::remove_file(record_path(socket))?;
                }
                break;
            }
        }
        let (is_new, tap) = (tap.was_created(), tap.link());
        let recorded = (contents.card.tap == tap.index && !is_new).then_some(contents.card);
        let mut earlier = predecessor.or(recorded).unwrap_or_else(|| found_without_record(tap));
        // Only a card's file can take back what one has said.
        if !config.has_card {
            earlier = SavedCard { filtered: earlier.filtered, ..SavedCard::default() };
        }
        let port = Port::plan(card, bridge, tap.clone(), earlier)?;
        let (applied, mut tenant) = (port.applied, None);
        if let Some(guard) = card.guard.clone() {
            if (guard.uses_dhcp() || card.bridge.is_some()) && record.is_none() {
                return Err(card::Error::NoRecord.into());
            }
            tenant = Some(Tenant::new(guard, record.take().map(|record| (record, applied))).into());
        }
        Ok(Self { port, state: CardState { applied, tenant, record }, leases: contents.leases })
    }

    /// Changes the port at once.
    pub fn apply(self) -> Result<CardState, Error> {
        self.state.write_record(&self.leases);
        self.port.apply()?;
        Ok(self.state)
    }

    /// Leaves that to a thread which keeps the present capabilities. A successor has given up its
    /// own by the time that it may change anything.
    pub fn defer(self) -> std::io::Result<(CardState, DeferredPort)> {
        let ((go, may_go), (started, start)) = (mpsc::channel(), mpsc::channel::<()>());
        let thread = thread::Builder::new().name("vut-port".into()).spawn(move || {
            drop(started);
            may_go.recv().map_or(Ok(()), |()| self.port.apply())
        })?;
        // It must be past its own set-up before the sandbox closes.
        let _ = start.recv();
        Ok((self.state, DeferredPort { go, thread }))
    }
}

impl CardState {
    /// Gives the tenant these `leases` too.
    pub fn write_record(&self, leases: &[SavedLease]) {
        if let Some(tenant) = &self.tenant {
            tenant.restore_leases(leases);
        } else if let Some(record) = &self.record
            && let Err(error) = record.write(&Contents { card: self.applied, leases: Vec::new() })
        {
            log::warn!("cannot write the card's state: {error}");
        }
    }
}

/// If it is dropped, nothing changes.
pub struct DeferredPort {
    go: Sender<()>,
    thread: JoinHandle<Result<(), card::Error>>,
}

impl DeferredPort {
    /// Returns once the thread, and with it the last capability, has gone.
    pub fn apply(self) {
        let _ = self.go.send(());
        if let Ok(Err(error)) = self.thread.join() {
            log::error!("{error}; the TAP is on no bridge until the next reload");
        }
    }
}
