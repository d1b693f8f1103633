//! Runs the selected tests, and keeps the cores busy while some of them wait.

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ScopedJoinHandle};

use anyhow::{Result, ensure};

use super::needs::{self, Variables};
use crate::shell::{Run, say};
use crate::suites::{Stage, Suite};

/// Namespace tests mostly wait, so a few can share a core.
const NAMESPACE_THREADS: &str = "--test-threads=4";
/// These do little but wait for rounds of probes, so they also run beside the other suites.
const PROBE_THREADS: &str = "--test-threads=8";
/// A cluster takes about a core to start, and then spends much of its time waiting.
const CLUSTERS_AT_ONCE: usize = 3;

/// A suite, and the names of its tests that are to run.
pub struct Selected {
    pub suite: Suite,
    pub tests: Vec<String>,
}

/// Goes on after a suite fails, so that one run shows every failure.
pub fn all(selected: &[Selected], filter: &str) -> Result<()> {
    let suites: Vec<&Suite> = selected.iter().map(|it| &it.suite).collect();
    let mut failed = BTreeSet::new();
    let (built, installed) = thread::scope(|scope| {
        let built = scope.spawn(|| needs::build(&suites));
        let installed = scope.spawn(|| suites.iter().copied().map(needs::install).collect::<Result<Vec<_>>>());
        for Selected { suite, tests } in selected.iter().filter(|it| it.suite.stage() == Stage::Unit) {
            say(format!("running the unit tests in {}", suite.name));
            failed.extend(failure(suite, &mut Command::new(&suite.program), tests));
        }
        (join(built), join(installed))
    });
    let built = built?;
    let variables: Vec<Variables> = installed?.into_iter().map(|own| [own, built.clone()].concat()).collect();
    let of_stage = |stage: Stage| selected.iter().zip(&variables).filter(move |(it, _)| it.suite.stage() == stage);

    let in_namespaces = |of_probes: bool| {
        let suites = of_stage(Stage::Namespace).filter(|(it, _)| (it.suite.name == "probes") == of_probes);
        let failures = suites.filter_map(|(Selected { suite, tests }, variables)| {
            say(format!("running the namespace tests in {}", suite.name));
            let threads = if of_probes { PROBE_THREADS } else { NAMESPACE_THREADS };
            failure(suite, needs::command(suite, variables, filter).arg(threads), tests)
        });
        failures.collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let probes = scope.spawn(|| in_namespaces(true));
        failed.extend([in_namespaces(false), join(probes)].concat());
    });

    let mut on_clusters = Vec::new();
    for (Selected { suite, tests }, variables) in of_stage(Stage::Cluster) {
        on_clusters.extend(tests.chunks(1).map(|test| (suite, variables, test)));
    }
    // One queue serves all these suites, so that none waits for the longest test of the one before.
    let next = AtomicUsize::new(0);
    let work = || {
        let queue = std::iter::from_fn(|| on_clusters.get(next.fetch_add(1, Ordering::Relaxed)));
        let failures = queue.filter_map(|&(suite, variables, test)| {
            say(format!("running {} in {}", test[0], suite.name));
            failure(suite, &mut needs::command(suite, variables, filter), test)
        });
        failures.collect::<Vec<_>>()
    };
    thread::scope(|scope| failed.extend([(); CLUSTERS_AT_ONCE].map(|()| scope.spawn(work)).into_iter().flat_map(join)));
    ensure!(failed.is_empty(), "tests failed in: {}", Vec::from_iter(failed).join(", "));
    Ok(())
}

/// Runs the tests, and returns the suite's name if one of them fails.
fn failure<'a>(suite: &'a Suite, command: &mut Command, tests: &[String]) -> Option<&'a str> {
    command.current_dir(&suite.folder).arg("--exact").args(tests).run().is_err().then_some(&suite.name)
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
