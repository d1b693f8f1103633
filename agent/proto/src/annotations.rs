//! A pod's annotations. The plugin, the agent and the controller all read them here, so they cannot disagree.
//!
//! The plugin finds them in the runtime's call. Where the caller passes none, as Multus does, the agent takes them from
//! the Pod.

use std::{collections::BTreeMap, net::IpAddr};

use serde_json::Value;

use crate::{
    clip, digest, hex,
    names::{fit, is_name},
    wire::{Add, Code, Failure},
};

pub const IPS: &str = "berth.dev/ips";
pub const FAST_PATH: &str = "berth.dev/fast-path";
pub const CLAIM: &str = "berth.dev/claim";
pub const CLASS: &str = "berth.dev/class";
pub const OVN_IPAM_CLAIM: &str = "k8s.ovn.org/primary-udn-ipamclaim";
pub const DEFAULT_NETWORK: &str = "v1.multus-cni.io/default-network";
/// Every annotation that this module reads.
pub const ANNOTATIONS: [&str; 6] = [IPS, FAST_PATH, CLAIM, CLASS, OVN_IPAM_CLAIM, DEFAULT_NETWORK];
/// The most names in one annotation.
pub const MAX_NAMES: usize = 16;
const MAX_REQUESTED: usize = 16;

/// What a pod's annotations ask of its ADD.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub ips: Option<Value>,
    pub fast_path: Option<Value>,
    /// Whether they name claims, classes or an IPAMClaim. An annotation that [`Wants::read`] refuses counts too: the
    /// pod must be told what is wrong with it, and not start with an ordinary address.
    pub names_claims: bool,
}

impl Annotations {
    /// From a Pod's metadata.
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let values = ANNOTATIONS.iter().filter_map(|key| Some((*key, annotations.get(*key)?.as_str())));
        Self::from_json(&values.collect())
    }

    /// From the JSON object in a runtime's call.
    pub fn from_json(annotations: &Value) -> Self {
        let wants = Wants::parse(|key| annotations.get(key)?.as_str());
        Self {
            ips: annotations.get(IPS).cloned(),
            fast_path: annotations.get(FAST_PATH).cloned(),
            names_claims: !wants.is_ok_and(|wants| wants.is_empty()),
        }
    }

    pub fn asks_for_addresses(&self) -> bool {
        self.ips.is_some() || self.names_claims
    }

    /// An address that the call itself requests wins over the annotation.
    pub fn apply(&self, add: &mut Add) -> Result<(), Failure> {
        if let Some(value) = self.ips.as_ref().filter(|_| add.requested.is_empty()) {
            add.requested = addresses(&format!("the annotation {IPS}"), value)?;
        }
        if let Some(value) = &self.fast_path {
            add.sandbox.opted_out = match value.as_str().map(|text| text.trim().to_ascii_lowercase()).as_deref() {
                Some("false") => true,
                Some("true") => false,
                _ => return Err(invalid(&format!("the annotation {FAST_PATH}"), value, "\"true\" or \"false\"")),
            };
        }
        add.names_claims = self.names_claims;
        Ok(())
    }
}

/// The claims that a pod's annotations ask for. An ordinary pod asks for none.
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
        Self::parse(|key| annotations.get(key).map(String::as_str))
    }

    fn parse<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Result<Self, String> {
        let names = |key| names(key, annotation(key).unwrap_or_default());
        let selected = annotation(DEFAULT_NETWORK).map(claim_reference).transpose()?.flatten();
        let ipam_claim = match selected {
            Some(name) => Some(checked(DEFAULT_NETWORK, &name)?),
            None => {
                let name = annotation(OVN_IPAM_CLAIM).map(str::trim).filter(|name| !name.is_empty());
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

pub fn invalid(what: &str, value: &Value, expected: &str) -> Failure {
    Code::INVALID_CONFIG.because(format!("{what} is {}, but must be {expected}", clip(&value.to_string(), 80)))
}

/// From a list or comma-separated text. A prefix length is allowed, and means nothing on a routed veth.
pub fn addresses(source: &str, value: &Value) -> Result<Vec<IpAddr>, Failure> {
    let items: Option<Vec<&str>> = match value {
        Value::String(text) => Some(text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()),
        Value::Array(items) => items.iter().map(Value::as_str).collect(),
        _ => None,
    };
    let items = items
        .filter(|items| items.len() <= MAX_REQUESTED)
        .ok_or_else(|| invalid(source, value, "a short list of addresses"))?;
    let parse = |item: &str| {
        let (address, prefix) = item.split_once('/').unwrap_or((item, "0"));
        let address = address
            .parse::<IpAddr>()
            .ok()
            .filter(|it| prefix.parse().is_ok_and(|len| ipnet::IpNet::new(*it, len).is_ok()));
        address
            .map(|address| address.to_canonical())
            .ok_or_else(|| invalid(&format!("an entry of {source}"), &item.into(), "an IP address"))
    };
    items.into_iter().map(parse).collect()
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
}
