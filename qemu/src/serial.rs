//! The two conversations with a VM: QEMU's monitor, and the guest's shell.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rig::TIMEOUT;
use serde_json::{Value, json};

use crate::Accelerator;

struct Lines {
    input: File,
    output: BufReader<UnixStream>,
}

impl Lines {
    fn new(input: File, output: UnixStream) -> Self {
        let patience = if Accelerator::is_emulated_twice() { 10 * TIMEOUT } else { 2 * TIMEOUT };
        output.set_read_timeout(Some(patience)).unwrap();
        Self { input, output: BufReader::new(output) }
    }

    fn over(socket: UnixStream) -> Self {
        Self::new(OwnedFd::from(socket.try_clone().unwrap()).into(), socket)
    }

    fn write(&mut self, line: &str) {
        self.input.write_all(format!("{line}\n").as_bytes()).expect("a running VM");
    }

    #[track_caller]
    fn read(&mut self) -> String {
        let mut line = Vec::new();
        let len = self.output.read_until(b'\n', &mut line).expect("an answer from the VM");
        assert!(len > 0, "the VM has ended");
        String::from_utf8_lossy(&line).into_owned()
    }
}

pub struct Monitor(Lines);

impl Monitor {
    pub fn over(socket: UnixStream) -> Self {
        Self(Lines::over(socket))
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
    pub fn new(input: File, output: UnixStream) -> Self {
        Self(Lines::new(input, output))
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
