//! The chains and sets for one direction of one pod.

use std::{collections::BTreeMap, sync::Arc};

use berth_proto::{net::Family, network_policy::Direction};

use super::{
    matches::{self, Match},
    model::{Action, Policy, Profile, Tier},
    program::{Chain, Id, Outcome, Step},
    sets::SetSpec,
};

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// The last is where a connection starts.
    pub chains: Vec<(Id, Chain)>,
    pub sets: BTreeMap<Id, Arc<SetSpec>>,
}

fn always(outcome: Outcome, purpose: &'static str) -> Step {
    Step { sets: Vec::new(), ports: None, outcome, purpose }
}

impl Plan {
    pub fn closed(direction: Direction) -> Self {
        let mut plan = Self::default();
        plan.add_chain(direction, vec![always(Outcome::Deny, "the pod's labels are unknown")]);
        plan
    }

    /// `policies` are those that select the pod, in order. `families` are those of its addresses.
    pub fn new(policies: &[Arc<Policy>], direction: Direction, pod: &Profile, families: &[Family]) -> Self {
        let mut plan = Self::default();
        let has = |tier| policies.iter().any(|policy| policy.tier == tier);
        // A NetworkPolicy is final, so that the Baseline tier never sees the pod.
        let last = if has(Tier::NetworkPolicy) { Tier::NetworkPolicy } else { Tier::Baseline };
        let mut next = Outcome::Allow;
        for tier in [last, Tier::Admin].into_iter().filter(|tier| has(*tier)) {
            let of_tier = policies.iter().filter(|policy| policy.tier == tier);
            let rules: Vec<_> = of_tier.filter_map(|policy| policy.rules(direction)).flatten().collect();
            let mut steps = Vec::new();
            for run in rules.chunk_by(|a, b| a.action == b.action) {
                let (outcome, purpose) = match (tier, run[0].action) {
                    (Tier::NetworkPolicy, _) => (Outcome::Allow, "a NetworkPolicy allows it"),
                    (_, Action::Accept) => (Outcome::Allow, "a ClusterNetworkPolicy accepts it"),
                    (_, Action::Deny) => (Outcome::Deny, "a ClusterNetworkPolicy denies it"),
                    (_, Action::Pass) => (next, "a ClusterNetworkPolicy passes it"),
                };
                for it in matches::of_rules(run, direction.pick(Some(pod), None)) {
                    steps.extend(plan.steps(&it, families, &always(outcome, purpose)));
                }
            }
            match (tier, next) {
                (Tier::NetworkPolicy, _) => steps.push(always(Outcome::Deny, "no NetworkPolicy allows it")),
                (_, Outcome::Continue(_)) => steps.push(always(next, "the next tier decides")),
                _ => {}
            }
            next = Outcome::Continue(plan.add_chain(direction, steps));
        }
        plan
    }

    pub fn start(&self) -> Option<Id> {
        self.chains.last().map(|(id, _)| *id)
    }

    fn add_chain(&mut self, direction: Direction, steps: Vec<Step>) -> Id {
        let chain = Chain { direction, steps };
        let id = Id::of(&chain);
        self.chains.push((id, chain));
        id
    }

    /// A set holds one family, so a match that has sets becomes a step for each.
    fn steps(&mut self, Match { sets, ports }: &Match, families: &[Family], like: &Step) -> Vec<Step> {
        let step = |sets| Step { sets, ports: *ports, ..like.clone() };
        if sets.is_empty() {
            return vec![step(Vec::new())];
        }
        let specs = |family: &Family| sets.iter().map(|it| SetSpec::new(*family, it)).collect::<Option<Vec<_>>>();
        let mut add = |spec: SetSpec| {
            let (id, shape) = (Id::of(&spec), spec.shape());
            self.sets.insert(id, spec.into());
            (id, shape)
        };
        families.iter().filter_map(specs).map(|specs| step(specs.into_iter().map(&mut add).collect())).collect()
    }
}
