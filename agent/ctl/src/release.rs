//! `berth release`.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, stdin},
};

use anyhow::{Result, bail, ensure};
use berth_api::{crd::Address, objects::Node};
use berth_proto::{clip, list};
use kube::{Api, Client};

use crate::{
    allocations::{self, Entry, Use},
    cluster::{Target, block_on, send},
    inventory::print,
    terminal::{Output, confirm, say},
};

/// A node that comes back serves its blocks before it has heard from the API, so they cannot be taken from it.
const BLOCK_CURE: &str = "a block stays with its node until the agent returns it, the Node is deleted, or `berth uninstall --node` takes the node out";

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth release default/web
  berth release 10.200.0.17
  berth release --node worker-3")]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true).args(["target", "node"]))]
pub struct Args {
    /// A claim, as NAME or NAMESPACE/NAME, or an address. If a node holds the claim, that hold ends. If the address is
    /// retained, it is freed.
    target: Option<String>,
    /// The claim's namespace. The default is the namespace of the kubeconfig's context.
    #[arg(short, long)]
    namespace: Option<String>,
    /// End only holds of this node. If no claim is given, end all of them. The node keeps its blocks until its Node is
    /// deleted.
    #[arg(long)]
    node: Option<String>,
    /// Do not ask for confirmation before ending the hold of a node that is Ready.
    #[arg(short, long)]
    yes: bool,
    /// The output format. Both formats show the released allocations as they were before the release.
    #[arg(short, long, default_value = "table")]
    output: Output,
}

pub fn run(args: &Args, target: &Target) -> Result<()> {
    let released = block_on(async {
        let (client, _) = target.connect().await?;
        let entries = select(args, client.default_namespace(), allocations::inventory(&client).await?)?;
        // Scripts go on, with the warning alone.
        if warn_of_live_holders(&client, &entries).await && stdin().is_terminal() {
            confirm(args.yes, "Go on?")?;
        }
        for entry in &entries {
            release(&client, entry).await?;
        }
        Ok(entries)
    })?;
    if !released.is_empty() {
        say("Released. The list shows how each allocation was before.");
    }
    print(&released, args.output)
}

/// Returns whether a holder's Node is Ready, or cannot be read.
async fn warn_of_live_holders(client: &Client, entries: &[Entry]) -> bool {
    let (mut pods, mut has_warned) = (BTreeMap::<&str, Vec<String>>::new(), false);
    let holds = entries.iter().filter_map(|entry| entry.holder.as_ref().zip(entry.spec.claim.as_ref()));
    // The controller moves an egress address safely, whoever ends the hold.
    for (holder, claim) in holds.filter(|(holder, _)| !holder.is_gateway()) {
        pods.entry(&holder.node_name).or_default().push(format!("{}/{}", claim.namespace, holder.pod_name));
    }
    for (name, pods) in pods {
        let state = match send(format!("read the Node {name}"), Api::<Node>::all(client.clone()).get(name)).await {
            Ok(Some(node)) if node.is_ready() => "is Ready".into(),
            Ok(_) => continue,
            Err(error) => format!("may be Ready ({error:#})"),
        };
        say(&format!(
            "warning: the node {name} {state}, so {} may still run. Ending the hold cuts off the pod's network, though \
             the pod still shows the address. To move the address safely, delete the pod instead.",
            list(pods.iter().take(5))
        ));
        has_warned = true;
    }
    has_warned
}

fn select(args: &Args, default_namespace: &str, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
    if let Some(target) = &args.target {
        let address = target.parse::<Address>().ok();
        let namespace = args.namespace.as_deref().unwrap_or(default_namespace);
        let named = target.split_once('/').unwrap_or((namespace, target));
        entries.retain(|Entry { spec, .. }| match address {
            Some(address) => spec.address == address,
            None => spec.claim.as_ref().is_some_and(|claim| (&*claim.namespace, &*claim.name) == named),
        });
        let shown = address.map_or_else(|| format!("the claim {}/{}", named.0, named.1), |it| it.to_string());
        ensure!(!entries.is_empty(), "{} has no allocation; see `berth inventory`", clip(&shown, 600));
        // An address may stand for claims in several scopes, and a name for a claim and what an earlier one left.
        if address.is_none() && entries.iter().any(|entry| matches!(entry.state, Use::Held | Use::Bound)) {
            entries.retain(|entry| entry.state != Use::Retained);
        }
        let owners = list(entries.iter().map(|entry| entry.spec.owner()));
        ensure!(address.is_none() || entries.len() == 1, "{shown} belongs to {owners}; name the claim");
        if let [Entry { state: Use::Reserved | Use::Carved, .. }] = entries[..] {
            bail!("{shown} belongs to {owners}; edit or delete the pool instead");
        }
        ensure!(!entries.iter().any(|entry| entry.is_block), "{shown} is a node block: {BLOCK_CURE}");
    }
    entries.retain(|entry| match &args.node {
        Some(node) => entry.holder.as_ref().is_some_and(|holder| holder.node_name == *node),
        None => matches!(entry.state, Use::Held | Use::Retained),
    });
    let blocks = list(entries.extract_if(.., |entry| entry.is_block).map(|entry| entry.spec.address));
    if !blocks.is_empty() {
        eprintln!("kept {blocks}: {BLOCK_CURE}");
    } else if entries.is_empty() {
        eprintln!("nothing that matches is held or retained");
    }
    Ok(entries)
}

async fn release(client: &Client, entry: &Entry) -> Result<()> {
    let (Some(holder), Some(claim)) = (&entry.holder, &entry.spec.claim) else {
        return allocations::release_retained(client, entry).await;
    };
    if !allocations::release_hold(client, &claim.namespace, &claim.name, holder).await? {
        eprintln!(
            "{}/{} was left alone, because its holder changed while this command ran",
            claim.namespace, claim.name
        );
    }
    Ok(())
}
