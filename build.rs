//! Lays the program out so that perf finds its static probes.

fn main() {
    // perf takes a probe's address for its offset in the file. With lld the two differ unless the
    // code starts on a page of its own.
    println!("cargo::rustc-link-arg-bins=-Wl,-z,separate-code");
    println!("cargo::rerun-if-changed=build.rs");
}
