//! The objects that the next plan must look at.
//!
//! An object joins the queue when anything that its plan reads has changed, and leaves it once its plan has no write.
//! So planning the queue gives the same writes as planning everything. Pools, classes and unbound claims are not
//! queued: they depend on each other, and every plan looks at all of them.

use std::collections::BTreeSet;

use berth_api::{objects::MetadataExt, watch::Name};

use super::{
    facts::{PodFacts, backing_claims},
    index::Index,
    objects::{Item, Objects},
};

#[derive(Debug, Default)]
pub struct WorkQueue {
    pub claims: BTreeSet<Name>,
    pub ipam_claims: BTreeSet<Name>,
    pub pods: BTreeSet<Name>,
    pub allocations: BTreeSet<String>,
    /// The names of IPAddresses, whether or not they exist.
    pub mirrors: BTreeSet<String>,
    /// For the plan of the taints.
    pub nodes: BTreeSet<String>,
}

/// Which plans could differ after a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Affected {
    pub addresses: bool,
    pub taints: bool,
}

impl Affected {
    pub const BOTH: Self = Self { addresses: true, taints: true };
}

impl WorkQueue {
    pub fn everything(objects: &Objects) -> Self {
        let mut queue = Self::default();
        objects.for_each(|name, item| queue.push(name, item));
        queue
    }

    /// Queues an object itself.
    fn push(&mut self, name: &Name, item: Item) {
        match item {
            Item::Claim(_) => _ = self.claims.insert(name.clone()),
            Item::IpamClaim(_) => _ = self.ipam_claims.insert(name.clone()),
            Item::Pod(pod) => self.pods.extend(pod.facts.as_ref().map(|_| name.clone())),
            Item::Allocation(allocation) => {
                self.allocations.insert(name.name.clone());
                self.mirrors.extend(allocation.spec.address.single().map(|address| address.to_string()));
            }
            Item::Mirror(_) => _ = self.mirrors.insert(name.name.clone()),
            Item::Node(_) => _ = self.nodes.insert(name.name.clone()),
            Item::Class(_)
            | Item::Pool(_)
            | Item::ServiceCidr(_)
            | Item::Namespace(_)
            | Item::StatefulSet(_)
            | Item::EgressPolicy(_) => {}
        }
    }

    /// Queues all that a change of one object can affect. `counts_pods` is whether the taints depend on the pods.
    pub fn push_change(
        &mut self,
        index: &Index,
        name: &Name,
        versions: [Option<Item>; 2],
        counts_pods: bool,
    ) -> Affected {
        let reaches_addresses = match versions {
            [Some(Item::Node(old)), Some(Item::Node(new))] => old.facts != new.facts,
            [Some(Item::Pod(old)), Some(Item::Pod(new))] => old.facts != new.facts,
            [Some(Item::Pod(pod)), None] | [None, Some(Item::Pod(pod))] => pod.facts.is_some(),
            _ => true,
        };
        let mut affected = Affected { addresses: reaches_addresses, taints: false };
        for item in versions.into_iter().flatten() {
            if reaches_addresses {
                self.push(name, item);
                self.push_dependents(index, name, item);
            }
            let node = match item {
                Item::Node(_) => Some(&name.name),
                Item::Pod(pod) if counts_pods => pod.load.as_ref().map(|(node, _)| node),
                Item::Claim(claim) if claim.is_block() => claim.holder().map(|holder| &holder.node_name),
                _ => None,
            };
            affected.taints |= node.is_some();
            self.nodes.extend(node.cloned());
        }
        affected
    }

    /// Queues the objects whose plans read this one.
    fn push_dependents(&mut self, index: &Index, name: &Name, item: Item) {
        match item {
            Item::Claim(_) => {
                self.allocations.extend(index.allocations_by_claim.get(name).iter().cloned());
                self.ipam_claims.extend(index.ipam_claims_by_claim.get(name).iter().cloned());
                self.push_users(index, name);
            }
            Item::Allocation(_) => self.claims.extend(index.claims_by_allocation.get(&name.name).iter().cloned()),
            Item::IpamClaim(ipam) => {
                self.push_claims_of(index, ipam.metadata.uid());
                backing_claims(&name.namespace, &name.name).iter().for_each(|claim| self.push_users(index, claim));
            }
            Item::Node(node) => {
                self.push_claims_of(index, &node.facts.uid);
                // The nodes' labels decide which roles confine a pod.
                self.pods.extend(index.gated_pods.iter().cloned());
            }
            Item::Pod(pod) => pod.facts.iter().for_each(|facts| self.push_used_by(index, facts)),
            Item::StatefulSet(set) => self.push_claims_of(index, &set.uid),
            Item::Class(_)
            | Item::Pool(_)
            | Item::Mirror(_)
            | Item::ServiceCidr(_)
            | Item::Namespace(_)
            | Item::EgressPolicy(_) => {}
        }
    }

    fn push_claims_of(&mut self, index: &Index, uid: &str) {
        self.claims.extend(index.claims_by_uid.get(uid).iter().cloned());
    }

    fn push_users(&mut self, index: &Index, claim: &Name) {
        self.pods.extend(index.users.get(claim).iter().map(|(pod, _)| Name::new(&claim.namespace, pod)));
    }

    fn push_used_by(&mut self, index: &Index, pod: &PodFacts) {
        self.push_claims_of(index, &pod.uid);
        for (claim, _) in pod.claims() {
            self.ipam_claims.extend(index.ipam_claims_by_claim.get(&claim).iter().cloned());
            self.claims.insert(claim);
        }
    }
}
