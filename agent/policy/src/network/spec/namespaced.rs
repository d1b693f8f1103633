//! NetworkPolicy, of `networking.k8s.io/v1`.

use berth_proto::network_policy::Direction;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use super::{LabelSelector, Read, RuleReader, read_cidr, read_ports};
use crate::network::{
    labels::Selector,
    model::{Action, Namespaces, Peer, PodSelector, Policy, Ports, Protocol, Tier},
    ranges::Ranges,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkPolicySpec {
    pod_selector: LabelSelector,
    policy_types: Vec<String>,
    ingress: Vec<RuleSpec>,
    egress: Vec<RuleSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct RuleSpec {
    #[serde(rename = "from", alias = "to")]
    peers: Vec<PeerSpec>,
    ports: Vec<PortSpec>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PeerSpec {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<IpBlock>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct IpBlock {
    cidr: String,
    except: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PortSpec {
    protocol: Option<String>,
    port: Option<IntOrString>,
    end_port: Option<i64>,
}

impl NetworkPolicySpec {
    pub fn read(&self, namespace: &str, name: &str) -> Policy {
        let mut reader = RuleReader::default();
        let sides = [(Direction::Ingress, "Ingress", &self.ingress), (Direction::Egress, "Egress", &self.egress)];
        let mut rules = sides.map(|(direction, kind, specs)| {
            let read =
                |(at, it): (usize, &RuleSpec)| reader.rule((direction, at), "", Action::Accept, it.read(namespace));
            self.policy_types.iter().any(|it| it == kind).then(|| specs.iter().enumerate().map(read).collect())
        });
        let pods = self.pod_selector.read().unwrap_or_else(|what| {
            rules.iter_mut().flatten().for_each(Vec::clear);
            reader.flaw = Some(format!("berth does not support {what}, so it isolates all pods of its namespace"));
            Selector::default()
        });
        Policy {
            namespace: namespace.into(),
            name: name.into(),
            tier: Tier::NetworkPolicy,
            priority: 0,
            subject: PodSelector { namespaces: Namespaces::One(namespace.into()), pods },
            rules,
            flaw: reader.flaw,
        }
    }
}

impl RuleSpec {
    fn read(&self, namespace: &str) -> Read<(Vec<Peer>, Option<Ports>)> {
        let mut peers = self.peers.iter().map(|peer| peer.read(namespace)).collect::<Read<Vec<_>>>()?;
        peers.extend(self.peers.is_empty().then(|| Peer::Addresses(Ranges::everything())));
        let mut ports = Ports::default();
        for PortSpec { protocol, port, end_port } in &self.ports {
            let protocol = Protocol::named(protocol.as_deref()).ok_or("a protocol other than TCP, UDP and SCTP")?;
            match port {
                Some(IntOrString::String(name)) => ports.named.push((name.clone(), Some(protocol))),
                Some(IntOrString::Int(first)) => {
                    let first = i64::from(*first);
                    ports.ranges.push(read_ports(protocol, Some([first, end_port.unwrap_or(first)]))?);
                }
                None => ports.ranges.push(read_ports(protocol, None)?),
            }
        }
        Ok((peers, (!self.ports.is_empty()).then_some(ports)))
    }
}

impl PeerSpec {
    fn read(&self, namespace: &str) -> Read<Peer> {
        if let Some(IpBlock { cidr, except }) = &self.ip_block {
            let except = except.iter().map(|text| read_cidr(text)).collect::<Read<Vec<_>>>()?;
            return Ok(Peer::Addresses(Ranges::block(read_cidr(cidr)?, &Ranges::of(except))));
        }
        let namespaces = match (&self.namespace_selector, &self.pod_selector) {
            (Some(selector), _) => Namespaces::Matching(selector.read()?),
            (None, Some(_)) => Namespaces::One(namespace.into()),
            (None, None) => return Err("a peer of an unknown kind".into()),
        };
        let pods = self.pod_selector.as_ref().map(LabelSelector::read).transpose()?.unwrap_or_default();
        Ok(Peer::Pods(PodSelector { namespaces, pods }.into()))
    }
}
