//! What an operator does by hand: list every allocation, and release a hold or a retained address.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use berth_api::{
    crd::{ClaimRef, Holder, IPAllocation, IPAllocationSpec, IPClaim},
    events::{EventWriter, Warning},
    lenient::{Api, Lenient},
    objects::MetadataExt,
};
use berth_proto::reason::Reason;
use jiff::Timestamp;
use kube::{
    Client, Resource,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    cluster::{list, send},
    table::harmless,
};

const ATTEMPTS: usize = 5;

/// What an allocation is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
pub enum Use {
    /// A node holds its claim.
    Held,
    /// Its claim is bound, and no node holds it.
    Bound,
    /// Its claim is not bound to it. The controller is about to bind the claim or delete the allocation.
    Pending,
    Retained,
    Reserved,
    Carved,
}

/// An allocation, with what its claim says of it.
#[derive(Debug, Serialize)]
pub struct Entry {
    pub name: String,
    #[serde(flatten)]
    pub spec: IPAllocationSpec,
    pub state: Use,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// Whether it is one of a node's blocks.
    #[serde(rename = "nodeBlock", skip_serializing_if = "std::ops::Not::not")]
    pub is_block: bool,
}

/// Every allocation, by address.
pub async fn inventory(client: &Client) -> Result<Vec<Entry>> {
    let allocations: Vec<IPAllocation> = list_readable(client).await?;
    let claims: Vec<IPClaim> = list_readable(client).await?;
    let claims: BTreeMap<_, _> = claims.iter().map(|claim| (claim.metadata.uid(), claim)).collect();
    let entry = |IPAllocation { metadata, spec }| {
        let claim = spec.claim.as_ref().and_then(|owner| claims.get(owner.uid.as_str()));
        let status = claim.and_then(|claim| claim.status.as_ref()).filter(|status| status.allocation == metadata.name);
        let holder = status.and_then(|status| status.holder.clone());
        let state = match () {
            () if holder.is_some() => Use::Held,
            () if status.is_some() => Use::Bound,
            () if spec.retained.is_some() => Use::Retained,
            () if spec.claim.is_some() => Use::Pending,
            () if spec.carved_pool.is_some() => Use::Carved,
            () => Use::Reserved,
        };
        Entry { name: metadata.name().into(), spec, state, holder, is_block: claim.is_some_and(|it| it.is_block()) }
    };
    let mut entries: Vec<_> = allocations.into_iter().map(entry).collect();
    entries.sort_by_key(|entry| entry.spec.address);
    Ok(entries)
}

/// An object that cannot be read is named on standard error, and does not hide the others.
async fn list_readable<K: Resource<DynamicType = ()> + DeserializeOwned>(client: &Client) -> Result<Vec<K>> {
    let listing = list::<K>(client).await?.with_context(|| {
        format!("the cluster has no {}; check KUBECONFIG, and that deploy/berth.yaml is applied", K::plural(&()))
    })?;
    for it in listing.unreadable.values() {
        eprintln!("{}", harmless(&format!("warning: left out the unreadable {} {}: {}", it.kind, it.name, it.cause)));
    }
    Ok(listing.objects.into_values().collect())
}

/// Clears a claim's holder, provided that it is still `holder`. Returns whether it was.
pub async fn release_hold(client: &Client, namespace: &str, name: &str, holder: &Holder) -> Result<bool> {
    let message = format!("an operator ended the hold of the pod {} on the node {}", holder.pod_name, holder.node_name);
    for _ in 0..ATTEMPTS {
        let claim = read_claim(client, namespace, name).await?;
        let Some(claim) = claim.filter(|claim| claim.holder() == Some(holder)) else { return Ok(false) };
        let about = claim.object_ref(&());
        if clear_holder(client, claim, &message).await? {
            let warning = Warning { about, reason: Reason::Released, message };
            let events = EventWriter::for_controller(client.clone());
            if let Err(error) = send("record an Event".into(), events.write(&warning)).await {
                eprintln!("warning: the hold has ended, but berth {error:#}");
            }
            return Ok(true);
        }
    }
    bail!("the claim {namespace}/{name} keeps changing; try again")
}

/// Returns false if the claim has changed since it was read.
pub(crate) async fn clear_holder(client: &Client, mut claim: IPClaim, why: &str) -> Result<bool> {
    claim.status.get_or_insert_default().clear_holder(Reason::Released, why, Timestamp::now());
    let claim = Lenient(claim);
    let (namespace, name) = (claim.metadata.namespace(), claim.metadata.name());
    let (claims, params) = (Api::namespaced(client.clone(), namespace), PostParams::default());
    let write = claims.replace_status(name, &params, &claim);
    Ok(send(format!("end the hold on the claim {namespace}/{name}"), write).await?.is_some())
}

/// Deletes a retained allocation, unless a new claim is taking it over.
pub async fn release_retained(client: &Client, entry: &Entry) -> Result<()> {
    let taken = || format!("{} is no longer retained", entry.spec.address);
    let allocations = Api::<IPAllocation>::all(client.clone());
    let allocation = send(format!("read the allocation {}", entry.name), allocations.get(&entry.name)).await?;
    let Lenient(allocation) = allocation.filter(|allocation| allocation.spec == entry.spec).with_context(taken)?;
    let ClaimRef { namespace, name, uid, .. } = entry.spec.claim.as_ref().with_context(taken)?;
    if let Some(claim) = read_claim(client, namespace, name).await? {
        let is_elsewhere = claim.address().is_some_and(|address| address != entry.spec.address);
        ensure!(is_elsewhere || claim.metadata.uid() != uid, taken());
    }
    let (uid, resource_version) = (allocation.metadata.uid, allocation.metadata.resource_version);
    let unchanged = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
    let deletion = allocations.delete(&entry.name, &unchanged);
    send(format!("delete the allocation {}", entry.name), deletion).await?.map(drop).with_context(taken)
}

async fn read_claim(client: &Client, namespace: &str, name: &str) -> Result<Option<IPClaim>> {
    let claims = Api::namespaced(client.clone(), namespace);
    Ok(send(format!("read the claim {namespace}/{name}"), claims.get(name)).await?.map(|Lenient(claim)| claim))
}
