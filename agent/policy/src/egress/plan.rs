//! From all the policies to what one pod's packets meet.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use berth_proto::{digest, egress::EgressAddress, net::Family};
use serde::{Deserialize, Serialize};

use super::model::{Action, Destinations, Policy, Source};
use crate::network::{Labels, Selector};

/// By name.
#[derive(Debug, Default)]
pub struct Policies(pub BTreeMap<String, Policy>);

/// A pod. Labels are None while they are unknown.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    /// `namespace/name`, which picks its address.
    pub name: &'a str,
    pub namespace_labels: Option<&'a Labels>,
    pub labels: Option<&'a Labels>,
}

/// The first step that has a packet's destination decides. Without one, the masquerade config does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub policy: String,
    pub destinations: Arc<Destinations>,
    /// For IPv4 and for IPv6.
    pub outcomes: [Outcome; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Masquerade,
    KeepSource,
    Translate(EgressAddress),
    /// Dropped, as the policy has no address of the family.
    NoAddress,
    /// Dropped, as the policy may select the pod.
    PodUnknown,
}

/// Where a policy could select a pod. It is stored, so that an agent which starts without the API server knows that too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Coverage {
    #[default]
    Nowhere,
    AllNamespacesBut(BTreeSet<String>),
}

impl Coverage {
    pub fn covers(&self, namespace: &str) -> bool {
        matches!(self, Self::AllNamespacesBut(spared) if !spared.contains(namespace))
    }
}

/// None if it depends on labels that are unknown.
fn matches(selector: &Selector, labels: Option<&Labels>) -> Option<bool> {
    if selector.matches_all() { Some(true) } else { labels.map(|labels| selector.matches(labels)) }
}

impl Source {
    fn selects(&self, pod: Subject) -> Option<bool> {
        match (matches(&self.namespaces, pod.namespace_labels), matches(&self.pods, pod.labels)) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            (first, second) => first.and(second),
        }
    }
}

impl Policy {
    /// None if it does not select the pod.
    fn outcomes(&self, pod: Subject) -> Option<[Outcome; 2]> {
        let any = |answer| self.sources.iter().any(|source| source.selects(pod) == answer);
        if !any(Some(true)) {
            return any(None).then_some([Outcome::PodUnknown; 2]);
        }
        Some(Family::BOTH.map(|family| match &self.action {
            Action::Masquerade => Outcome::Masquerade,
            Action::KeepSource => Outcome::KeepSource,
            Action::Translate(addresses) => {
                // Rendezvous hashing: an address that comes or goes moves only its own share of the pods.
                let score =
                    |it: &&EgressAddress| digest::<8>(&[pod.name.as_bytes(), it.address.to_string().as_bytes()]);
                let best = addresses.iter().filter(|it| it.family() == family).max_by_key(score);
                best.map_or(Outcome::NoAddress, |address| Outcome::Translate(*address))
            }
        }))
    }
}

impl Policies {
    pub fn plan(&self, pod: Subject) -> Plan {
        let mut selecting: Vec<_> =
            self.0.iter().filter_map(|(name, policy)| Some((name, policy, policy.outcomes(pod)?))).collect();
        selecting.sort_by_key(|(_, policy, _)| policy.priority);
        let step = |(name, policy, outcomes): (&String, &Policy, _)| Step {
            policy: name.clone(),
            destinations: policy.destinations.clone(),
            outcomes,
        };
        Plan(selecting.into_iter().map(step).collect())
    }

    pub fn addresses(&self) -> BTreeSet<EgressAddress> {
        let of_policy =
            |policy: &Policy| if let Action::Translate(all) = &policy.action { all.clone() } else { Vec::new() };
        self.0.values().flat_map(of_policy).collect()
    }

    pub fn translates(&self) -> bool {
        self.0.values().any(|policy| matches!(policy.action, Action::Translate(_)))
    }

    /// Whether a policy could select a pod of a namespace with these labels.
    pub fn reach(&self, namespace: &Labels) -> bool {
        self.0.values().flat_map(|policy| &policy.sources).any(|source| source.namespaces.matches(namespace))
    }
}

impl Plan {
    /// Drops all that leaves the cluster, for a pod of which only the [`Coverage`] is known.
    pub fn closed() -> Self {
        let destinations = Arc::new(Destinations::new(None, []));
        Self(vec![Step { policy: String::new(), destinations, outcomes: [Outcome::PodUnknown; 2] }])
    }

    pub fn is_certain(&self) -> bool {
        self.0.iter().all(|step| !step.outcomes.contains(&Outcome::PodUnknown))
    }

    /// The policy that decides on a packet to an address outside the cluster.
    pub fn verdict(&self, destination: IpAddr) -> Option<(&str, Outcome)> {
        let step = self.0.iter().find(|step| step.destinations.contains(destination))?;
        Some((&step.policy, step.outcome(Family::of(destination))))
    }
}

impl Step {
    pub fn outcome(&self, family: Family) -> Outcome {
        self.outcomes[family.pick(0, 1)]
    }
}
