//! Which pods a policy could select, going by their namespace alone.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{directory::Directory, model::Policy, policies::Policies};

/// It is stored, so that an agent which starts without the API server knows which pods must wait.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Coverage {
    /// Whether ingress and egress may be restricted, for each namespace that differs from `elsewhere`.
    namespaces: BTreeMap<String, [bool; 2]>,
    elsewhere: [bool; 2],
    /// Whether a rule picks pods as its peers, so that an address can carry rights.
    pub has_pod_peers: bool,
}

fn directions<'a>(policies: impl Iterator<Item = &'a Policy>) -> [bool; 2] {
    policies.map(Policy::directions).fold([false; 2], |[a, b], [c, d]| [a || c, b || d])
}

impl Coverage {
    pub fn of(policies: &Policies, directory: &Directory) -> Self {
        let cluster_wide = || policies.of("").map(|policy| &**policy);
        let elsewhere = directions(cluster_wide());
        let with_policies = policies.names().map(|(namespace, _)| namespace).filter(|it| !it.is_empty());
        let names: BTreeSet<&str> = with_policies.chain(directory.namespace_names()).collect();
        let covered = names.into_iter().map(|name| {
            let labels = directory.namespace(name);
            let reaching = cluster_wide().filter(|it| labels.is_none() || it.subject.namespaces.include(name, labels));
            (name, directions(reaching.chain(policies.of(name).map(|policy| &**policy))))
        });
        let namespaces = covered.filter(|(_, it)| *it != elsewhere).map(|(name, it)| (name.into(), it)).collect();
        Self { namespaces, elsewhere, has_pod_peers: policies.single_out(None) }
    }

    /// For ingress and for egress: whether a policy could select a pod of the namespace.
    pub fn directions(&self, namespace: &str) -> [bool; 2] {
        self.namespaces.get(namespace).copied().unwrap_or(self.elsewhere)
    }

    pub fn covers(&self, namespace: &str) -> bool {
        self.directions(namespace).contains(&true)
    }
}
