//! From a pod to the names of the claims that it uses. The agent and the controller must agree on these.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde_json::Value;

use crate::{
    cluster::objects::MIRROR,
    model::{clip, digest, hex, net::Family},
};

pub const CLAIM: &str = "berth.dev/claim";
pub const CLASS: &str = "berth.dev/class";
pub const OVN_IPAM_CLAIM: &str = "k8s.ovn.org/primary-udn-ipamclaim";
pub const DEFAULT_NETWORK: &str = "v1.multus-cni.io/default-network";
/// On the IPClass whose prefixes become node blocks.
pub const IS_NODE_BLOCK_CLASS: &str = "berth.dev/is-node-block-class";
/// A label on the claim of a node's block, with the Node's UID as its value.
pub const NODE_BLOCK: &str = "berth.dev/node-block";
/// Where the claims of node blocks are. The label means nothing elsewhere.
pub const NODE_BLOCK_NAMESPACE: &str = "kube-system";
/// An operator's annotation on a Node: `true` empties its podCIDRs.
pub const DRAIN_POD_CIDRS: &str = "berth.dev/drain-pod-cidrs";
/// The agent's annotation on its Node: the podCIDRs that it has given up for good, separated by commas.
pub const RETIRED_POD_CIDRS: &str = "berth.dev/retired-pod-cidrs";
/// The extended resource: how many pods a node's blocks can serve.
pub const IP_RESOURCE: &str = "berth.dev/ip";
pub const FULL_TAINT: &str = "berth.dev/full";
pub const RESERVE_FIRST: &str = "berth.dev/reserve-first";
/// On a gated pod: why it waits. It also keeps the Event from being raised twice.
pub const WAITING_FOR: &str = "berth.dev/waiting-for";
/// Kubernetes leaves alone an IPAddress that another manager has labelled.
pub const MIRROR_LABEL: [&str; 2] = ["ipaddress.kubernetes.io/managed-by", "berth.dev"];
/// The controller's Deployment, account and Lease, and the author of its writes.
pub const CONTROLLER: &str = "berth-controller";
/// The admission policy, and its binding, that make pods request an address.
pub const ADDRESS_POLICY: &str = "berth-address-request";
/// The agents' DaemonSet, their account and its ClusterRoleBinding.
pub const AGENT: &str = "berth";
/// Where the ConfigMap is, and where berth's pods run unless the chart puts them elsewhere.
pub const NAMESPACE: &str = "kube-system";
/// The ConfigMap there that holds the masquerade config.
pub const CONFIG: &str = "ip-masq-agent";
/// Every annotation that [`Wants::read`] looks at.
pub const ANNOTATIONS: [&str; 4] = [CLAIM, CLASS, OVN_IPAM_CLAIM, DEFAULT_NETWORK];
/// A StatefulSet's pods keep this label when they are orphaned.
const SLOT_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const MAX_NAME: usize = 253;
/// The most names in one annotation.
pub const MAX_NAMES: usize = 16;

/// What a pod's annotations ask for. An ordinary pod's is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    pub claims: Vec<String>,
    pub classes: Vec<String>,
    pub ipam_claim: Option<String>,
}

/// What the names of the claims made for a pod depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodIdentity {
    pub name: String,
    /// As the runtime knows it, which for a static pod is not its mirror's.
    pub uid: String,
    /// Whether it fills a StatefulSet's slot.
    pub is_slot: bool,
}

impl PodIdentity {
    pub fn of(pod: &ObjectMeta) -> Self {
        let name = pod.name.clone().unwrap_or_default();
        let uid = pod.annotations.as_ref().and_then(|all| all.get(MIRROR)).or(pod.uid.as_ref());
        let is_owned = pod.owner_references.iter().flatten().any(|owner| owner.kind == "StatefulSet");
        let is_slot = is_owned || pod.labels.as_ref().and_then(|all| all.get(SLOT_LABEL)) == Some(&name);
        Self { name, uid: uid.cloned().unwrap_or_default(), is_slot }
    }

    /// The claim that `berth.dev/class` makes.
    pub fn claim_for(&self, class: &str) -> String {
        match self.is_slot {
            true => fit(format!("{}.{class}", self.name)),
            false => fit(format!("{}.{class}.{}", self.name, hex(&digest::<4>(&[self.uid.as_bytes()])))),
        }
    }
}

impl Wants {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        let names = |key| names(key, annotations.get(key).map_or("", String::as_str));
        let selected = annotations.get(DEFAULT_NETWORK).map(|text| claim_reference(text)).transpose()?.flatten();
        let ipam_claim = match selected {
            Some(name) => Some(checked(DEFAULT_NETWORK, &name)?),
            None => {
                let name = annotations.get(OVN_IPAM_CLAIM).map(|name| name.trim()).filter(|name| !name.is_empty());
                name.map(|name| checked(OVN_IPAM_CLAIM, name)).transpose()?
            }
        };
        Ok(Self { claims: names(CLAIM)?, classes: names(CLASS)?, ipam_claim })
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The IPClaims that the pod names, then those made for it. Those behind its IPAMClaim follow them.
    pub fn claim_names(&self, pod: &PodIdentity) -> Vec<String> {
        let made = self.classes.iter().map(|class| pod.claim_for(class)).filter(|name| !self.claims.contains(name));
        self.claims.iter().cloned().chain(made).collect()
    }
}

/// The IPClaim that holds an IPAMClaim's address of one family.
pub fn backing_claim(ipam_claim: &str, family: Family) -> String {
    fit(format!("{ipam_claim}.ipam-{}", family.pick("ipv4", "ipv6")))
}

/// The claim for one of a Node's blocks. A Node that registers again gets other names.
pub fn block_claim(node_name: &str, node_uid: &str, family: Family, slot: u32) -> String {
    let mark = hex(&digest::<4>(&[node_uid.as_bytes(), &slot.to_be_bytes()]));
    fit(format!("{node_name}.{}.{mark}", family.pick("ipv4", "ipv6")))
}

/// The namespace of berth's pods, by the ClusterRoleBinding [`AGENT`]. A tenant can forge a pod's labels, but not that.
pub fn agent_namespace(binding: &Value) -> Option<&str> {
    let is_account = |subject: &&Value| subject["kind"] == "ServiceAccount" && subject["name"] == AGENT;
    binding["subjects"].as_array()?.iter().find(is_account)?["namespace"].as_str().filter(|it| is_name(it))
}

/// Reads a flag that names a namespace.
pub fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_label = is_name(text) && text.len() <= 63 && !text.contains('.');
    is_label.then(|| text.into()).ok_or("a namespace's name has at most 63 lowercase letters, digits and hyphens")
}

/// Whether a pod in this phase will never run again.
pub fn has_ended(phase: &str) -> bool {
    matches!(phase, "Succeeded" | "Failed")
}

/// Shortens a name that is too long for an object, keeping it distinct.
pub fn fit(name: String) -> String {
    if name.len() <= MAX_NAME {
        return name;
    }
    format!("{}-{}", clip(&name, MAX_NAME - 17).trim_end_matches(['.', '-']), hex(&digest::<8>(&[name.as_bytes()])))
}

fn names(key: &str, text: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        if !names.iter().any(|known| known == name) {
            names.push(checked(key, name)?);
        }
        if names.len() > MAX_NAMES {
            return Err(format!("the annotation {key} has more than {MAX_NAMES} names"));
        }
    }
    Ok(names)
}

/// Names go into the paths of requests, so they must be DNS subdomains.
pub fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        is_plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= MAX_NAME && name.split('.').all(is_label)
}

/// Looser than [`is_name`], for a name that a person typed: whether it is safe in a selector or an argument.
pub fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_alphanumeric() || b".-".contains(&it))
}

fn checked(key: &str, name: &str) -> Result<String, String> {
    match is_name(name) {
        true => Ok(name.into()),
        false => Err(format!("the annotation {key} holds {:?}, which is not an object's name", clip(name, 64))),
    }
}

/// Multus also takes a bare network name here, which refers to no claim.
fn claim_reference(text: &str) -> Result<Option<String>, String> {
    if !text.trim_start().starts_with(['{', '[']) {
        return Ok(None);
    }
    let parsed: Value =
        serde_json::from_str(text).map_err(|error| format!("the annotation {DEFAULT_NETWORK} is not JSON: {error}"))?;
    let element = match parsed.as_array().map(Vec::as_slice) {
        None => &parsed,
        Some([]) => return Ok(None),
        Some([only]) => only,
        Some(_) => return Err(format!("the annotation {DEFAULT_NETWORK} must select one network")),
    };
    Ok(element["ipam-claim-reference"].as_str().filter(|name| !name.is_empty()).map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: &[(&str, &str)]) -> Result<Wants, String> {
        Wants::read(&annotations.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect())
    }

    #[test]
    fn a_slots_claim_outlasts_its_pod_and_any_other_pods_does_not() {
        let wants = read(&[(CLAIM, "a, b,a"), (CLASS, "fixed")]).unwrap();
        let pod = |uid: &str, is_slot| PodIdentity { name: "web-0".into(), uid: uid.into(), is_slot };
        assert_eq!(wants.claim_names(&pod("1", true)), ["a", "b", "web-0.fixed"]);
        assert_eq!(wants.claim_names(&pod("1", true)), wants.claim_names(&pod("2", true)));
        assert_ne!(wants.claim_names(&pod("1", false)), wants.claim_names(&pod("2", false)));
    }

    #[test]
    fn the_network_selections_reference_wins_as_an_object_or_a_list() {
        for (selection, claim) in [
            (r#"{"ipam-claim-reference": "new"}"#, "new"),
            (r#"[{"name": "n", "ipam-claim-reference": "new"}]"#, "new"),
            (r#"[{"name": "n"}]"#, "old"),
            ("kube-system/net", "old"),
        ] {
            let wants = read(&[(OVN_IPAM_CLAIM, "old"), (DEFAULT_NETWORK, selection)]).unwrap();
            assert_eq!(wants.ipam_claim.as_deref(), Some(claim), "{selection}");
        }
    }

    #[test]
    fn bad_annotations_are_named() {
        let many = (0..=MAX_NAMES).map(|n| format!("c{n},")).collect::<String>();
        for bad in
            [(CLAIM, "../x"), (CLASS, "Big"), (CLASS, &many), (DEFAULT_NETWORK, "[{},{}]"), (DEFAULT_NETWORK, "{")]
        {
            assert!(read(&[bad]).unwrap_err().contains(bad.0), "{bad:?}");
        }
    }

    #[test]
    fn long_names_stay_valid_and_distinct() {
        let [v4, v6] = Family::BOTH.map(|family| backing_claim(&format!("{}a", "a.".repeat(126)), family));
        assert!(is_name(&v4) && is_name(&v6) && v4 != v6);
    }
}
