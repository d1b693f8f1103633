//! ClusterNetworkPolicy, of `policy.networking.k8s.io/v1alpha2`.

use berth_proto::{clip, network_policy::Direction};
use serde::{Deserialize, de::IgnoredAny};

use super::{LabelSelector, Read, RuleReader, read_cidr, read_ports};
use crate::network::{
    labels::Selector,
    model::{Action, Namespaces, Peer, PodSelector, Policy, Ports, Protocol, Tier},
    ranges::Ranges,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClusterNetworkPolicySpec {
    tier: String,
    priority: i32,
    subject: PeerSpec,
    ingress: Vec<RuleSpec>,
    egress: Vec<RuleSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct RuleSpec {
    name: String,
    action: String,
    #[serde(rename = "from", alias = "to")]
    peers: Vec<PeerSpec>,
    protocols: Vec<ProtocolSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PeerSpec {
    namespaces: Option<LabelSelector>,
    pods: Option<NamespacedPod>,
    nodes: Option<LabelSelector>,
    networks: Option<Vec<String>>,
    domain_names: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NamespacedPod {
    namespace_selector: LabelSelector,
    pod_selector: LabelSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProtocolSpec {
    tcp: Option<Destination>,
    udp: Option<Destination>,
    sctp: Option<Destination>,
    destination_named_port: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Destination {
    destination_port: Option<PortSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PortSpec {
    number: Option<i64>,
    range: Option<RangeSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct RangeSpec {
    start: i64,
    end: i64,
}

impl ClusterNetworkPolicySpec {
    pub fn read(&self, name: &str) -> Policy {
        let mut reader = RuleReader::default();
        let sides = [(Direction::Ingress, &self.ingress), (Direction::Egress, &self.egress)];
        let mut rules = sides.map(|(direction, specs)| {
            let read = |(at, spec): (usize, &RuleSpec)| {
                let (action, parts) = match spec.action.as_str() {
                    "Accept" => (Action::Accept, spec.read()),
                    "Deny" => (Action::Deny, spec.read()),
                    "Pass" => (Action::Pass, spec.read()),
                    other => (Action::Deny, Err(format!("the action {:?}", clip(other, 40)))),
                };
                reader.rule((direction, at), &spec.name, action, parts)
            };
            (!specs.is_empty()).then(|| specs.iter().enumerate().map(read).collect())
        });
        let tier = match self.tier.as_str() {
            "Admin" => Ok(Tier::Admin),
            "Baseline" => Ok(Tier::Baseline),
            other => Err(format!("the tier {:?}", clip(other, 40))),
        };
        // Failing closed here would let one mistyped subject cut off the whole cluster.
        let (tier, subject) = tier.and_then(|tier| Ok((tier, self.subject.pods()?))).unwrap_or_else(|what| {
            (rules, reader.flaw) = ([None, None], Some(format!("berth does not support {what}, so it selects no pod")));
            (Tier::Baseline, PodSelector::all())
        });
        let (namespace, name) = (String::new(), name.into());
        Policy { namespace, name, tier, priority: self.priority, subject, rules, flaw: reader.flaw }
    }
}

impl RuleSpec {
    fn read(&self) -> Read<(Vec<Peer>, Option<Ports>)> {
        let mut ports = Ports::default();
        for ProtocolSpec { tcp, udp, sctp, destination_named_port } in &self.protocols {
            let given = Protocol::ALL.into_iter().zip([tcp, udp, sctp]).find_map(|(it, to)| Some((it, to.as_ref()?)));
            match (given, destination_named_port) {
                (Some((protocol, to)), _) => ports.ranges.push(read_ports(protocol, to.ends()?)?),
                (None, Some(name)) => ports.named.push((name.clone(), None)),
                (None, None) => return Err("a protocol of an unknown kind".into()),
            }
        }
        let peers = self.peers.iter().map(PeerSpec::read).collect::<Read<_>>()?;
        Ok((peers, (!self.protocols.is_empty()).then_some(ports)))
    }
}

impl Destination {
    fn ends(&self) -> Read<Option<[i64; 2]>> {
        match &self.destination_port {
            None => Ok(None),
            Some(PortSpec { number: Some(number), .. }) => Ok(Some([*number; 2])),
            Some(PortSpec { range: Some(RangeSpec { start, end }), .. }) => Ok(Some([*start, *end])),
            Some(_) => Err("a port of an unknown kind".into()),
        }
    }
}

impl PeerSpec {
    fn read(&self) -> Read<Peer> {
        match self {
            Self { domain_names: Some(_), .. } => Err("domainNames".into()),
            Self { nodes: Some(nodes), .. } => Ok(Peer::Nodes(nodes.read()?)),
            Self { networks: Some(networks), .. } => {
                let nets = networks.iter().map(|text| read_cidr(text)).collect::<Read<Vec<_>>>()?;
                Ok(Peer::Addresses(Ranges::of(nets)))
            }
            _ => Ok(Peer::Pods(self.pods()?.into())),
        }
    }

    fn pods(&self) -> Read<PodSelector> {
        let (namespaces, pods) = match (&self.namespaces, &self.pods) {
            (Some(namespaces), _) => (namespaces.read()?, Selector::default()),
            (None, Some(both)) => (both.namespace_selector.read()?, both.pod_selector.read()?),
            (None, None) => return Err("a peer or subject of an unknown kind".into()),
        };
        Ok(PodSelector { namespaces: Namespaces::Matching(namespaces), pods })
    }
}
