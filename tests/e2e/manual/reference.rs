//! The manual has each option and each counter, and its links lead somewhere.

use std::fs;

use rig::{Backend, Guest, Host};
use serde_json::Value;

use super::page::Page;
use crate::support::common::run;
use crate::support::tools::Tool;

once!(
    every_link_has_its_file_and_its_anchor,
    every_counter_is_in_the_glossary,
    every_option_is_in_the_man_page_the_completions_and_the_manual[Tool::Man],
);

fn every_link_has_its_file_and_its_anchor(_: &Host) {
    let (mut count, mut dead) = (0, Vec::new());
    for path in Page::all() {
        for link in Page::read(&path).links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || Page::read(&target).anchors.iter().any(|other| other == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                dead.push(format!("{}: {link}", path.display()));
            }
            count += 1;
        }
    }
    assert!(count > 100 && dead.is_empty(), "of {count} links, these are dead: {dead:#?}");
}

/// The names of the fields that hold a value, and not a group of fields.
fn fields(value: &Value) -> Vec<String> {
    match value {
        Value::Object(object) => Vec::from_iter(object.iter().flat_map(|(name, value)| {
            Some(fields(value)).filter(|inner| !inner.is_empty()).unwrap_or(vec![name.clone()])
        })),
        Value::Array(items) => items.iter().flat_map(fields).collect(),
        _ => Vec::new(),
    }
}

fn every_counter_is_in_the_glossary(host: &Host) {
    let backend = Backend::start(host, "");
    let _guest = Guest::connect(&backend);
    let stats = |format: &str| {
        run(
            &mut Backend::command(),
            &format!("stats {format} --socket-path {}", backend.socket.display()),
        )
        .1
    };
    let mut names = fields(&serde_json::from_str(&stats("--json")).unwrap());
    let metric =
        |line: &str| Some(line.strip_prefix("# TYPE vhost_user_tap_")?.split(' ').next()?.into());
    names.extend(stats("--prometheus").lines().filter_map(metric));
    assert!(names.len() > 100);
    names.retain(|name| !include_str!("../../../docs/glossary.md").contains(&format!("`{name}`")));
    assert_eq!(names, [""; 0]);
}

fn every_option_is_in_the_man_page_the_completions_and_the_manual(host: &Host) {
    let output = |args: &str| run(&mut Backend::command(), args).1;
    let help = [
        "--help",
        "stats --help",
        "set --help",
        "check --help",
        "run --help",
        "libvirt convert --help",
    ]
    .map(output)
    .concat();
    let options: Vec<_> =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
    assert!(options.len() > 25 && help.contains("Examples:"));

    fs::write(host.path("page.1"), output("generate man")).unwrap();
    fs::write(host.path("completions"), output("generate bash")).unwrap();
    let page = host.sh("LC_ALL=C MANWIDTH=200 man --warnings --local-file page.1 2> warnings; ! grep . warnings; bash -n completions");
    let manual = include_str!("../../../docs/usage.md").to_owned();
    for text in
        [page, manual, output("generate bash"), output("generate zsh"), output("generate fish")]
    {
        assert_eq!(options.iter().find(|option| !text.contains(**option)), None);
    }
}
