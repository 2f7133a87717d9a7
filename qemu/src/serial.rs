//! The two conversations with a VM: QEMU's monitor, and the guest's shell.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rig::{PATIENCE, Process, wait_for};
use serde_json::{Value, json};

struct Lines(BufReader<UnixStream>);

impl Lines {
    fn connect(path: &Path, qemu: &mut Process) -> Self {
        let socket = wait_for("QEMU listens", || {
            assert!(qemu.ended().is_none(), "QEMU has ended");
            UnixStream::connect(path).ok()
        });
        Self::over(socket)
    }

    fn over(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(rig::lab::stretched(2 * PATIENCE))).unwrap();
        Self(BufReader::new(socket))
    }

    fn write(&mut self, line: &str) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    fn read(&mut self) -> String {
        let mut line = Vec::new();
        assert!(
            self.0.read_until(b'\n', &mut line).expect("an answer from the VM") > 0,
            "the VM has ended"
        );
        String::from_utf8_lossy(&line).into_owned()
    }
}

pub struct Monitor(Lines);

impl Monitor {
    pub fn connect(path: &Path, qemu: &mut Process) -> Self {
        Self(Lines::connect(path, qemu))
    }

    #[track_caller]
    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        self.0.write(&json!({ "execute": command, "arguments": arguments }).to_string());
        loop {
            let mut reply: Value = serde_json::from_str(&self.0.read()).unwrap();
            assert!(reply.get("error").is_none(), "{command}: {reply}");
            if let Some(value) = reply.get_mut("return") {
                return value.take();
            }
        }
    }
}

pub struct Shell(Lines);

impl Shell {
    pub fn connect(path: &Path, qemu: &mut Process) -> Self {
        Self(Lines::connect(path, qemu))
    }

    pub fn over(socket: UnixStream) -> Self {
        Self(Lines::over(socket))
    }

    pub fn start(&mut self, command: &str) {
        self.0.write(command);
    }

    /// Waits for the next prompt, and returns the output before it.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        let mut output = String::new();
        loop {
            let line = self.0.read();
            if let Some(status) = line.trim_start_matches('\0').strip_prefix("@@ ") {
                assert_eq!(status.trim(), "0", "the guest's command failed: {output}");
                return output.trim().into();
            }
            output += &line;
        }
    }
}
