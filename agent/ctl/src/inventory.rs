//! `berth inventory`.

use std::{io::Write, net::IpAddr};

use anyhow::{Context, Result};
use berth_api::{
    crd::{Address, Holder},
    objects::{MetadataExt, Pod},
    watch::Watch,
};
use berth_ipam::scope;
use berth_proto::net::overlap;
use kube::Client;
use serde::Serialize;

use crate::{
    allocations::{self, Entry, Use},
    cluster::{Target, block_on},
    table::table,
    terminal::{Output, say},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only allocations that overlap this address or CIDR. Ordinary pods that have such an address are listed too.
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
    #[arg(long, value_name = "KEY=VALUE", value_parser = scope_entry)]
    scope: Vec<(String, String)>,
    /// Only those in this state.
    #[arg(long, ignore_case = true)]
    state: Option<Use>,
    /// The JSON is a list of allocations.
    #[arg(short, long, default_value = "table")]
    output: Output,
}

fn scope_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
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
            && self.scope.iter().all(|(key, value)| spec.scope.get(key) == Some(value))
            && self.state.is_none_or(|wanted| wanted == *state)
    }
}

/// An address that a pod has from its node's blocks. It has no allocation, but takes the shape of one.
#[derive(Serialize)]
struct PodAddress {
    name: &'static str,
    address: IpAddr,
    pool: &'static str,
    state: &'static str,
    pod: String,
    holder: Holder,
}

impl Args {
    async fn ordinary_pods(&self, client: &Client) -> Result<Vec<PodAddress>> {
        let is_about_pools = [&self.class, &self.pool, &self.claim].into_iter().any(Option::is_some)
            || self.state.is_some()
            || !self.scope.is_empty();
        let Some(wanted) = self.address.filter(|_| !is_about_pools) else { return Ok(Vec::new()) };
        let keep = |pod: Pod| {
            let (metadata, node) = (&pod.metadata, pod.node_name()?);
            let is_selected = self.namespace.as_ref().is_none_or(|it| it == metadata.namespace())
                && self.node.as_ref().is_none_or(|it| it == node);
            let known = pod.for_policy().filter(|_| is_selected && pod.uses_block())?;
            let (node_name, pod_name, pod_uid) = (node.into(), metadata.name().into(), metadata.uid().into());
            let holder = Holder { node_name, pod_name, pod_uid, ..Holder::default() };
            let entry = |address: &IpAddr| {
                let (pod, holder) = (known.name.to_string(), holder.clone());
                PodAddress { name: "", address: *address, pool: "", state: "Pod", pod, holder }
            };
            let found: Vec<_> = known.addresses.iter().filter(|it| wanted.0.contains(*it)).map(entry).collect();
            (!found.is_empty()).then_some(found)
        };
        // A field selector would know only a pod's first address.
        let listing = Watch::all(client.clone()).list(keep).await.context("cannot list pods")?;
        let mut pods: Vec<_> = listing.objects.into_values().flatten().collect();
        pods.sort_by_key(|it| it.address);
        Ok(pods)
    }
}

pub fn run(args: &Args, target: &Target) -> Result<()> {
    let (mut entries, pods) = block_on(async {
        let client = target.connect().await?.0;
        let entries = allocations::inventory(&client).await?;
        // A user may have the right to list allocations and not pods.
        let pods = args.ordinary_pods(&client).await;
        Ok((entries, pods.inspect_err(|error| say(&format!("warning: ordinary pods are left out: {error:#}")))))
    })?;
    entries.retain(|entry| args.selects(entry));
    print_with_pods(&entries, &pods.unwrap_or_default(), args.output)
}

pub(super) fn print(entries: &[Entry], output: Output) -> Result<()> {
    print_with_pods(entries, &[], output)
}

fn print_with_pods(entries: &[Entry], pods: &[PodAddress], output: Output) -> Result<()> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Item<'a> {
        Allocation(&'a Entry),
        Pod(&'a PodAddress),
    }
    let pod_row = |PodAddress { address, state, pod, holder, .. }: &PodAddress| {
        let holder = format!("{} on {}", holder.pod_name, holder.node_name);
        [&address.to_string(), *state, "", "", pod, &holder, ""].map(String::from)
    };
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
        Output::Json => {
            let items: Vec<_> = entries.iter().map(Item::Allocation).chain(pods.iter().map(Item::Pod)).collect();
            serde_json::to_string_pretty(&items)? + "\n"
        }
        Output::Table => table(
            ["ADDRESS", "STATE", "POOL", "CLASS", "OWNER", "HOLDER", "SCOPE"],
            entries.iter().map(row).chain(pods.iter().map(pod_row)),
        )
        .unwrap_or_else(|| "No allocations found.\n".into()),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
