//! Checks which modules use which: the rows that `lib.rs` draws, and the files within a module.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The files of a module, without those that only tests or fuzzers build.
fn files(path: &Path) -> Vec<PathBuf> {
    if path.file_stem().is_some_and(|name| name == "tests" || name == "fuzz") {
        return Vec::new();
    }
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The names that the code of `file` has after `prefix`.
fn used_by(file: &Path, prefix: &str) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("mod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split(prefix).skip(1));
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
        for file in files(&source().join(module)) {
            let used = used_by(&file, "crate::");
            let wrong = used.into_iter().find(|used| !allowed.contains(&&**used));
            assert_eq!(wrong, None, "{}", file.display());
        }
    }
}

/// A file names its siblings after `super::`. Anything else there would be its parent's own.
#[test]
fn no_two_files_use_each_other() {
    let mut uses: BTreeMap<PathBuf, BTreeSet<PathBuf>> = BTreeMap::new();
    for file in files(&source()).into_iter().filter(|file| !file.ends_with("layers.rs")) {
        let is_parent = file.ends_with("mod.rs");
        let module =
            if is_parent { file.parent().unwrap().into() } else { file.with_extension("") };
        for name in used_by(&file, "super::") {
            let sibling = module.with_file_name(&name);
            let exists = sibling.is_dir() || sibling.with_extension("rs").is_file();
            assert!(exists, "{} uses its parent's {name}", file.display());
            uses.entry(module.clone()).or_default().insert(sibling);
        }
    }
    assert!(uses.len() > 50);
    // Without a cycle, some module always uses none of those that are left.
    while !uses.is_empty() {
        let is_leaf = |used: &BTreeSet<PathBuf>| used.iter().all(|other| !uses.contains_key(other));
        let leaf = uses.iter().find(|(_, used)| is_leaf(used)).map(|(module, _)| module.clone());
        uses.remove(&leaf.unwrap_or_else(|| panic!("a cycle is among {:#?}", uses.keys())));
    }
}
