//! A Pod.

use std::{collections::BTreeSet, net::IpAddr};

use berth_ipam::{PodName, PodNeed, scope::Scope};
use berth_policy::network::{ContainerPort, KnownPod, Labels, Profile, Protocol};
use berth_proto::annotations::{Annotations, PodIdentity, Wants};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::common::{MetadataExt, ObjectCondition};
use crate::{
    demands::{Affinity, Demands, Taint},
    names::{ADDRESSES_CONDITION, has_ended, pod_identity},
    quantity::Amounts,
};

#[derive(Clone, Debug, Deserialize)]
pub struct Pod {
    #[serde(deserialize_with = "crate::lenient::metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

crate::slim_resource!(Pod, k8s_openapi::api::core::v1::Pod);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: Amounts,
    scheduling_gates: Vec<SchedulingGate>,
    node_selector: Scope,
    affinity: Affinity,
    tolerations: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: Resources,
    restart_policy: String,
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    container_port: i64,
    protocol: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Amounts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchedulingGate {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(rename = "podIP")]
    pod_ip: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
    phase: String,
    conditions: Vec<ObjectCondition>,
    #[serde(rename = "containerStatuses")]
    containers: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub ready: bool,
    pub started: bool,
    restart_count: i64,
    state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<Waiting>,
    running: Option<IgnoredAny>,
    terminated: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

impl ContainerStatus {
    pub fn is_running(&self) -> bool {
        self.state.running.is_some()
    }

    /// Whether it has crashed and not yet passed its startup probe again, or waits for more than its turn.
    pub fn is_failing(&self) -> bool {
        let is_stuck = |it: &Waiting| !["ContainerCreating", "PodInitializing"].contains(&it.reason.as_str());
        (self.restart_count > 0 && !self.started)
            || self.state.terminated.is_some()
            || self.state.waiting.as_ref().is_some_and(is_stuck)
    }
}

impl Pod {
    pub fn full_name(&self) -> PodName {
        (self.metadata.namespace().into(), self.metadata.name().into())
    }

    pub fn identity(&self) -> PodIdentity {
        pod_identity(&self.metadata)
    }

    /// None until it is bound.
    pub fn node_name(&self) -> Option<&str> {
        self.spec.node_name.as_deref()
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    /// What the agent on its node has said of its addresses, ahead of the kubelet.
    pub fn addresses_condition(&self) -> Option<&ObjectCondition> {
        self.status.conditions.iter().find(|it| it.kind == ADDRESSES_CONDITION)
    }

    /// The pod as network policy sees it. One that has ended has no addresses, whatever its status says. None for a pod
    /// on the host's network.
    pub fn for_policy(&self) -> Option<KnownPod> {
        let Self { metadata, spec, status } = self;
        let sidecars = spec.init_containers.iter().filter(|it| it.restart_policy == "Always");
        let named = spec.containers.iter().chain(sidecars).flat_map(|it| &it.ports).filter(|it| !it.name.is_empty());
        let ports = named.filter_map(|Port { name, container_port, protocol }| {
            let (protocol, number) = (Protocol::named(protocol.as_deref())?, (*container_port).try_into().ok()?);
            Some(ContainerPort { name: name.as_str().into(), protocol, number })
        });
        let texts: Vec<&str> = match self.addresses_condition() {
            _ if self.has_ended() => Vec::new(),
            Some(said) => said.message.split(", ").filter(|_| said.status == "True").collect(),
            None => status.pod_ips.iter().map(|it| it.ip.as_str()).collect(),
        };
        let addresses: BTreeSet<IpAddr> = texts.into_iter().filter_map(|text| text.parse().ok()).collect();
        let (namespace, labels) = (metadata.namespace().into(), Labels::new(metadata.labels.as_ref()));
        (!spec.host_network).then(|| KnownPod {
            name: format!("{namespace}/{}", metadata.name()).into(),
            profile: Profile { namespace, labels, ports: ports.collect() }.into(),
            addresses: addresses.into_iter().collect(),
            since: metadata.creation_timestamp.as_ref().and_then(|it| it.0.as_second().try_into().ok()).unwrap_or(0),
        })
    }

    pub fn conditions(&self) -> &[ObjectCondition] {
        &self.status.conditions
    }

    pub fn first_container(&self) -> Option<&ContainerStatus> {
        self.status.containers.first()
    }

    /// Whether it will never run again.
    pub fn has_ended(&self) -> bool {
        has_ended(&self.status.phase)
    }

    pub fn scheduling_gates(&self) -> &[SchedulingGate] {
        &self.spec.scheduling_gates
    }

    pub fn demands(&self) -> Demands {
        let Spec { node_selector, affinity, tolerations, .. } = &self.spec;
        Demands::new(node_selector.clone(), affinity.clone(), tolerations.clone())
    }

    /// The claims that it uses. A pod on the host's network uses none, whatever it names.
    pub fn wants(&self) -> Result<Wants, String> {
        let annotations = self.metadata.annotations.as_ref().filter(|_| !self.spec.host_network);
        annotations.map_or_else(|| Ok(Wants::default()), Wants::read)
    }

    /// Whether it has, or will ask for, an address of its node's blocks.
    pub fn uses_block(&self) -> bool {
        !self.spec.host_network && self.wants().is_ok_and(|wants| wants.is_empty())
    }

    /// The most `berth.dev/ip` that its containers ask for at one time. A sidecar runs beside all that start after it.
    pub fn request(&self) -> u64 {
        let of = |container: &Container| container.resources.requests.ip().unwrap_or(0);
        let (mut sidecars, mut peak) = (0_u64, 0);
        for container in &self.spec.init_containers {
            let together = sidecars.saturating_add(of(container));
            peak = peak.max(together);
            sidecars = if container.restart_policy == "Always" { together } else { sidecars };
        }
        let running = self.spec.containers.iter().map(of).fold(sidecars, u64::saturating_add);
        running.max(peak).saturating_add(self.spec.overhead.ip().unwrap_or(0))
    }

    /// What it needs of its node's blocks. None once it has ended, when the scheduler stops counting it.
    pub fn need(&self) -> Option<PodNeed> {
        (!self.has_ended()).then(|| PodNeed {
            uid: self.identity().uid,
            request: self.request(),
            address: self.address(),
            uses_block: self.uses_block(),
            annotations: self.metadata.annotations.as_ref().map(Annotations::read).unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pods_request_is_its_peak() {
        let asks = |count: u8, policy| json!({"resources": {"requests": {"berth.dev/ip": count.to_string()}}, "restartPolicy": policy});
        for (spec, request) in [
            (json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]}), 0),
            (json!({"containers": [asks(1, ""), asks(1, ""), {}]}), 2),
            (json!({"initContainers": [asks(1, "")], "containers": [asks(1, "")]}), 1),
            (json!({"initContainers": [asks(1, "Always")], "containers": [asks(1, "")]}), 2),
            (json!({"initContainers": [asks(1, "Always"), asks(3, "")], "containers": [asks(1, "")]}), 4),
            (json!({"overhead": {"berth.dev/ip": "1"}, "containers": [asks(1, "")]}), 2),
        ] {
            assert_eq!(Pod::deserialize(json!({"metadata": {}, "spec": spec})).unwrap().request(), request, "{spec}");
        }
    }
}
