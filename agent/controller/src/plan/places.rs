//! Chooses the scope for the claims of a gated pod, which has no node to take it from.
//!
//! A place is a set of values for the roles that matter, which some node that the pod may run on has as labels.
//! Of the places that can serve all of the pod's claims, those with a ready node come first, and among them the one
//! with the fewest addresses for each node.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use berth_api::{
    crd::{Address, IPClaim, Purpose},
    demands::Demands,
    names::NODE_BLOCK_NAMESPACE,
};
use berth_ipam::scope::{self, Scope};
use berth_proto::{condition::State, list, reason::Reason};

use super::{
    binding::{belongs, class_of, node_selector},
    gates,
    placing::{Miss, Placer},
    view::View,
};
use crate::{
    facts::{NodeFacts, PodFacts},
    step::Meta,
};

/// Pods of one template ask the same, so the nodes are searched once for all of them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Question<'a> {
    demands: &'a Demands,
    /// The labels that its addresses need already.
    fixed: Scope,
    /// Those that its retained addresses need, and those that its claims name.
    preferred: Scope,
    /// The class, address and scope of each claim that has no allocation.
    claims: Vec<(&'a str, Option<Address>, &'a Scope)>,
}

#[derive(Default)]
struct Tally {
    nodes: usize,
    has_ready_node: bool,
    used: usize,
}

impl Tally {
    /// The better place is the lesser.
    fn rank(&self, other: &Self) -> Ordering {
        other.has_ready_node.cmp(&self.has_ready_node).then((self.used * other.nodes).cmp(&(other.used * self.nodes)))
    }
}

struct Options {
    /// Those that have not been found full.
    open: Vec<(Scope, Tally)>,
    /// If all are full, the claims are refused with this one's reason.
    last_resort: Option<Scope>,
}

pub struct Places<'a> {
    view: &'a View<'a>,
    /// By class.
    roles: BTreeMap<&'a str, BTreeSet<String>>,
    options: BTreeMap<Question<'a>, Options>,
    /// By the pod's UID, so that its claims agree.
    chosen: BTreeMap<&'a str, Result<Scope, Miss>>,
    /// How many claims have an address in each scope. Counted when first needed.
    used: Option<BTreeMap<&'a Scope, usize>>,
}

impl<'a> Places<'a> {
    pub fn new(view: &'a View<'a>) -> Self {
        let (roles, options, chosen, used) = Default::default();
        Self { view, roles, options, chosen, used }
    }

    /// Whether a role that the claim lacks could matter.
    pub fn matters(&mut self, class: &'a str, claim: &IPClaim) -> bool {
        self.roles(class).iter().any(|role| !claim.spec.scope.contains_key(role))
    }

    fn roles(&mut self, class: &'a str) -> &BTreeSet<String> {
        self.roles.entry(class).or_insert_with(|| self.view.roles(class))
    }

    pub fn choose(&mut self, placer: &mut Placer<'a>, pod: &'a PodFacts) -> Result<Scope, Miss> {
        if let Some(chosen) = self.chosen.get(pod.uid.as_str()) {
            return chosen.clone();
        }
        let chosen = self.search(placer, pod);
        self.chosen.insert(&pod.uid, chosen.clone());
        chosen
    }

    fn search(&mut self, placer: &mut Placer<'a>, pod: &'a PodFacts) -> Result<Scope, Miss> {
        let (view, gate) = (self.view, pod.gate.as_ref().ok_or(Miss::Wait(None))?);
        let (fixed, preferred, claims) = Default::default();
        let mut question = Question { demands: &gate.demands, fixed, preferred, claims };
        let (mut roles, mut unplaced) = (BTreeSet::new(), Vec::new());
        for claim in gates::claims_of(view, pod).map_err(|_| Miss::Wait(None))? {
            let allocations = view.allocations_of(claim);
            if let Some(status) = claim.status.as_ref().filter(|status| status.address.is_some()) {
                question.fixed.extend(gates::valid_on(view, status));
            } else if let Some(own) = allocations.iter().find(|it| belongs(it, claim)) {
                question.fixed.extend(node_selector(view, claim, own));
            } else if let Ok(class) = class_of(view, claim).map(|class| class.metadata.name()) {
                let scopes = allocations.iter().map(|kept| &kept.spec.scope).chain([&claim.spec.scope]);
                question.preferred.extend(scopes.flat_map(|scope| view.of_nodes(scope)));
                roles.extend(self.roles(class).iter().filter(|role| !claim.spec.scope.contains_key(*role)).cloned());
                question.claims.push((class, claim.spec.address, &claim.spec.scope));
                unplaced.push((class, claim));
            }
        }
        let has_room = |place: &Scope| {
            let is_kept = |claim| {
                view.allocations_of(claim).iter().any(|it| scope::includes(place, &project(&it.spec.scope, &roles)))
            };
            placer.could_serve(
                unplaced.iter().filter(|(_, claim)| !is_kept(claim)).map(|(class, claim)| (*class, &claim.spec)),
                place,
            )
        };
        let mut options = self.options.remove(&question).unwrap_or_else(|| self.survey(&question, &roles));
        let chosen = options.pick(has_room).ok_or_else(|| no_node(&question, &roles));
        self.options.insert(question, options);
        Ok(chosen?)
    }

    fn survey(&mut self, question: &Question, roles: &BTreeSet<String>) -> Options {
        let (world, demands) = (self.view.world, question.demands);
        let project = |labels: &Scope| project(labels, roles);
        let fitting = world.nodes.entries().filter(|(name, node)| {
            scope::includes(&node.labels, &question.fixed) && demands.selects(name, &node.labels)
        });
        let barred = |node: &NodeFacts| node.taints.iter().any(|it| !it.is_passing() && !demands.tolerates(it));
        let mut nodes: Vec<_> = fitting.map(|(_, node)| node).filter(|node| !barred(node)).collect();
        // A retained address is given up only if the pod cannot run where it is valid.
        let is_preferred = |node: &&NodeFacts| scope::includes(&node.labels, &question.preferred);
        if nodes.iter().any(is_preferred) {
            nodes.retain(is_preferred);
        }
        let mut places = BTreeMap::<Scope, Tally>::new();
        for node in nodes {
            let tally = places.entry(project(&node.labels)).or_default();
            tally.nodes += 1;
            tally.has_ready_node |= node.taints.iter().all(|taint| demands.tolerates(taint));
        }
        // With no such node yet, as when a group scales from zero, the pod may name its place in full.
        let named = project(&demands.node_selector.clone().into_iter().chain(question.fixed.clone()).collect());
        if places.is_empty() && named.len() == roles.len() && scope::includes(&named, &project(&demands.node_selector))
        {
            places.insert(named, Tally { nodes: 1, ..Tally::default() });
        }
        for (scope, count) in self.used() {
            places.entry(project(scope)).and_modify(|tally| tally.used += count);
        }
        Options {
            last_resort: places.keys().max_by_key(|labels| labels.len()).cloned(),
            open: places.into_iter().collect(),
        }
    }

    fn used(&mut self) -> &BTreeMap<&'a Scope, usize> {
        self.used.get_or_insert_with(|| {
            let mut used = BTreeMap::new();
            for spec in self.view.world.allocations.all().map(|it| &it.spec).filter(|it| it.purpose == Purpose::Claim) {
                // Node blocks would drown the pods' addresses.
                let is_block = spec.address.single().is_none()
                    && spec.claim.as_ref().is_some_and(|it| it.namespace == NODE_BLOCK_NAMESPACE);
                *used.entry(&spec.scope).or_default() += usize::from(!is_block);
            }
            used
        })
    }
}

impl Options {
    fn pick(&mut self, mut has_room: impl FnMut(&Scope) -> bool) -> Option<Scope> {
        while let Some(at) = (0..self.open.len()).min_by(|a, b| self.open[*a].1.rank(&self.open[*b].1)) {
            let (labels, tally) = &mut self.open[at];
            if has_room(labels) {
                tally.used += 1;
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

fn no_node(question: &Question, roles: &BTreeSet<String>) -> State {
    let within = match question.fixed.is_empty() {
        true => String::new(),
        false => format!(" and has {}, as its other claims need", scope::show(&question.fixed)),
    };
    let why = format!(
        "{} must come from a node's labels, but no node suits the pod's selector, affinity and tolerations{within}",
        list(roles)
    );
    State::no(Reason::NoMatchingNode, why)
}
