//! Every check, in the order that finds faults soonest.

mod links;
mod names;

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_tests::scenarios;

use crate::shell::{Run, as_root, cargo, root_path, say, workspace};
use crate::suites::{self, Suite};
use crate::{chart, dist, ebpf, released, tools};

/// Namespace tests mostly wait, so a few can share a core.
const NAMESPACE_THREADS: &str = "--test-threads=4";
/// These do little but wait for rounds of probes.
const PROBE_THREADS: &str = "--test-threads=8";
/// Each cluster takes about a core to start.
const CLUSTER_THREADS: &str = "--test-threads=2";

#[derive(clap::Args)]
pub struct Args {
    /// all, lint, unit, namespace, cluster, or the name of one suite in tests/tests.
    #[arg(default_value = "all")]
    stage: String,
    /// Run only the tests and scenarios whose names contain this. It is an error if none does.
    filter: Option<String>,
    /// Show the names of the tests and scenarios, and run none.
    #[arg(long)]
    list: bool,
}

pub fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let stage = args.stage.as_str();
    let known = ["all", "lint", "unit", "namespace"].contains(&stage)
        || [stage.to_owned(), format!("{stage}.rs")]
            .iter()
            .any(|name| workspace().join("tests/tests").join(name).exists());
    ensure!(known, "no stage `{stage}`: use all, lint, unit, namespace, cluster or a suite in tests/tests");
    tools::programs(&[("cc", "build-essential")])?;
    ensure!(stage != "lint" || !(args.list || args.filter.is_some()), "the stage `lint` has no named tests");
    ensure!(
        std::env::var_os(scenarios::LIST).is_none(),
        "unset {}, which keeps scenarios from running",
        scenarios::LIST
    );
    if args.list {
        return list(&args);
    }
    let _head_start = if stage == "all" { dist::head_start()? } else { None };
    if matches!(stage, "all" | "lint") {
        lint()?;
    }
    if stage != "lint" {
        let _rebuilt = if stage == "all" { Some(ebpf::rebuild_in_place()?) } else { None };
        run_suites(&args)?;
    }
    say(format!("passed in {} s", started.elapsed().as_secs()));
    Ok(())
}

fn lint() -> Result<()> {
    say("checking the format");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    cargo().args(["fmt", "--check"]).current_dir(workspace().join("ebpf")).run()?;
    say("checking the digest of the eBPF sources");
    ebpf::check_digest()?;
    say("checking the manual's links");
    links::check()?;
    say("running shellcheck");
    tools::programs(&[("shellcheck", "shellcheck")])?;
    Command::new("shellcheck").current_dir(workspace()).args([".ci/run", "xtask/src/kernel-init.sh"]).run()?;
    chart::check()?;
    say("running cargo check and clippy");
    // Each of the two often leaves a core idle.
    std::thread::scope(|scope| {
        let ebpf = scope.spawn(|| ebpf::cargo_bpf("clippy")?.args(["--locked", "--", "-D", "warnings"]).run());
        // Clippy checks the tests. The examples are named so that both commands use the same dependencies.
        cargo().args(["check", "--workspace", "--locked", "--lib", "--bins", "--examples"]).run()?;
        cargo().args(["clippy", "--workspace", "--locked", "--all-targets", "--", "-D", "warnings"]).run()?;
        ebpf.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn stage_of(suite: &Suite) -> &'static str {
    match suite.name.as_str() {
        _ if !suite.black_box => "unit",
        "cluster" | "claims" | "controller" | "egress" | "network_policy" | "paths" | "scheduling" | "install" => {
            "cluster"
        }
        _ => "namespace",
    }
}

impl Args {
    fn suites(&self) -> Result<Vec<Suite>> {
        let mut suites = suites::build()?;
        suites.retain(|suite| ["all", stage_of(suite), &suite.name].contains(&self.stage.as_str()));
        suites.sort_by_key(|suite| (suite.black_box, stage_of(suite) == "cluster"));
        Ok(suites)
    }

    fn filter(&self) -> &str {
        self.filter.as_deref().unwrap_or_default()
    }

    fn has_examples(&self) -> bool {
        matches!(self.stage.as_str(), "all" | "unit")
    }

    fn no_match(&self) -> String {
        let (stage, filter) = (&self.stage, self.filter());
        format!("no test or scenario has `{filter}` in its name: `cargo xtask test {stage} --list` shows the names")
    }
}

fn list(args: &Args) -> Result<()> {
    let mut lines = Vec::new();
    for suite in args.suites()? {
        let stage = if suite.black_box { &suite.name } else { "unit" };
        lines.extend(names::matching(&suite, args.filter())?.iter().map(|it| format!("{stage} {}\n", it.name)));
    }
    if args.has_examples() {
        lines.extend(names::matching_examples(args.filter())?.iter().map(|name| format!("unit {name}\n")));
    }
    ensure!(!lines.is_empty(), args.no_match());
    Ok(std::io::stdout().write_all(lines.concat().as_bytes())?)
}

/// Goes on after a suite fails, so that one run shows every failure.
fn run_suites(args: &Args) -> Result<()> {
    let mut selected = Vec::new();
    for suite in args.suites()? {
        let mut tests: Vec<_> = names::matching(&suite, args.filter())?.into_iter().map(|it| it.test).collect();
        tests.dedup();
        if !tests.is_empty() {
            selected.push((suite, tests));
        }
    }
    if selected.is_empty() {
        ensure!(args.has_examples() && !names::matching_examples(args.filter())?.is_empty(), args.no_match());
    }
    let (mut binaries, mut failed) = (None, Vec::new());
    for (suite, tests) in &selected {
        if suite.black_box && binaries.is_none() {
            tools::for_namespace_tests()?;
            binaries = Some(dist::binaries_for_tests()?);
        }
        let mut command = match &binaries {
            None => Command::new(&suite.program),
            Some(binaries) => black_box(suite, binaries, args.filter())?,
        };
        say(format!("running the {} tests in {}", stage_of(suite), suite.name));
        if args.filter.is_some() {
            command.arg("--exact").args(tests);
        }
        if command.current_dir(&suite.folder).run().is_err() {
            failed.push(suite.name.as_str());
        }
    }
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    if args.has_examples() {
        say("running the examples in doc comments");
        cargo()
            .args(["test", "--quiet", "--workspace", "--locked", "--doc"])
            .args(&args.filter)
            .run()
            .context("doc tests")?;
    }
    Ok(())
}

/// Installs what the suite needs, and returns the command that runs it as root.
fn black_box(suite: &Suite, binaries: &Path, filter: &str) -> Result<Command> {
    let has_cluster = stage_of(suite) == "cluster";
    let kubernetes = has_cluster.then(tools::for_cluster_tests).transpose()?;
    let extra = match suite.name.as_str() {
        "status" => tools::for_status_tests().map(|()| None)?,
        "controller" => Some(tools::prometheus()?),
        "install" => Some(tools::for_lint()?),
        _ => None,
    };
    let daemons = (suite.name == "scheduling").then(|| anyhow::Ok((tools::bird()?, tools::new_frr()?))).transpose()?;
    let path = extra.map(|folder| format!("{}:{}", folder.display(), root_path()));
    let released = ["coexistence", "egress", "fastpath", "history", "network_policy", "paths", "probes", "controller"]
        .contains(&&*suite.name)
        .then(released::binaries)
        .transpose()?;
    let frr = (suite.name == "coexistence").then(tools::frr).transpose()?;
    let new_nft = (suite.name == "coexistence").then(tools::new_nft).transpose()?;
    let mut variables = vec![("BERTH_BIN_DIR", binaries.as_os_str()), (scenarios::SELECT, filter.as_ref())];
    variables.extend(released.as_ref().map(|folder| ("BERTH_RELEASED_DIR", folder.as_os_str())));
    variables.extend(new_nft.as_ref().map(|program| ("BERTH_NEW_NFT", program.as_os_str())));
    variables.extend(frr.as_ref().map(|folder| ("BERTH_FRR_DIR", folder.as_os_str())));
    if let Some((bird, frr)) = &daemons {
        variables.extend([("BERTH_BIRD_DIR", bird.as_os_str()), ("BERTH_NEW_FRR_DIR", frr.as_os_str())]);
    }
    variables.extend(kubernetes.as_ref().map(|folder| ("BERTH_KUBERNETES_DIR", folder.as_os_str())));
    variables.extend(path.as_ref().map(|path| ("PATH", path.as_ref())));
    let mut command = as_root(&suite.program, &variables);
    command.arg(match suite.name.as_str() {
        _ if has_cluster => CLUSTER_THREADS,
        "probes" => PROBE_THREADS,
        _ => NAMESPACE_THREADS,
    });
    Ok(command)
}
