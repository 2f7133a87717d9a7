//! Has QEMU share the guest's memory, without which no vhost-user backend can reach the rings.

use std::path::Path;

use super::command_line::CommandLine;
use crate::vm_card;

const ID: &str = "vut-memory";
/// QEMU's for most machines.
const DEFAULT_SIZE: &str = "128M";
const MODULES: [&str; 4] = ["pc-dimm", "virtio-mem", "virtio-mem-pci", "virtio-mem-ccw"];

impl CommandLine {
    /// The backends of its NUMA nodes, as far as they name one.
    fn node_backends(&self) -> Vec<Option<String>> {
        let nodes =
            self.each("numa", "type").into_iter().filter(|it| it.get("type") == Some("node"));
        nodes.map(|node| node.get("memdev").map(Into::into)).collect()
    }

    fn module_backends(&self) -> Vec<String> {
        let devices = self.each("device", "driver").into_iter();
        let modules = devices.filter(|it| MODULES.contains(&it.get("driver").unwrap_or_default()));
        modules.filter_map(|module| module.get("memdev").map(Into::into)).collect()
    }

    /// The `--memory-regions` that it needs, if any.
    pub fn memory_regions(&self) -> Option<u16> {
        vm_card::memory_regions(self.node_backends().len(), self.module_backends().len())
    }
}

/// Memory that the command describes itself is left as it is, and so must be shared already.
pub fn share(command: &mut CommandLine) -> Result<(), String> {
    if command.has("readconfig") {
        return Err(
            "cannot share the memory: -readconfig may describe it; give its options instead".into(),
        );
    }
    let nodes = command.node_backends();
    let mut main = Vec::from_iter(nodes.iter().flatten().cloned());
    if main.is_empty() && !nodes.is_empty() {
        return Err("cannot share the memory of -numa nodes without memdev; give each a memory-backend-memfd".into());
    }
    main.extend(command.machine().get("memory-backend").map(String::from));
    for id in main.iter().chain(&command.module_backends()) {
        check(command, id).map_err(|cause| format!("cannot share the memory '{id}': {cause}"))?;
    }
    if main.is_empty() {
        add_main_memory(command)?;
    }
    Ok(())
}

fn check(command: &CommandLine, id: &str) -> Result<(), String> {
    let objects = command.each("object", "qom-type");
    let object = objects
        .iter()
        .find(|object| object.get("id") == Some(id))
        .ok_or("no -object has that id")?;
    match (object.get("qom-type").unwrap_or_default(), object.switch("share")) {
        ("memory-backend-memfd" | "memory-backend-shm", None | Some(true))
        | ("memory-backend-file", Some(true)) => Ok(()),
        ("memory-backend-memfd" | "memory-backend-shm" | "memory-backend-file", _) => {
            Err("it lacks share=on".into())
        }
        (kind, _) => Err(format!("a {kind} has no file; make it a memory-backend-memfd")),
    }
}

fn add_main_memory(command: &mut CommandLine) -> Result<(), String> {
    let size = match command.merged(&["m"], "size").get("size") {
        // `-m` counts in MiB, and an object in bytes.
        Some(size) if size.ends_with(|last: char| last.is_ascii_digit()) => format!("{size}M"),
        Some(size) => size.into(),
        None => {
            command.push("m", DEFAULT_SIZE.into());
            DEFAULT_SIZE.into()
        }
    };
    let backend = match command.values(&["mem-path"]).last() {
        None => "memory-backend-memfd".into(),
        Some(path) if Path::new(path).is_dir() => {
            format!("memory-backend-file,mem-path={}", path.replace(',', ",,"))
        }
        Some(path) => {
            return Err(format!(
                "cannot share the memory: the guest would overwrite -mem-path {path}; name a directory"
            ));
        }
    };
    command.remove("mem-path");
    command.push("object", format!("{backend},id={ID},size={size},share=on"));
    command.push("machine", format!("memory-backend={ID}"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(options: &str) -> Result<String, String> {
        let mut command = CommandLine::of(&format!("qemu {options}"));
        share(&mut command).map(|()| command.text())
    }

    #[test]
    fn main_memory_gets_a_shared_backend_of_its_size() {
        for (options, words) in [
            ("-m 2G", "memfd,id=vut-memory,size=2G,share=on -machine memory-backend=vut-memory"),
            ("-m 512", "size=512M,"),
            ("-m 1G -m size=1.5g,slots=2,maxmem=4G", "size=1.5g,share"),
            ("-S", "-m 128M -object memory-backend-memfd,id=vut-memory,size=128M"),
            ("-mem-path /tmp -m 1G", "qemu -m 1G -object memory-backend-file,mem-path=/tmp,id="),
        ] {
            assert!(shared(options).unwrap().contains(words), "{:?}", shared(options));
        }
    }

    #[test]
    fn memory_that_is_shared_stays_as_it_is() {
        for options in [
            "-object memory-backend-memfd,id=m,size=1G -M pc,memory-backend=m",
            r#"-object {"qom-type":"memory-backend-file","id":"m","share":true} -numa node,memdev=m -numa node"#,
        ] {
            assert_eq!(shared(options), Ok(format!("qemu {options}")));
        }
    }

    #[test]
    fn other_memory_is_refused_with_the_reason() {
        for (options, words) in [
            ("-object memory-backend-ram,id=m -machine memory-backend=m", "has no file"),
            ("-object memory-backend-file,id=m -numa node,memdev=m", "lacks share=on"),
            (
                "-object memory-backend-memfd,id=m,share=off -device pc-dimm,memdev=m",
                "lacks share=on",
            ),
            ("-numa node,mem=1G", "without memdev"),
            ("-mem-path /etc/passwd", "would overwrite"),
            ("-readconfig vm.cfg", "-readconfig"),
        ] {
            assert!(shared(options).unwrap_err().contains(words), "{options}");
        }
    }
}
