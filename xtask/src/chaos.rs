//! Runs [`berth_tests::chaos`] at any length. The `resilience` suite holds a short run.

use anyhow::Result;
use berth_tests::chaos::{self, Plan};

use crate::shell::{is_rerun, say};
use crate::suites;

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
}

pub fn run(Args { operations, kills, seed }: Args) -> Result<()> {
    if !is_rerun() {
        return suites::rerun_in_lab();
    }
    say(format!("{operations} operations and {kills} kills from seed {seed}, in throwaway namespaces"));
    print!("{}", chaos::run(Plan { operations: operations as usize, kills: kills as usize, seed }));
    Ok(())
}
