//! The lookups that a plan needs, kept up to date object by object.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_api::{
    crd::{IPAllocation, IPClaim, IPClass, IPPool, Purpose},
    node_network::Role,
    objects::MetadataExt,
    watch::Name,
};
use berth_ipam::{
    class::{self, Shape},
    scope::Scope,
};
use berth_proto::{condition::State, net::Family};
use ipnet::IpNet;
use jiff::Timestamp;

use super::{
    collections::{Counter, Edit, MultiMap},
    facts::{CachedPod, Load, NodeFacts, backing_claims, generated_for},
    objects::{Item, Objects},
    pool_usage::{PoolUsage, unreadable_ancestor},
    ranges::Ranges,
};

/// Whose a range is that berth does not give out, with the name of that object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Foreign {
    ServiceCidr(String),
    PodCidr(String),
    NodeAddress(String),
}

/// A `String` is the name of an object that has no namespace.
#[derive(Debug, Default, PartialEq)]
pub struct Index {
    /// Each class with what it inherits.
    pub shapes: BTreeMap<String, Result<Shape, State>>,
    pub pools: BTreeMap<String, PoolUsage>,
    pub foreign_ranges: Ranges<Foreign>,
    /// What the nodes' own networks need.
    pub node_networks: Counter<(IpAddr, Role)>,
    /// Allocations that fit no pool, as after a pool was removed by force.
    pub stray_allocations: Ranges<String>,

    /// Those that have no address and are not being deleted.
    pub unbound_claims: BTreeSet<Name>,
    /// By the UIDs that a claim depends on: its holder's Node, its block's Node and what it was generated for.
    pub claims_by_uid: MultiMap<String, Name>,
    pub claims_by_allocation: MultiMap<String, Name>,
    /// By claim: the pods that use it and have not ended, each with whether the claim backs the pod's IPAMClaim.
    pub users: MultiMap<Name, (String, bool)>,
    /// By the name of a claim that may back it.
    pub ipam_claims_by_claim: MultiMap<Name, Name>,
    pub gated_pods: BTreeSet<Name>,

    /// By the claim that an allocation names, which may be an earlier claim of that name.
    pub allocations_by_claim: MultiMap<Name, String>,
    /// Only those of single addresses.
    pub allocations_by_address: MultiMap<IpAddr, String>,
    pub allocations_by_carved_pool: MultiMap<String, String>,
    pub allocations_by_expiry: MultiMap<Timestamp, String>,
    /// How many allocations for claims each scope has, and how many bound node blocks.
    pub allocations_in_scope: Counter<Scope>,
    pub blocks_in_scope: Counter<Scope>,

    pub nodes_by_uid: MultiMap<String, String>,
    /// The keys of all nodes' labels.
    pub node_labels: Counter<String>,
    pub blocks_by_node: MultiMap<String, IpNet>,
    pods_on_node: Counter<String>,
    requests_on_node: Counter<String>,
}

impl Index {
    pub fn build(objects: &Objects) -> Self {
        let declared = objects.classes.all().map(|class| (class.metadata.name(), declared_shape(class))).collect();
        let mut index = Self::default();
        let unreadable = objects.classes.unreadable.iter().map(|it| it.name.as_str());
        for name in objects.classes.all().map(|class| class.metadata.name()).chain(unreadable) {
            let fault = unreadable_ancestor(objects, &declared, name);
            index.shapes.insert(name.into(), fault.map_or_else(|| class::resolve(name, &declared), Err));
        }
        for pool in objects.pools.all() {
            index.pools.insert(pool.metadata.name().into(), PoolUsage::new(objects, &declared, pool));
        }
        objects.for_each(|name, item| index.edit(Edit::Add, name, item));
        index
    }

    /// Whether a change is to something that all else depends on: a class or a pool, other than its status.
    /// Such changes are rare, so they are met by building the index again and planning every object.
    pub fn is_outdated_by(old: Option<Item>, new: Option<Item>) -> bool {
        fn class(IPClass { metadata, spec, .. }: &IPClass) -> impl PartialEq {
            (spec, &metadata.annotations, &metadata.creation_timestamp)
        }
        fn pool(IPPool { metadata, spec, status }: &IPPool) -> impl PartialEq {
            let size = status.as_ref().and_then(|it| Some((it.allocation_length?, &it.unique_within)));
            (spec, size, &metadata.uid, &metadata.owner_references, metadata.is_deleting())
        }
        match (old, new) {
            (Some(Item::Class(old)), Some(Item::Class(new))) => class(old) != class(new),
            (Some(Item::Pool(old)), Some(Item::Pool(new))) => pool(old) != pool(new),
            _ => matches!(old.or(new), Some(Item::Class(_) | Item::Pool(_))),
        }
    }

    pub fn load(&self, node: &str) -> Load {
        Load { pods: self.pods_on_node.get(node), requests: self.requests_on_node.get(node) }
    }

    pub fn edit(&mut self, edit: Edit, name: &Name, item: Item) {
        match item {
            Item::Claim(claim) => self.edit_claim(edit, name, claim),
            Item::Allocation(allocation) => self.edit_allocation(edit, &name.name, allocation),
            Item::IpamClaim(_) => {
                for claim in backing_claims(&name.namespace, &name.name) {
                    self.ipam_claims_by_claim.edit(edit, claim, name.clone());
                }
            }
            Item::ServiceCidr(ranges) => {
                for net in &ranges.0 {
                    self.foreign_ranges.edit(edit, *net, Foreign::ServiceCidr(name.name.clone()));
                }
            }
            Item::Node(node) => self.edit_node(edit, &name.name, &node.facts),
            Item::Pod(pod) => self.edit_pod(edit, name, pod),
            Item::Class(_)
            | Item::Pool(_)
            | Item::Mirror(_)
            | Item::Namespace(_)
            | Item::StatefulSet(_)
            | Item::EgressPolicy(_) => {}
        }
    }

    fn edit_claim(&mut self, edit: Edit, name: &Name, claim: &IPClaim) {
        let holder = claim.holder().map(|holder| holder.node_uid.as_str());
        for uid in [holder, claim.block_of(), generated_for(claim).map(|it| it.uid.as_str())].into_iter().flatten() {
            self.claims_by_uid.edit(edit, uid.into(), name.clone());
        }
        let Some((status, address)) = claim.status.as_ref().zip(claim.address()) else {
            if !claim.metadata.is_deleting() {
                edit.apply(&mut self.unbound_claims, name.clone());
            }
            return;
        };
        if let Some(allocation) = &status.allocation {
            self.claims_by_allocation.edit(edit, allocation.clone(), name.clone());
        }
        // A claim keeps its address even if someone deletes the allocation.
        if let Some(pool) = status.pool.as_ref().and_then(|pool| self.pools.get_mut(pool)) {
            pool.edit(edit, address, &status.scope);
        }
        if claim.is_block() {
            self.blocks_in_scope.edit(edit, &status.scope);
            if let Some(holder) = &status.holder {
                self.blocks_by_node.edit(edit, holder.node_name.clone(), address.0);
            }
        }
    }

    fn edit_allocation(&mut self, edit: Edit, name: &str, IPAllocation { spec, .. }: &IPAllocation) {
        match (spec.purpose, self.pools.get_mut(&spec.pool)) {
            (Purpose::Reservation, Some(pool)) => edit.apply(&mut pool.reservations, name.into()),
            (Purpose::Reservation, None) => {}
            (Purpose::Claim | Purpose::PoolCarve, pool) => {
                let fits = pool.is_some_and(|pool| {
                    edit.apply(&mut pool.allocations, name.into());
                    pool.edit(edit, spec.address, &spec.scope)
                });
                if !fits {
                    self.stray_allocations.edit(edit, spec.address.0, name.into());
                }
            }
        }
        if spec.purpose == Purpose::Claim {
            self.allocations_in_scope.edit(edit, &spec.scope);
        }
        if let Some(claim) = &spec.claim {
            self.allocations_by_claim.edit(edit, Name::new(&claim.namespace, &claim.name), name.into());
        }
        if let Some(address) = spec.address.single() {
            self.allocations_by_address.edit(edit, address, name.into());
        }
        if let Some(pool) = &spec.carved_pool {
            self.allocations_by_carved_pool.edit(edit, pool.clone(), name.into());
        }
        if let Some(until) = spec.retained.and_then(|retention| retention.until) {
            self.allocations_by_expiry.edit(edit, until, name.into());
        }
    }

    fn edit_node(&mut self, edit: Edit, name: &str, node: &NodeFacts) {
        self.nodes_by_uid.edit(edit, node.uid.clone(), name.into());
        for key in node.labels.keys() {
            self.node_labels.edit(edit, key);
        }
        for (role, address) in &node.network.0 {
            self.node_networks.edit(edit, &(*address, *role));
        }
        for net in &node.pod_cidrs {
            self.foreign_ranges.edit(edit, *net, Foreign::PodCidr(name.into()));
        }
        for net in &node.addresses {
            self.foreign_ranges.edit(edit, *net, Foreign::NodeAddress(name.into()));
        }
    }

    fn edit_pod(&mut self, edit: Edit, name: &Name, pod: &CachedPod) {
        if let Some((node, load)) = &pod.load {
            if load.pods > 0 {
                self.pods_on_node.edit(edit, node);
            }
            if load.requests > 0 {
                self.requests_on_node.edit(edit, node);
            }
        }
        let Some(facts) = &pod.facts else { return };
        if facts.gate.is_some() {
            edit.apply(&mut self.gated_pods, name.clone());
        }
        for (claim, is_indirect) in facts.claims().filter(|_| !facts.has_ended) {
            self.users.edit(edit, claim, (name.name.clone(), is_indirect));
        }
    }
}

fn declared_shape(IPClass { spec, .. }: &IPClass) -> Shape {
    let family = Family::from(spec.ip_family);
    Shape {
        family,
        length: spec.prefix_length.unwrap_or(family.pick(32, 128)),
        parent: spec.parent_class_name.clone(),
        pool_per: spec.pool_per.iter().cloned().collect(),
        unique_within: spec.unique_within.iter().cloned().collect(),
    }
}
