//! The two kinds as the API has them, and how each becomes a [`Policy`](super::Policy).
//!
//! Reading never fails on a value. What berth does not understand fails closed, and is noted as the policy's flaw.

mod cluster;
mod namespaced;

use std::collections::BTreeMap;

use berth_proto::{clip, network_policy::Direction};
pub use cluster::ClusterNetworkPolicySpec;
use ipnet::IpNet;
pub use namespaced::NetworkPolicySpec;
use serde::Deserialize;

use super::{
    labels::{Selector, Test},
    model::{Action, Peer, PortRange, Ports, Protocol, Rule},
    ranges::Ranges,
};

/// Each selector is tried on every pod of the cluster, so one tenant's policy could otherwise keep a node busy.
const MAX_SELECTORS: usize = 1000;
const MAX_PORTS: usize = 1000;

/// The error says what is not supported.
type Read<T> = Result<T, String>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LabelSelector {
    match_labels: Option<BTreeMap<String, String>>,
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

impl LabelSelector {
    fn read(&self) -> Read<Selector> {
        let labels = self.match_labels.iter().flatten();
        let mut tests: Vec<_> = labels.map(|(key, value)| (key.clone(), Test::In(vec![value.clone()]))).collect();
        for Requirement { key, operator, values } in self.match_expressions.iter().flatten() {
            let values = values.clone().unwrap_or_default();
            let test = match operator.as_str() {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::DoesNotExist,
                other => return Err(format!("the selector operator {:?}", clip(other, 40))),
            };
            tests.push((key.clone(), test));
        }
        tests.sort();
        Ok(Selector(tests))
    }
}

fn read_cidr(text: &str) -> Read<IpNet> {
    text.parse().map_err(|_| format!("the CIDR {:?}", clip(text, 60)))
}

/// Every port of the protocol, if `ends` is None.
fn read_ports(protocol: Protocol, ends: Option<[i64; 2]>) -> Read<PortRange> {
    let [first, last] = ends.unwrap_or([0, u16::MAX.into()]);
    let range = first.try_into().ok().zip(last.try_into().ok()).filter(|(first, last)| first <= last);
    range.map(|(first, last)| PortRange { protocol, first, last }).ok_or_else(|| format!("the ports {first} to {last}"))
}

/// Collects one policy's rules.
#[derive(Default)]
struct RuleReader {
    selectors: usize,
    flaw: Option<String>,
}

impl RuleReader {
    fn rule(
        &mut self,
        (direction, index): (Direction, usize),
        name: &str,
        action: Action,
        parts: Read<(Vec<Peer>, Option<Ports>)>,
    ) -> Rule {
        let name = clip(name, 100).into();
        match parts.and_then(|(peers, ports)| self.within_limits(peers, ports)) {
            Ok((peers, ports)) => Rule { name, action, peers, ports },
            Err(what) => {
                let (action, peers, effect) = match action {
                    Action::Accept => (action, Vec::new(), "allows nothing"),
                    _ => (Action::Deny, vec![Peer::Addresses(Ranges::everything())], "denies everything"),
                };
                self.flaw.get_or_insert(format!("berth does not support {what}, so {direction}[{index}] {effect}"));
                Rule { name, action, peers, ports: None }
            }
        }
    }

    /// Also joins the rule's ranges of addresses into one peer.
    fn within_limits(&mut self, mut peers: Vec<Peer>, ports: Option<Ports>) -> Read<(Vec<Peer>, Option<Ports>)> {
        let mut ranges = Vec::new();
        peers.retain(|peer| {
            let Peer::Addresses(addresses) = peer else { return true };
            ranges.extend(addresses.iter());
            false
        });
        self.selectors += peers.len();
        if !peers.is_empty() && self.selectors > MAX_SELECTORS {
            return Err(format!("more than {MAX_SELECTORS} selectors in one policy"));
        }
        if ports.as_ref().is_some_and(|ports| ports.ranges.len() + ports.named.len() > MAX_PORTS) {
            return Err(format!("more than {MAX_PORTS} ports in one rule"));
        }
        peers.extend((!ranges.is_empty()).then(|| Peer::Addresses(Ranges::union(ranges))));
        Ok((peers, ports))
    }
}
