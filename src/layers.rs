//! Checks the rows of modules that `lib.rs` draws.

use std::fs;
use std::path::{Path, PathBuf};

/// The files of a module, without those that only tests or fuzzers build.
fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests" || name == "fuzz") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The modules that the code of `file` names after `crate::`.
fn used_by(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    let paths = paths.flat_map(|path| {
        path.strip_prefix('{').map_or(vec![path], |list| list.split(", ").collect())
    });
    paths
        .map(|path| path.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect())
        .collect()
}

#[test]
fn a_module_uses_only_those_in_the_rows_below_its_own() {
    let lib = include_str!("lib.rs");
    let rows = lib.split("//! ```").nth(1).unwrap().lines().skip(1);
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace().skip(1))));
    let declared = lib.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    for module in declared.filter(|module| !matches!(*module, "layers" | "testing")) {
        let row = rows.iter().position(|row| row.contains(&module)).expect(module);
        let allowed = [&rows[row + 1..].concat()[..], &[module, "testing"]].concat();
        for file in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module)) {
            let wrong = used_by(&file).into_iter().find(|used| !allowed.contains(&&**used));
            assert_eq!(wrong, None, "{}", file.display());
        }
    }
}
