//! A guest's console, which is watched all the time for the guest's end.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use rig::Alarm;

use crate::serial::Shell;

/// What the kernel says, `no-card` in `qemu/init`, and QEMU.
const FAILURES: [(&str, &str); 3] = [
    ("Kernel panic - not syncing", "the guest's kernel panicked"),
    ("no-card: ", "the guest has no network card"),
    ("KVM internal error", "KVM has stopped the guest"),
];

/// A terminal, since some VMMs take nothing else. What it has shown is printed if its owner panics.
pub struct Console {
    input: File,
    transcript: Arc<Mutex<String>>,
    /// Where its lines also go, if the guest's shell is on it.
    listener: Arc<Mutex<Option<UnixStream>>>,
}

impl Console {
    /// Also returns the VMM's end.
    pub fn open(alarm: Alarm) -> (Self, File) {
        let (ours, theirs) = raw_terminal();
        let console = Self {
            input: ours.try_clone().unwrap(),
            transcript: Arc::default(),
            listener: Arc::default(),
        };
        let (transcript, listener) = (console.transcript.clone(), console.listener.clone());
        let mut alarm = Some(alarm);
        std::thread::spawn(move || {
            for line in BufReader::new(ours).split(b'\n').map_while(Result::ok) {
                let line = format!("{}\n", String::from_utf8_lossy(&line).trim_end_matches('\r'));
                transcript.lock().unwrap().push_str(&line);
                if let Some((_, failure)) = FAILURES.iter().find(|(text, _)| line.contains(text))
                    && let Some(alarm) = alarm.take()
                {
                    let transcript = transcript.clone();
                    std::thread::spawn(move || report(failure, &transcript, &alarm));
                }
                if let Some(listener) = &mut *listener.lock().unwrap() {
                    // The shell may have been dropped.
                    let _ = listener.write_all(line.as_bytes());
                }
            }
            listener.lock().unwrap().take();
        });
        (console, theirs)
    }

    pub fn transcript(&self) -> String {
        self.transcript.lock().unwrap().clone()
    }

    /// The shell of a guest that has no other serial port.
    pub fn shell(&self) -> Shell {
        let (listener, output) = UnixStream::pair().unwrap();
        *self.listener.lock().unwrap() = Some(listener);
        Shell::new(self.input.try_clone().unwrap(), output)
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the guest's console ---\n{}", self.transcript.lock().unwrap());
        }
    }
}

/// A call trace follows a panic, with no sure last line. So this waits until the console is silent.
fn report(failure: &str, transcript: &Mutex<String>, alarm: &Alarm) {
    let len = || transcript.lock().unwrap().len();
    rig::holds_within(Duration::from_secs(10), || {
        let before = len();
        std::thread::sleep(Duration::from_millis(500));
        len() == before
    });
    alarm.raise(format!("{failure}; its console:\n{}", transcript.lock().unwrap()));
}

/// `openpty` would leave its descriptors to the children of other tests.
fn raw_terminal() -> (File, File) {
    let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
    let path = ptsname_r(&master).unwrap();
    let slave = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    let slave = slave.unwrap();
    let mut settings = tcgetattr(&slave).unwrap();
    cfmakeraw(&mut settings);
    tcsetattr(&slave, SetArg::TCSANOW, &settings).unwrap();
    (OwnedFd::from(master).into(), slave)
}
