//! The claims behind a node's blocks.

use berth_api::{
    crd::{Holder, IPClaim, IPClaimSpec, IPClaimStatus},
    names::{NODE_BLOCK, NODE_BLOCK_NAMESPACE},
};
use berth_proto::{
    condition::{ALLOCATED, PROGRAMMED, State},
    reason::Reason,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};

use super::Blocks;
use crate::{blocks::model::BlockClaim, cluster::holds::version_of};

/// None unless it is for a block of a Node with this name.
pub fn own_claim(claim: &IPClaim, node_name: &str) -> Option<BlockClaim> {
    let node = claim.block_of().filter(|_| claim.is_block_of(node_name))?;
    let condition = |kind| claim.status.as_ref().and_then(|status| status.conditions.get(kind));
    Some(BlockClaim {
        uid: claim.uid().unwrap_or_default(),
        version: version_of(claim),
        class: claim.spec.class_name.clone().unwrap_or_default(),
        node: node.into(),
        holder: claim.holder().map(|holder| holder.node_uid.clone()),
        net: claim.address().map(|address| address.0),
        refusal: condition(ALLOCATED).filter(|it| !it.holds()).map(|it| it.message.clone()),
        programmed: condition(PROGRAMMED).is_some_and(|it| it.holds()),
        is_deleting: claim.metadata.deletion_timestamp.is_some(),
    })
}

impl Blocks {
    fn claims(&self) -> Api<IPClaim> {
        Api::namespaced(self.client.clone(), NODE_BLOCK_NAMESPACE)
    }

    pub(super) async fn ask(&self, name: &str, class: &str, node_uid: &str) -> kube::Result<()> {
        let mut claim = IPClaim::new(name, IPClaimSpec { class_name: Some(class.into()), ..IPClaimSpec::default() });
        claim.labels_mut().insert(NODE_BLOCK.into(), node_uid.into());
        claim.owner_references_mut().push(OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.node_name.clone(),
            uid: node_uid.into(),
            ..OwnerReference::default()
        });
        self.claims().create(&PostParams::default(), &claim).await.map(drop)
    }

    pub(super) async fn take(&self, name: &str, version: u64, node_uid: &str) -> kube::Result<()> {
        self.change(name, version, |status| {
            let (node_name, node_uid) = (self.node_name.clone(), node_uid.to_owned());
            let state = State::no(Reason::Programming, format!("node {node_name} took it"));
            status.holder = Some(Holder { node_name, node_uid, ..Holder::default() });
            status.conditions.set(PROGRAMMED, &state, Timestamp::now());
        })
        .await
    }

    pub(super) async fn show(&self, name: &str, version: u64) -> kube::Result<()> {
        let state = State::yes(Reason::InSync, format!("it is a block of node {}", self.node_name));
        self.change(name, version, |status| _ = status.conditions.set(PROGRAMMED, &state, Timestamp::now())).await
    }

    /// A compare-and-swap of the status.
    async fn change(&self, name: &str, version: u64, change: impl FnOnce(&mut IPClaimStatus)) -> kube::Result<()> {
        let mut claim = self.claims().get(name).await?;
        if version_of(&claim) == version {
            change(claim.status.get_or_insert_default());
            self.claims().replace_status(name, &PostParams::default(), &claim).await?;
        }
        Ok(())
    }

    /// The UID keeps a late call off a later claim of the same name.
    pub(super) async fn give_back(&self, name: &str, uid: &str) -> kube::Result<()> {
        let mut claim = self.claims().get(name).await?;
        if claim.uid().as_deref() != Some(uid) {
            return Ok(());
        }
        let is_held = |status: &&mut IPClaimStatus| status.holder.iter().any(|it| it.node_name == self.node_name);
        if let Some(status) = claim.status.as_mut().filter(is_held) {
            status.clear_holder(Reason::NoHolder, format!("node {} gave it back", self.node_name), Timestamp::now());
            self.claims().replace_status(name, &PostParams::default(), &claim).await?;
        }
        let preconditions = Some(Preconditions { uid: Some(uid.into()), resource_version: None });
        self.claims().delete(name, &DeleteParams { preconditions, ..DeleteParams::default() }).await.map(drop)
    }
}
