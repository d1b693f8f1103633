//! Runs [`berth_tests::chaos`] at any length. The `resilience` suite holds a short run.

use std::env;

use anyhow::Result;
use berth_tests::chaos::{self, Plan};

use crate::shell::{Run, as_root, say};
use crate::{dist, tools};

#[derive(clap::Args)]
pub struct Args {
    /// How many calls, namespace deletions, drifts and block changes to make.
    #[arg(long, default_value = "1000")]
    operations: u32,
    /// How often to SIGKILL the agent. The last third of the operations has no kills.
    #[arg(long, default_value = "50")]
    kills: u32,
    /// Fixes the random choices.
    #[arg(long, default_value = "1")]
    seed: u64,
    /// Run, as root, with everything installed and built.
    #[arg(long, hide = true)]
    prepared: bool,
}

pub fn run(Args { operations, kills, seed, prepared }: Args) -> Result<()> {
    if !prepared {
        tools::for_namespace_tests()?;
        let binaries = dist::binaries()?;
        let mut again = as_root(env::current_exe()?, &[("BERTH_BIN_DIR", binaries.as_os_str())]);
        return again.args(["chaos", "--prepared"]).args(env::args_os().skip(2)).run();
    }
    say(format!("{operations} operations and {kills} kills from seed {seed}, in throwaway namespaces"));
    print!("{}", chaos::run(Plan { operations: operations as usize, kills: kills as usize, seed }));
    Ok(())
}
