//! Turns the watch of IPClaims into what the node's state hears of claims and of its blocks. Pure.

use std::collections::BTreeMap;

use berth_api::{
    crd::IPClaim,
    names::NODE_BLOCK_NAMESPACE,
    watch::{Event, Listing, Name},
};

use crate::{
    blocks::messages::{BlockClaim, BlockEvent},
    claims::messages::{ClaimEvent, ClaimFacts, ClaimName},
    cluster::{event::ClusterEvent, listed::Listed},
};

/// What is kept of a claim: its facts once it is bound, and more if it is for one of this node's blocks.
pub type Kept = (Option<ClaimFacts>, Option<Box<BlockClaim>>);

pub fn keep(claim: &IPClaim, node_name: &str) -> Kept {
    (ClaimFacts::of(claim), BlockClaim::of(claim, node_name).map(Box::new))
}

pub fn claim_name(Name { namespace, name }: Name) -> ClaimName {
    ClaimName { namespace, name }
}

#[derive(Default)]
pub struct ClaimWatch {
    blocks: BTreeMap<String, BlockClaim>,
}

impl ClaimWatch {
    pub fn translate(&mut self, event: Event<Kept>) -> Vec<ClusterEvent> {
        let (event, have_blocks_changed) = match event {
            Event::Listed(listing) => (self.replace(listing), true),
            Event::Changed { name, object, .. } => {
                let (facts, block) = object.unwrap_or_default();
                let was_own = name.namespace == NODE_BLOCK_NAMESPACE && self.blocks.remove(&name.name).is_some();
                let is_own = block.is_some();
                self.blocks.extend(block.map(|block| (name.name.clone(), *block)));
                (ClaimEvent::Claim(claim_name(name), facts), was_own || is_own)
            }
            _ => return Vec::new(),
        };
        let blocks = have_blocks_changed.then(|| ClusterEvent::Blocks(BlockEvent::Claims(self.blocks.clone())));
        [ClusterEvent::Claims(event)].into_iter().chain(blocks).collect()
    }

    fn replace(&mut self, Listing { objects, unreadable, .. }: Listing<Kept>) -> ClaimEvent {
        self.blocks.retain(|name, _| unreadable.contains_key(&Name::new(NODE_BLOCK_NAMESPACE, name)));
        let mut bound =
            Listed { objects: BTreeMap::new(), unreadable: unreadable.into_keys().map(claim_name).collect() };
        for (name, (facts, block)) in objects {
            self.blocks.extend(block.map(|block| (name.name.clone(), *block)));
            bound.objects.extend(facts.map(|facts| (claim_name(name), facts)));
        }
        ClaimEvent::Claims(bound)
    }
}
