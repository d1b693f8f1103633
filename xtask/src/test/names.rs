//! The names in a test binary. A list of scenarios is one test to Rust, but each scenario has a name of its own.

use std::process::Command;

use anyhow::Result;
use berth_tests::scenarios::{LIST, LISTED, TEST_SUFFIX};

use crate::shell::{Run, cargo};
use crate::suites::Suite;

/// A test or a scenario.
pub struct Named {
    pub name: String,
    /// The Rust test that runs it.
    pub test: String,
}

/// The suite's tests and scenarios whose names contain `filter`. Starts no cluster, and needs no root.
pub fn matching(suite: &Suite, filter: &str) -> Result<Vec<Named>> {
    let mut all = Vec::new();
    for test in tests(Command::new(&suite.program))? {
        if suite.black_box && test.ends_with(TEST_SUFFIX) {
            let listing = Command::new(&suite.program).env(LIST, "1").args(["--exact", &test, "--nocapture"]).read()?;
            let scenarios = listing.lines().filter_map(|line| line.strip_prefix(LISTED));
            all.extend(scenarios.map(|name| Named { name: name.into(), test: test.clone() }));
        } else {
            all.push(Named { name: test.clone(), test });
        }
    }
    all.retain(|it| it.name.contains(filter));
    Ok(all)
}

/// The examples in doc comments whose names contain `filter`.
pub fn matching_examples(filter: &str) -> Result<Vec<String>> {
    let mut command = cargo();
    command.args(["test", "--quiet", "--workspace", "--locked", "--doc", "--"]);
    Ok(tests(command)?.into_iter().filter(|name| name.contains(filter)).collect())
}

fn tests(mut command: Command) -> Result<Vec<String>> {
    let listing = command.arg("--list").read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}
