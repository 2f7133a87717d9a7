//! The kernel's test output format: `Documentation/dev-tools/ktap.rst`.

use std::fmt::Display;

pub enum Outcome {
    Pass,
    /// It passed, with a remark.
    Noted(String),
    /// It failed in a way that is known, and that does not change the verdict.
    KnownFault(String),
    Skip(String),
    Fail(String),
}

/// Results on one level.
pub struct Suite {
    indent: &'static str,
    reported: usize,
    failed: usize,
    skipped: usize,
}

impl Suite {
    pub fn top(remark: &str, planned: usize) -> Self {
        Self::start("", remark, planned)
    }

    pub fn nested(name: impl Display, planned: usize) -> Self {
        Self::start("  ", &format!("Subtest: {name}"), planned)
    }

    fn start(indent: &'static str, remark: &str, planned: usize) -> Self {
        println!("{indent}KTAP version 1\n{indent}# {remark}\n{indent}1..{planned}");
        Self { indent, reported: 0, failed: 0, skipped: 0 }
    }

    pub fn report(&mut self, name: &str, outcome: Outcome) {
        self.reported += 1;
        let Self { indent, reported, .. } = self;
        match outcome {
            Outcome::Pass => println!("{indent}ok {reported} {name}"),
            Outcome::Noted(remark) => println!("{indent}ok {reported} {name} # {remark}"),
            Outcome::KnownFault(fault) => println!("{indent}ok {reported} {name} # XFAIL {fault}"),
            Outcome::Skip(reason) => {
                self.skipped += 1;
                println!("{indent}ok {reported} {name} # SKIP {reason}");
            }
            Outcome::Fail(cause) => {
                self.failed += 1;
                cause.lines().for_each(|line| println!("{indent}# {line}"));
                println!("{indent}not ok {reported} {name}");
            }
        }
    }

    /// The worst of the results.
    pub fn outcome(self) -> Outcome {
        match (self.failed, self.skipped) {
            (0, 0) => Outcome::Pass,
            (0, skipped) => Outcome::Skip(format!("{skipped} did not run")),
            (failed, _) => Outcome::Fail(format!("{failed} of {} failed", self.reported)),
        }
    }
}
