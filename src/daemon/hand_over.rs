//! The control thread's side of the `.admin` socket, as the running backend and as its successor.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use super::admin::{self, Answer, Remainder, Request, Setup, Step, VERSION};
use super::control::Control;
use super::{Error, LimitChanges, RateSetting};
use crate::flow::Bucket;
use crate::parcel::{self, Files};
use crate::vhost::{DeviceControl, Scope};

impl Control {
    /// Serves one request. Returns true if a successor has taken over.
    pub fn serve_admin(&mut self) -> Result<bool, Error> {
        let Some(socket) = self.accept(|sockets| &sockets.admin) else { return Ok(false) };
        let asked = admin::greet(&socket, admin::PATIENCE).and_then(|(pid, user)| {
            if !user.is_root() && user != self.user {
                return Err(io::Error::other("only its own user and root may ask"));
            }
            Ok((pid, parcel::receive(&socket)?))
        });
        let answer: Answer<()> = match asked {
            Ok((_, Request::Set(changes))) => {
                self.device.pause(Scope::Everybody)?;
                changes.apply(&mut self.device.limits);
                Ok(self.resume()?)
            }
            Ok((pid, Request::TakeOver { version: VERSION.. })) => match self.hand_over(&socket)? {
                Ok(()) => {
                    self.sockets.set_in_charge(false);
                    self.sockets.manager.tell(&format!("MAINPID={pid}"));
                    log::info!("process {pid} has taken over");
                    return Ok(true);
                }
                Err(error) => Err(format!("the take-over failed: {error}")),
            },
            Ok(_) => Err(format!("its state has version {VERSION}, which is too new")),
            Err(error) => Err(error.to_string()),
        };
        if let Err(cause) = &answer {
            self.device
                .warnings
                .warn(format_args!("carrying on after a request that failed: {cause}"));
        }
        // Whoever asked may have gone.
        let _ = socket.set_nonblocking(true).and_then(|()| parcel::send(&socket, &answer));
        Ok(false)
    }

    fn save(&self) -> io::Result<(Setup, Files)> {
        let mut files = Files::default();
        let [to_guest, from_guest] =
            self.device.limits.rates().map(|rate| rate.map(RateSetting::Limit));
        let setup = Setup {
            version: VERSION,
            uptime: self.uptime(),
            sockets: self.sockets.save(&mut files)?,
            device: self.device.save(&mut files)?,
            connection: self
                .connection
                .as_ref()
                .map(|connection| connection.save(&mut files))
                .transpose()?,
            limits: LimitChanges { to_guest, from_guest },
        };
        Ok((setup, files))
    }

    /// The inner error is the successor's, after which everything runs as before. The front end's
    /// messages wait meanwhile, so what was saved at first still holds at the end.
    fn hand_over(&mut self, socket: &UnixStream) -> Result<io::Result<()>, Error> {
        self.device.pause(Scope::Everybody)?;
        let saved = self.save();
        self.resume()?;
        let ready = saved
            .and_then(|(setup, files)| parcel::send_with(socket, &Answer::Ok(setup), &files))
            .and_then(|()| Step::Ready.expect(socket));
        if ready.is_err() {
            return Ok(ready);
        }

        let pairs = self.device.unload()?;
        let debt = |bucket: Option<&Bucket>| Some(bucket?.debt(Instant::now()));
        let debts = self.device.limits.buckets().map(|bucket| debt(bucket).unwrap_or_default());
        let remainder = Remainder { pairs, debts };
        let outcome = admin::greet(socket, admin::PATIENCE / 5)
            .and_then(|_| parcel::send(socket, &remainder))
            .and_then(|()| Step::Loaded.expect(socket))
            .and_then(|()| parcel::send(socket, &Step::Go));
        if outcome.is_err() {
            self.device.load(remainder.pairs)?;
            self.resume()?;
        }
        Ok(outcome)
    }

    /// The successor's second half. It returns with the workers running.
    pub fn take_over(&mut self, socket: &UnixStream, setup: Setup) -> Result<(), Error> {
        let Remainder { pairs, debts } = parcel::send(socket, &Step::Ready)
            .and_then(|()| parcel::receive(socket))
            .map_err(Error::Admin)?;
        self.device.load(pairs)?;
        let earlier = [setup.limits.to_guest, setup.limits.from_guest].into_iter().zip(debts);
        for (bucket, (setting, debt)) in self.device.limits.buckets().into_iter().zip(earlier) {
            // As with `set`, another rate starts afresh.
            if let Some(same) = bucket.filter(|new| setting == Some(RateSetting::Limit(new.rate))) {
                same.reserve(debt, Instant::now());
            }
        }
        // Later, a signal would end the only backend that is left.
        if self.is_told_to_stop() {
            return Err(Error::Interrupted);
        }
        parcel::send(socket, &Step::Loaded)
            .and_then(|()| Step::Go.expect(socket))
            .map_err(Error::Admin)?;
        self.sockets.set_in_charge(true);
        self.earlier_uptime = setup.uptime;
        self.device.take_charge(setup.device)?;
        self.resume()
    }
}
