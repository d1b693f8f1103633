//! Every check, in the order that finds faults soonest.

mod links;
mod names;
mod needs;
mod run;

use std::io::Write;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_tests::scenarios;

use self::run::Selected;
use crate::shell::{Run, cargo, say, workspace};
use crate::suites::{self, Suite};
use crate::{chart, dist, ebpf, tools};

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
        run::join(ebpf)
    })
}

impl Args {
    fn suites(&self) -> Result<Vec<Suite>> {
        let mut suites = suites::build()?;
        suites.retain(|suite| ["all", suite.stage().name(), &suite.name].contains(&self.stage.as_str()));
        suites.sort_by_key(Suite::stage);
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

fn run_suites(args: &Args) -> Result<()> {
    let mut selected = Vec::new();
    for suite in args.suites()? {
        let mut tests: Vec<_> = names::matching(&suite, args.filter())?.into_iter().map(|it| it.test).collect();
        tests.dedup();
        if !tests.is_empty() {
            selected.push(Selected { suite, tests });
        }
    }
    if selected.is_empty() {
        ensure!(args.has_examples() && !names::matching_examples(args.filter())?.is_empty(), args.no_match());
    }
    run::all(&selected, args.filter())?;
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
