//! `berth inventory`.

use std::io::Write;

use anyhow::Result;
use berth_api::crd::{Address, Holder};
use berth_ipam::scope;
use berth_proto::net::overlap;

use crate::{
    allocations::{self, Entry, Use},
    cluster::{Target, block_on},
    table::table,
    terminal::Output,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only allocations that overlap this address or CIDR.
    #[arg(long)]
    address: Option<Address>,
    /// Only this class's.
    #[arg(long)]
    class: Option<String>,
    /// Only this pool's.
    #[arg(long)]
    pool: Option<String>,
    /// Only those of claims in this namespace.
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only those of claims with this name.
    #[arg(long)]
    claim: Option<String>,
    /// Only those that this node holds.
    #[arg(long)]
    node: Option<String>,
    /// Only those in this scope. Repeatable.
    #[arg(long, value_name = "ROLE=VALUE", value_parser = role)]
    scope: Vec<(String, String)>,
    /// Only those in this state.
    #[arg(long, ignore_case = true)]
    state: Option<Use>,
    /// The JSON is a list of allocations.
    #[arg(short, long, default_value = "table")]
    output: Output,
}

fn role(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(role, value)| (role.into(), value.into())).ok_or("write ROLE=VALUE")
}

impl Args {
    fn selects(&self, Entry { spec, state, holder, .. }: &Entry) -> bool {
        let names = [
            (&self.class, spec.class_name.as_ref()),
            (&self.pool, Some(&spec.pool)),
            (&self.namespace, spec.claim.as_ref().map(|claim| &claim.namespace)),
            (&self.claim, spec.claim.as_ref().map(|claim| &claim.name)),
            (&self.node, holder.as_ref().map(|holder| &holder.node_name)),
        ];
        names.into_iter().all(|(wanted, actual)| wanted.is_none() || wanted.as_ref() == actual)
            && self.address.is_none_or(|wanted| overlap(&wanted.0, &spec.address.0))
            && self.scope.iter().all(|(role, value)| spec.scope.get(role) == Some(value))
            && self.state.is_none_or(|wanted| wanted == *state)
    }
}

pub fn run(args: &Args, target: &Target) -> Result<()> {
    let mut entries = block_on(async { allocations::inventory(&target.connect().await?.0).await })?;
    entries.retain(|entry| args.selects(entry));
    print(&entries, args.output)
}

pub(super) fn print(entries: &[Entry], output: Output) -> Result<()> {
    let row = |Entry { spec, state, holder, is_block, .. }: &Entry| {
        let owner = spec.claim.as_ref().map(|claim| format!("{}/{}", claim.namespace, claim.name));
        let shown = |it: &Holder| {
            format!("{} {}", if *is_block { "block of".into() } else { format!("{} on", it.pod_name) }, it.node_name)
        };
        let until = spec.retained.and_then(|it| it.until).filter(|_| *state == Use::Retained);
        [
            spec.address.to_string(),
            until.map_or_else(|| format!("{state:?}"), |until| format!("{state:?} until {until:.0}")),
            spec.pool.clone(),
            spec.class_name.clone().unwrap_or_default(),
            owner.or(spec.carved_pool.clone()).unwrap_or_default(),
            holder.as_ref().map(shown).unwrap_or_default(),
            scope::show(&spec.scope),
        ]
    };
    let text = match output {
        Output::Json => serde_json::to_string_pretty(entries)? + "\n",
        Output::Table => {
            table(["ADDRESS", "STATE", "POOL", "CLASS", "OWNER", "HOLDER", "SCOPE"], entries.iter().map(row))
                .unwrap_or_else(|| "No allocations found.\n".into())
        }
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
