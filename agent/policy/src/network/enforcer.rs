//! Follows the policies and the directory, and says what the kernel must change.
//!
//! The kernel gets only the chains and sets that this node's pods use. A pod that comes or goes elsewhere changes
//! only the members of sets.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
};

use berth_proto::{
    kernel::note,
    net::Family,
    network_policy::{Direction, Isolation},
};

use super::{
    directory::{Directory, Handover, KnownNode, KnownPod, Owner},
    labels::Labels,
    model::{ContainerPort, Policy, Profile, Workload},
    plan::Plan,
    policies::Policies,
    program::{Delta, Id, Region},
    sets::{Contents, SetSpec},
};

/// A pod of this node.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    Known {
        profile: &'a Profile,
        addresses: &'a [IpAddr],
    },
    /// Its labels are unknown, so ingress and egress are closed where this is true.
    Unknown([bool; 2]),
}

/// The lists that a pod's rules draw their members from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub pods: bool,
    pub nodes: bool,
}

impl Needs {
    pub fn and(self, other: Self) -> Self {
        Self { pods: self.pods || other.pods, nodes: self.nodes || other.nodes }
    }
}

/// All that decides a [`Plan`]. The policies are given by their places in memory, which their group keeps taken.
type GroupKey = (Direction, Vec<usize>, Box<[ContainerPort]>, Vec<Family>);

/// One direction of all the pods that have the same policies.
#[derive(Debug)]
struct Group {
    policies: Vec<Arc<Policy>>,
    plan: Plan,
    needs: Needs,
}

#[derive(Debug, Default)]
pub struct Enforcer {
    pub policies: Policies,
    directory: Directory,
    groups: BTreeMap<GroupKey, Arc<Group>>,
    interfaces: BTreeMap<String, [Option<Arc<Group>>; 2]>,
    /// By the name of a pod that has no veth yet.
    expected: BTreeMap<String, [Option<Arc<Group>>; 2]>,
    /// What the kernel has been told of.
    chains: BTreeSet<Id>,
    sets: BTreeMap<Id, Arc<SetSpec>>,
    /// Whether a group has got its first pod, so that its chains and sets may be missing.
    has_new_groups: bool,
    delta: Delta,
}

impl Enforcer {
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Whether the pod's address has rights, which its next owner must not inherit.
    pub fn is_peer(&self, pod: &Profile) -> bool {
        self.policies.single_out(Some(self.directory.workload(pod)))
    }

    /// None deletes the pod. Returns whether it was known, and has other labels now.
    pub fn set_pod(&mut self, name: &str, pod: Option<KnownPod>) -> bool {
        let old = self.directory.pod(name);
        if old == pod.as_ref() {
            return false;
        }
        let is_relabelled = old.zip(pod.as_ref()).is_some_and(|(old, new)| old.profile != new.profile);
        let handovers = self.directory.set_pod(name, pod);
        self.follow(handovers);
        is_relabelled
    }

    /// Says who has an address of this node. With None, the API decides again.
    pub fn set_local(&mut self, address: IpAddr, owner: Option<Owner>) {
        let handovers = self.directory.set_local(address, owner);
        self.follow(handovers);
    }

    fn follow(&mut self, handovers: Vec<Handover>) {
        for (address, profiles) in handovers {
            let pods = profiles.each_ref().map(|profile| profile.as_ref().map(|it| self.directory.workload(it)));
            for (id, spec) in &self.sets {
                note_members(&mut self.delta, *id, pods.map(|pod| spec.members_for(pod, address)));
            }
        }
    }

    /// Returns whether anything changed.
    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) -> bool {
        let old = self.directory.set_namespace(name, labels.clone());
        for (profile, addresses) in self.directory.in_namespace(name).filter(|_| old != labels) {
            let pods = [&old, &labels].map(|labels| Some(Workload { profile, namespace_labels: labels.as_ref() }));
            for (id, spec) in self.sets.iter().filter(|(_, spec)| pods.iter().any(|pod| spec.selects(*pod))) {
                for &address in addresses {
                    note_members(&mut self.delta, *id, pods.map(|pod| spec.members_for(pod, address)));
                }
            }
        }
        old != labels
    }

    pub fn set_node(&mut self, name: &str, node: Option<KnownNode>) {
        if self.directory.nodes.get(name) == node.as_ref() {
            return;
        }
        let of_nodes = self.sets.iter().filter(|(_, spec)| matches!(spec.contents, Contents::Nodes(_)));
        let before: Vec<_> = of_nodes.map(|(id, spec)| (id, spec, spec.members(&self.directory))).collect();
        self.directory.nodes.remove(name);
        self.directory.nodes.extend(node.map(|node| (name.into(), node)));
        for (id, spec, old) in before {
            note_members(&mut self.delta, *id, [old, spec.members(&self.directory)]);
        }
    }

    /// Gives a veth the rules of its pod, and returns what they need. If `listed` lacks any of that, the veth keeps
    /// the rules that it has, and the second value is None.
    pub fn assign(&mut self, interface: &str, subject: Subject, listed: Needs) -> (Needs, Option<Isolation>) {
        let groups = Direction::BOTH.map(|direction| self.group(subject, direction));
        let needs = needs_of(&groups);
        if needs.and(listed) != listed {
            return (needs, None);
        }
        let policies = groups.each_ref().map(|group| group.as_ref().map_or(&[][..], |it| &it.policies));
        let isolation = Isolation::of(policies[0], policies[1]);
        self.set_groups(interface, groups);
        (needs, Some(isolation))
    }

    /// Has the chains and sets of a pod made ahead of its ADD, if `listed` has all that they need. Returns that.
    pub fn expect(&mut self, pod: &str, subject: Option<Subject>, listed: Needs) -> Needs {
        let groups = Direction::BOTH.map(|direction| self.group(subject?, direction));
        let needs = needs_of(&groups);
        self.expected.remove(pod);
        if needs.and(listed) == listed && groups.iter().any(Option::is_some) {
            self.note_new(&groups);
            self.expected.insert(pod.into(), groups);
        }
        needs
    }

    fn note_new(&mut self, groups: &[Option<Arc<Group>>; 2]) {
        self.has_new_groups |= starts(groups).iter().flatten().any(|id| !self.chains.contains(id));
    }

    pub fn remove(&mut self, interface: &str) {
        self.set_groups(interface, [None, None]);
    }

    fn set_groups(&mut self, interface: &str, groups: [Option<Arc<Group>>; 2]) {
        let old = self.interfaces.remove(interface).unwrap_or_default();
        if starts(&old) != starts(&groups) {
            self.note_new(&groups);
            self.delta.interfaces.insert(interface.into(), starts(&groups));
        }
        if groups.iter().any(Option::is_some) {
            self.interfaces.insert(interface.into(), groups);
        }
    }

    fn group(&mut self, subject: Subject, direction: Direction) -> Option<Arc<Group>> {
        let Subject::Known { profile, addresses } = subject else {
            let closed = || Group { policies: Vec::new(), plan: Plan::closed(direction), needs: Needs::default() };
            let is_closed = matches!(subject, Subject::Unknown(closed) if closed[direction as usize]);
            let key = (direction, Vec::new(), Box::default(), Vec::new());
            return is_closed.then(|| self.groups.entry(key).or_insert_with(|| closed().into()).clone());
        };
        let policies = self.policies.selecting(self.directory.workload(profile), direction);
        policies.first()?;
        let families: Vec<_> = Family::BOTH.into_iter().filter(|it| addresses.iter().any(|own| it.has(*own))).collect();
        let places = policies.iter().map(|policy| Arc::as_ptr(policy).addr()).collect();
        let key = (direction, places, direction.pick(profile.ports.clone(), Box::default()), families.clone());
        let group = self.groups.entry(key).or_insert_with(|| {
            let plan = Plan::new(&policies, direction, profile, &families);
            let has = |wanted: fn(&Contents) -> bool| plan.sets.values().any(|spec| wanted(&spec.contents));
            let (pods, nodes) = (has(|it| matches!(it, Contents::Pods(_))), has(|it| matches!(it, Contents::Nodes(_))));
            Group { policies, needs: Needs { pods, nodes }, plan }.into()
        });
        Some(group.clone())
    }

    /// Makes the next delta hold everything, for a kernel that has nothing or something unknown.
    pub fn start_afresh(&mut self) {
        (self.chains, self.sets, self.has_new_groups) = (BTreeSet::new(), BTreeMap::new(), true);
        let interfaces = self.interfaces.iter().map(|(name, groups)| (name.clone(), starts(groups))).collect();
        self.delta = Delta { interfaces, ..Delta::default() };
    }

    /// All that has changed since the last call.
    pub fn take_delta(&mut self) -> Delta {
        let (mut delta, groups) = (mem::take(&mut self.delta), self.groups.len());
        self.groups.retain(|_, group| Arc::strong_count(group) > 1);
        if mem::take(&mut self.has_new_groups) || self.groups.len() < groups {
            let plans = || self.groups.values().map(|group| &group.plan);
            let chains: BTreeMap<_, _> = plans().flat_map(|plan| &plan.chains).map(|(id, it)| (*id, it)).collect();
            let new_chains = chains.iter().filter(|(id, _)| !self.chains.contains(id));
            delta.new_chains = new_chains.map(|(id, chain)| (*id, (*chain).clone())).collect();
            delta.old_chains = self.chains.iter().filter(|id| !chains.contains_key(id)).copied().collect();
            self.chains = chains.into_keys().collect();

            let sets: BTreeMap<_, _> = plans().flat_map(|plan| &plan.sets).map(|(id, it)| (*id, it.clone())).collect();
            let new_sets = sets.iter().filter(|(id, _)| !self.sets.contains_key(id));
            delta.new_sets = new_sets.map(|(id, spec)| (*id, spec.shape(), spec.members(&self.directory))).collect();
            delta.old_sets = self.sets.keys().filter(|id| !sets.contains_key(id)).copied().collect();
            self.sets = sets;
        }
        delta.members.retain(|id, changes| !changes.is_empty() && self.sets.contains_key(id));
        delta
    }
}

fn needs_of(groups: &[Option<Arc<Group>>; 2]) -> Needs {
    groups.iter().flatten().fold(Needs::default(), |all, group| all.and(group.needs))
}

fn starts(groups: &[Option<Arc<Group>>; 2]) -> [Option<Id>; 2] {
    groups.each_ref().map(|group| group.as_ref()?.plan.start())
}

/// Takes the members before and after a change, each in order.
fn note_members(delta: &mut Delta, set: Id, [old, new]: [Vec<Region>; 2]) {
    for (these, those, add) in [(&old, &new, false), (&new, &old, true)] {
        for region in these.iter().filter(|region| those.binary_search(region).is_err()) {
            note(delta.members.entry(set).or_default(), *region, add);
        }
    }
}
