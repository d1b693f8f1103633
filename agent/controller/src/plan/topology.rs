//! Chooses the scope for the claims of a gated pod, which has no node to take it from.
//!
//! A domain, such as `rack=a`, has a value for each role that matters, from the labels of a node that suits the pod.
//! Of the domains that can serve all of the pod's claims, those with a ready node come first, and among them the one
//! with the fewest addresses for each node.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use berth_api::{
    crd::{Address, IPClaim},
    demands::Demands,
    objects::MetadataExt,
};
use berth_ipam::scope::{self, Scope};
use berth_proto::{condition::State, list, reason::Reason};

use super::{
    allocator::{Allocator, Obstacle},
    gates,
    resolve::{belongs, class_of, node_selector},
    snapshot::Snapshot,
};
use crate::cache::facts::{NodeFacts, PodFacts};

/// Pods of one template ask the same, so the nodes are searched once for all of them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Query<'a> {
    demands: &'a Demands,
    /// The labels that its addresses need already.
    fixed: Scope,
    /// Those that its retained addresses need, and those that its claims name.
    preferred: Scope,
    /// The class, address and scope of each claim that has no allocation.
    claims: Vec<(&'a str, Option<Address>, &'a Scope)>,
}

#[derive(Default)]
struct DomainUsage {
    nodes: usize,
    has_ready_node: bool,
    used: usize,
}

impl DomainUsage {
    /// The better domain is the lesser.
    fn rank(&self, other: &Self) -> Ordering {
        other.has_ready_node.cmp(&self.has_ready_node).then((self.used * other.nodes).cmp(&(other.used * self.nodes)))
    }
}

struct Candidates {
    /// Those that have not been found full.
    open: Vec<(Scope, DomainUsage)>,
    /// If all are full, the claims are refused with this one's reason.
    last_resort: Option<Scope>,
}

pub struct Topology<'a> {
    snapshot: &'a Snapshot<'a>,
    /// By class.
    roles: BTreeMap<&'a str, BTreeSet<String>>,
    candidates: BTreeMap<Query<'a>, Candidates>,
    /// By the pod's UID, so that its claims agree.
    chosen: BTreeMap<&'a str, Result<Scope, Obstacle>>,
}

impl<'a> Topology<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>) -> Self {
        let (roles, candidates, chosen) = Default::default();
        Self { snapshot, roles, candidates, chosen }
    }

    /// Whether a role that the claim lacks could matter.
    pub fn matters(&mut self, class: &'a str, claim: &IPClaim) -> bool {
        self.roles(class).iter().any(|role| !claim.spec.scope.contains_key(role))
    }

    fn roles(&mut self, class: &'a str) -> &BTreeSet<String> {
        self.roles.entry(class).or_insert_with(|| self.snapshot.roles(class))
    }

    pub fn choose(&mut self, allocator: &mut Allocator<'a>, pod: &'a PodFacts) -> Result<Scope, Obstacle> {
        if let Some(chosen) = self.chosen.get(pod.uid.as_str()) {
            return chosen.clone();
        }
        let chosen = self.search(allocator, pod);
        self.chosen.insert(&pod.uid, chosen.clone());
        chosen
    }

    fn search(&mut self, allocator: &mut Allocator<'a>, pod: &'a PodFacts) -> Result<Scope, Obstacle> {
        let (snapshot, gate) = (self.snapshot, pod.gate.as_ref().ok_or(Obstacle::Wait(None))?);
        let (fixed, preferred, claims) = Default::default();
        let mut query = Query { demands: &gate.demands, fixed, preferred, claims };
        let (mut roles, mut unallocated) = (BTreeSet::new(), Vec::new());
        for claim in gates::claims_of(snapshot, pod).map_err(|_| Obstacle::Wait(None))? {
            let allocations = snapshot.allocations_of(claim);
            if let Some(status) = claim.status.as_ref().filter(|status| status.address.is_some()) {
                query.fixed.extend(gates::valid_on(snapshot, status));
            } else if let Some(own) = allocations.iter().find(|it| belongs(it, claim)) {
                query.fixed.extend(node_selector(snapshot, claim, own));
            } else if let Ok(class) = class_of(snapshot, claim).map(|class| class.metadata.name()) {
                let scopes = allocations.iter().map(|kept| &kept.spec.scope).chain([&claim.spec.scope]);
                query.preferred.extend(scopes.flat_map(|scope| snapshot.node_roles(scope)));
                roles.extend(self.roles(class).iter().filter(|role| !claim.spec.scope.contains_key(*role)).cloned());
                query.claims.push((class, claim.spec.address, &claim.spec.scope));
                unallocated.push((class, claim));
            }
        }
        let has_room = |domain: &Scope| {
            let is_kept = |claim| {
                snapshot
                    .allocations_of(claim)
                    .iter()
                    .any(|it| scope::includes(domain, &project(&it.spec.scope, &roles)))
            };
            allocator.could_serve(
                unallocated.iter().filter(|(_, claim)| !is_kept(claim)).map(|(class, claim)| (*class, &claim.spec)),
                domain,
            )
        };
        let mut candidates = self.candidates.remove(&query).unwrap_or_else(|| self.find_candidates(&query, &roles));
        let chosen = candidates.pick(has_room).ok_or_else(|| no_node(&query, &roles));
        self.candidates.insert(query, candidates);
        Ok(chosen?)
    }

    fn find_candidates(&self, query: &Query, roles: &BTreeSet<String>) -> Candidates {
        let (objects, demands) = (self.snapshot.objects, query.demands);
        let project = |labels: &Scope| project(labels, roles);
        let fitting = objects.nodes.entries().map(|(name, node)| (name, &node.facts)).filter(|(name, node)| {
            scope::includes(&node.labels, &query.fixed) && demands.selects(&name.name, &node.labels)
        });
        let barred = |node: &NodeFacts| node.taints.iter().any(|it| !it.is_passing() && !demands.tolerates(it));
        let mut nodes: Vec<_> = fitting.map(|(_, node)| node).filter(|node| !barred(node)).collect();
        // A retained address is given up only if the pod cannot run where it is valid.
        let is_preferred = |node: &&NodeFacts| scope::includes(&node.labels, &query.preferred);
        if nodes.iter().any(is_preferred) {
            nodes.retain(is_preferred);
        }
        let mut domains = BTreeMap::<Scope, DomainUsage>::new();
        for node in nodes {
            let usage = domains.entry(project(&node.labels)).or_default();
            usage.nodes += 1;
            usage.has_ready_node |= node.taints.iter().all(|taint| demands.tolerates(taint));
        }
        // With no such node yet, as when a group scales from zero, the pod may name its domain in full.
        let named = project(&demands.node_selector.clone().into_iter().chain(query.fixed.clone()).collect());
        if domains.is_empty() && named.len() == roles.len() && scope::includes(&named, &project(&demands.node_selector))
        {
            domains.insert(named, DomainUsage { nodes: 1, ..DomainUsage::default() });
        }
        let index = self.snapshot.index;
        for scope in index.allocations_in_scope.keys() {
            // Node blocks would drown the pods' addresses.
            let count = index.allocations_in_scope.get(scope).saturating_sub(index.blocks_in_scope.get(scope));
            domains.entry(project(scope)).and_modify(|usage| usage.used += count);
        }
        Candidates {
            last_resort: domains.keys().max_by_key(|labels| labels.len()).cloned(),
            open: domains.into_iter().collect(),
        }
    }
}

impl Candidates {
    fn pick(&mut self, mut has_room: impl FnMut(&Scope) -> bool) -> Option<Scope> {
        while let Some(at) = (0..self.open.len()).min_by(|a, b| self.open[*a].1.rank(&self.open[*b].1)) {
            let (labels, usage) = &mut self.open[at];
            if has_room(labels) {
                usage.used += 1;
                return Some(labels.clone());
            }
            self.open.remove(at);
        }
        self.last_resort.clone()
    }
}

/// The values that `labels` has for `roles`.
fn project(labels: &Scope, roles: &BTreeSet<String>) -> Scope {
    roles.iter().filter_map(|role| Some((role.clone(), labels.get(role)?.clone()))).collect()
}

fn no_node(query: &Query, roles: &BTreeSet<String>) -> State {
    let within = match query.fixed.is_empty() {
        true => String::new(),
        false => format!(" and has {}, as its other claims need", scope::show(&query.fixed)),
    };
    let why = format!(
        "the scope's {} must come from a node's labels, but no node suits the pod's selector, affinity and \
         tolerations{within}",
        list(roles)
    );
    State::no(Reason::NoMatchingNode, why)
}
