//! What an operator does by hand: list every allocation, and release a hold or a retained address.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use berth_api::crd::{Holder, IPAllocation, IPAllocationSpec, IPClaim};
use berth_proto::reason::Reason;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Api,
    plan::blocks,
    step::{Key, Kind, Meta, Step},
};

const ATTEMPTS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
pub enum Use {
    /// A node carries it.
    Held,
    /// Its claim has no holder.
    Bound,
    /// Its claim is not bound to it, so it is about to be bound or collected.
    Pending,
    Retained,
    Reserved,
    Carved,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    pub name: String,
    #[serde(flatten)]
    pub spec: IPAllocationSpec,
    pub state: Use,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// Whether it is a block of a node's.
    #[serde(rename = "nodeBlock", skip_serializing_if = "std::ops::Not::not")]
    pub is_block: bool,
}

/// Every allocation, by address.
pub async fn inventory(api: &Api) -> Result<Vec<Entry>> {
    let allocations: Vec<IPAllocation> = api.list(Kind::Allocation).await?;
    let claims: Vec<IPClaim> = api.list(Kind::Claim).await?;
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
        Entry {
            name: metadata.name().into(),
            spec,
            state,
            holder,
            is_block: claim.is_some_and(|it| blocks::is_block(it)),
        }
    };
    let mut entries: Vec<_> = allocations.into_iter().map(entry).collect();
    entries.sort_by_key(|entry| entry.spec.address);
    Ok(entries)
}

/// Clears a claim's holder, provided that it is still `holder`. Returns whether it was.
pub async fn release_hold(api: &Api, namespace: &str, name: &str, holder: &Holder) -> Result<bool> {
    let key = Kind::Claim.key(namespace, name);
    for _ in 0..ATTEMPTS {
        let Some(claim) = read::<IPClaim>(api, &key).await? else { return Ok(false) };
        let Some(mut status) = claim.status.filter(|it| it.holder.as_ref() == Some(holder)) else { return Ok(false) };
        let message =
            format!("an operator ended the hold of the pod {} on the node {}", holder.pod_name, holder.node_name);
        status.clear_holder(Reason::Released, &message, Timestamp::now());
        let step = Step::status(Kind::Claim, &claim.metadata, status);
        if api.attempt(&step.warn(key.clone(), claim.metadata.uid(), Reason::Released, &message)).await?.is_some() {
            return Ok(true);
        }
    }
    bail!("the claim {namespace}/{name} keeps changing; try again")
}

/// Deletes a retained allocation, unless a new claim is taking it over.
pub async fn release_retained(api: &Api, entry: &Entry) -> Result<()> {
    let taken = || format!("{} is no longer retained", entry.spec.address);
    let allocation = read::<IPAllocation>(api, &Kind::Allocation.key("", &entry.name)).await?;
    let allocation = allocation.filter(|allocation| allocation.spec == entry.spec).with_context(taken)?;
    let owner = entry.spec.claim.as_ref().with_context(taken)?;
    if let Some(claim) = read::<IPClaim>(api, &Kind::Claim.key(&owner.namespace, &owner.name)).await? {
        let is_elsewhere = claim.address().is_some_and(|address| address != entry.spec.address);
        anyhow::ensure!(is_elsewhere || claim.metadata.uid() != owner.uid, taken());
    }
    api.attempt(&Step::delete(Kind::Allocation, &allocation.metadata)).await?.map(drop).with_context(taken)
}

async fn read<T: serde::de::DeserializeOwned>(api: &Api, key: &Key) -> Result<Option<T>> {
    Ok(serde_json::from_value(api.get(key).await?)?)
}
