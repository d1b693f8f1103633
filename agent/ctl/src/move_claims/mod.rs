//! `berth move-claims`: gives the claims of a draining pool new addresses from their classes' other pools.
//!
//! A claim's address never changes, so each claim is deleted, with its address, and made again.

mod mover;
mod survey;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_proto::{clip, names::is_name};
use kube::api::Patch;
use mover::Mover;
use serde_json::json;
use survey::Action;

use crate::{
    allocations,
    cluster::{Target, block_on},
    rest::{CLAIMS, PODS, POOLS, Rest, name},
    terminal::{confirm, say},
};

#[derive(Debug, clap::Args)]
#[command(after_help = "Pods that hold the claims are evicted one at a time. If interrupted, run the command again.

Examples:
  berth move-claims --pool old --dry-run
  berth move-claims --pool old --yes")]
pub struct Args {
    /// The IPPool to empty. The command sets its spec.drain, so that it makes no new allocations.
    #[arg(long, value_name = "NAME")]
    pool: String,
    /// Do not ask for confirmation.
    #[arg(short, long)]
    yes: bool,
    /// Show what would be done, and change nothing.
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// How long each claim may wait for its pod's eviction, and for its new address.
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
}

pub fn run(args: &Args, target: &Target) -> Result<()> {
    block_on(async {
        let (rest, wanted) = (Rest(target.connect_without_retries().await?), &args.pool);
        let pools = rest.list(POOLS, "", |_| true).await?;
        let pool = pools.iter().find(|pool| is_name(wanted) && name(pool) == wanted);
        let pool =
            pool.with_context(|| format!("there is no IPPool {:?}; see `kubectl get ippools`", clip(wanted, 300)))?;
        let mut entries = allocations::inventory(&rest.0).await?;
        entries.retain(|entry| entry.spec.pool == *wanted);
        let claims = rest.list(CLAIMS, "", |claim| claim["status"]["pool"] == **wanted).await?;
        let holds = |pod: &serde_json::Value| {
            claims.iter().any(|it| it["status"]["holder"]["podUID"] == pod["metadata"]["uid"])
        };
        let holders = rest.list(PODS, "", holds).await?;
        let actions = survey::actions(&entries, &claims, &holders, &pools);

        say(&format!("This drains the pool {wanted}:"));
        actions.iter().for_each(|(entry, action)| {
            say(&format!("  {} of the {}: {action}", entry.spec.address, entry.spec.owner()))
        });
        if args.dry_run {
            return Ok(());
        }
        confirm(args.yes, "Go on?")?;
        rest.patch(POOLS, wanted, Patch::Merge(json!({"spec": {"drain": true}}))).await?;
        let mover = Mover { rest: &rest, pool: wanted, timeout: Duration::from_secs(args.timeout) };
        mover.resume(pool).await?;
        for (entry, action) in &actions {
            mover.carry_out(entry, action).await.with_context(|| format!("stopped at the {}", entry.spec.owner()))?;
        }
        let left = actions.iter().filter(|(_, action)| matches!(action, Action::Leave(_))).count();
        ensure!(left == 0, "left {left} in the pool, for the reasons above");
        say("Done.");
        Ok(())
    })
}
