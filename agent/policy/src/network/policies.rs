//! All the policies of the cluster.

use std::{collections::BTreeMap, sync::Arc};

use berth_proto::network_policy::Direction;

use super::model::{Peer, Policy, Rule, Workload};

/// By namespace, which is empty for the ClusterNetworkPolicies, and then by name.
#[derive(Debug, Default)]
pub struct Policies(BTreeMap<String, BTreeMap<String, Arc<Policy>>>);

impl Policies {
    /// None deletes it. Returns whether anything changed.
    pub fn set(&mut self, namespace: &str, name: &str, policy: Option<Policy>) -> bool {
        let named = self.0.entry(namespace.into()).or_default();
        let is_new = named.get(name).map(Arc::as_ref) != policy.as_ref();
        match policy {
            Some(policy) if is_new => _ = named.insert(name.into(), policy.into()),
            Some(_) => {}
            None => _ = named.remove(name),
        }
        if named.is_empty() {
            self.0.remove(namespace);
        }
        is_new
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub(super) fn of(&self, namespace: &str) -> impl Iterator<Item = &Arc<Policy>> {
        self.0.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    /// Each one's namespace and name.
    pub fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().map(|policy| (&*policy.namespace, &*policy.name))
    }

    pub fn count(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn has_cluster_policies(&self) -> bool {
        self.0.contains_key("")
    }

    /// What berth cannot enforce as written, one line for each policy.
    pub fn flaws(&self) -> impl Iterator<Item = String> {
        self.all().filter_map(|policy| Some(format!("{policy}: {}", policy.flaw.as_ref()?)))
    }

    /// Those that have a say over the pod in this direction, in the order in which they decide.
    pub(super) fn selecting(&self, pod: Workload, direction: Direction) -> Vec<Arc<Policy>> {
        let own = self.of(&pod.profile.namespace).filter(|_| !pod.profile.namespace.is_empty());
        let selects = |policy: &&Arc<Policy>| policy.rules(direction).is_some() && policy.subject.matches(pod);
        let mut found: Vec<_> = self.of("").chain(own).filter(selects).cloned().collect();
        // The sort is stable, so ties go by name.
        found.sort_by_key(|policy| (policy.tier, policy.priority));
        found
    }

    /// Whether some rule treats the pod's address in a way of its own. With None, whether any pod's could be.
    pub(super) fn single_out(&self, pod: Option<Workload>) -> bool {
        let by_label = |peer: &Peer| matches!(peer, Peer::Pods(selector) if pod.is_none_or(|it| selector.matches(it)));
        let by_port = |rule: &Rule| {
            let mut names = rule.ports.iter().flat_map(|ports| &ports.named);
            names.any(|(name, _)| pod.is_none_or(|it| it.profile.ports.iter().any(|port| *port.name == **name)))
        };
        self.all().any(|policy| {
            policy.rules.iter().flatten().flatten().any(|rule| rule.peers.iter().any(by_label))
                || policy.rules(Direction::Egress).into_iter().flatten().any(by_port)
        })
    }
}
